"""The precision of a plan's convolutions. TensorRT builds wider ones without a word where it dislikes a graph."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from runtime import BackendError

_LOGGED = {"Float": "fp32", "Half": "fp16", "Int8": "int8"}
_BITS = {"fp32": 32, "fp16": 16, "int8": 8}


def asked_types(trt: Any, network: Any) -> dict[str, str]:
    """For each convolution of a parsed network."""
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    dequantised = {layer.get_output(0).name for layer in layers if layer.type == trt.LayerType.DEQUANTIZE}
    inputs = {layer.name: layer.get_input(0) for layer in layers if layer.type == trt.LayerType.CONVOLUTION}
    return {
        name: "int8" if x.name in dequantised else "fp16" if x.dtype == trt.float16 else "fp32"
        for name, x in inputs.items()
    }


def check_types(asked: Mapping[str, str], layers: Sequence[str], log: Sequence[str]) -> dict[str, str]:
    """The type that each convolution was built in, from the `layers` lines of RTX's build log."""
    if any("Defaulting to INT8" in line for line in log):
        raise BackendError("TensorRT would misread this graph's uint8 quantisation. Build from model.trt.onnx.")
    built: dict[str, str] = {}
    # A convolution may be named on the kernels that rearrange its data too. The line that multiplies comes last here.
    for line in sorted(layers, key=lambda line: bool(re.search(r"LayerType: (correlation|gemm|runtime_fusion)", line))):
        if (found := re.search(r"Datatype: (\w+)", line)) and found[1] in _LOGGED:
            built |= {name: _LOGGED[found[1]] for name in re.findall(r"\[ONNX Layer: ([^\]]+)", line) if name in asked}
    if wider := [name for name, kind in built.items() if _BITS[kind] > _BITS[asked[name]]]:
        raise BackendError(
            f"TensorRT built {len(wider)} convolutions wider than the graph asks for (first {wider[0]}, in "
            f"{built[wider[0]].upper()}). Try another TensorRT version."
        )
    return built
