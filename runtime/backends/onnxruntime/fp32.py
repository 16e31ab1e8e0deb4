"""An FP16 graph in FP32. ONNX Runtime would convert it too, but only after passing over its fast convolutions."""

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from ...errors import InputError

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16


def in_fp32(content: bytes, name: str = "The graph") -> bytes:
    try:
        model = ir.from_proto(onnx.load_model_from_string(content))
    except (DecodeError, ir.serde.SerdeError) as error:
        raise InputError(f"{name} is damaged, or not an ONNX file. Copy or export it again.") from error
    widen(model)
    return ir.to_proto(model).SerializeToString()


def widen(model: ir.Model) -> None:
    """In place."""
    for value in (*model.graph.initializers.values(), *(value for node in model.graph for value in node.outputs)):
        if value.dtype == _HALF:
            value.type = ir.TensorType(_FLOAT)
            if value.const_value is not None:
                value.const_value = ir.tensor(value.const_value.numpy().astype(np.float32), name=value.name)
    for node in model.graph:
        if node.attributes.get_int("to") == _HALF:
            node.attributes.add(ir.AttrInt64("to", _FLOAT))
