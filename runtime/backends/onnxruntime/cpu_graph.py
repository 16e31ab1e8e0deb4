"""An ONNX file as a CPU runs it fastest."""

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, numpy_helper

from ...errors import InputError
from .winograd import use_winograd


def for_cpu(content: bytes, name: str = "The graph") -> bytes:
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError as error:
        raise InputError(f"{name} is damaged, or not an ONNX file. Copy or export it again.") from error
    widen(model)
    use_winograd(model)
    return model.SerializeToString()


def widen(model: onnx.ModelProto) -> None:
    """Turn FP16 into FP32. ONNX Runtime would do so too, but only after passing over its fast convolutions."""
    graph = model.graph
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
                attribute.i = TensorProto.FLOAT
    for value in graph.value_info:
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
