"""Converting an FP16 graph to FP32 for a CPU.

ONNX Runtime can convert the graph itself, but does that only after it has chosen an implementation for each node. It
would then not use its fast FP32 convolutions.
"""

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from ...errors import InputError

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16


def in_fp32(content: bytes, name: str = "The graph") -> bytes:
    """Return an ONNX file's content, converted to FP32. `name` stands for the file in error messages."""
    try:
        model = ir.from_proto(onnx.load_model_from_string(content))
    except (DecodeError, ir.serde.SerdeError) as error:
        raise InputError(f"{name} is damaged, or not an ONNX file. Copy or export it again.") from error
    to_fp32(model)
    return ir.to_proto(model).SerializeToString()


def to_fp32(model: ir.Model) -> None:
    """Change every FP16 tensor, weight and cast to FP32, in place."""
    computed = [value for node in model.graph for value in node.outputs]
    for value in (*model.graph.initializers.values(), *computed):
        if value.dtype == _HALF:
            value.type = ir.TensorType(_FLOAT)
            if value.const_value is not None:
                value.const_value = ir.tensor(value.const_value.numpy().astype(np.float32), name=value.name)
    for node in model.graph:
        if node.attributes.get_int("to") == _HALF:
            node.attributes.add(ir.AttrInt64("to", _FLOAT))
