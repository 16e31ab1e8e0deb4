"""What TensorRT-RTX's build log says of a plan's layers: the memory that they move, and their precision.

TensorRT builds wider layers without a word where it dislikes a graph.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from calibration.layers import NOT_A_LAYER
from runtime import BackendError
from runtime.spec import PRECISION_BITS

_LOGGED = {"Float": "fp32", "Half": "fp16", "Int8": "int8"}
_BYTES = {"Int64": 8, "Float": 4, "Int32": 4, "Half": 2, "Int8": 1, "UInt8": 1, "Bool": 1}
_TENSOR = re.compile(r"Dimensions: \[([^\]]*)\].*?Datatype: (\w+)")


def of_first_profile(layers: Sequence[str], profiles: int) -> list[str]:
    """The lines of the profile for one clip. The log numbers a plan's parts, and each profile has equally many."""
    parts = [int(found[1]) if (found := re.search(r"_myl(\d+)_\d+, LayerType", line)) else 0 for line in layers]
    each = (max(parts, default=0) + 1) / max(profiles, 1)
    return [line for line, part in zip(layers, parts, strict=True) if part < each]


def tensor_bytes(layers: Sequence[str]) -> int | None:
    """The size of all that these lines' layers read and write, weights included. None if the log does not say."""
    tensors = [(shape.split(","), kind) for line in layers for shape, kind in _TENSOR.findall(line) if shape]
    if not tensors or not all(kind in _BYTES and all(map(str.isdigit, shape)) for shape, kind in tensors):
        return None
    return sum(math.prod(map(int, shape)) * _BYTES[kind] for shape, kind in tensors)


@dataclass(frozen=True)
class LayerTypes:
    """How many layers the build log shows in each type, and the names of those that it does not show."""

    counts: dict[str, int]
    unlisted: list[str]


def asked_types(trt: Any, network: Any, kind: Any) -> dict[str, str]:
    """For each layer of this `kind` in a parsed network, if it is named after a module."""
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    dequantised = {layer.get_output(0).name for layer in layers if layer.type == trt.LayerType.DEQUANTIZE}
    # The parser gives a linear layer's weights one more axis.
    shuffles = [layer for layer in layers if layer.type == trt.LayerType.SHUFFLE]
    dequantised |= {layer.get_output(0).name for layer in shuffles if layer.get_input(0).name in dequantised}

    def asked(layer: Any) -> str:
        # A layer that is kept in floating point may share its quantised input with one that is not.
        values, weights = layer.get_input(0), layer.get_input(1) if layer.num_inputs > 1 else None
        if weights is not None and {values.name, weights.name} <= dequantised:
            return "int8"
        return "fp16" if values.dtype == trt.float16 else "fp32"

    return {
        layer.name: asked(layer) for layer in layers if layer.type == kind and not layer.name.startswith(NOT_A_LAYER)
    }


def check_types(asked: Mapping[str, str], layers: Sequence[str], log: Sequence[str]) -> LayerTypes:
    """Hold the `layers` lines of TensorRT-RTX's build log to the types that the graph asks for."""
    if any("UINT8 zero_point" in line for line in log):
        raise BackendError("TensorRT would misread this graph's uint8 quantisation. Build from model.trt.onnx.")
    multiplying: dict[str, set[str]] = {}
    others: dict[str, set[str]] = {}
    for line in layers:
        if (found := re.search(r"Datatype: (\w+)", line)) and found[1] in _LOGGED:
            kernels = multiplying if re.search(r"LayerType: (correlation|gemm|runtime_fusion)", line) else others
            for name in asked.keys() & re.findall(r"\[ONNX Layer: ([^\]]+)", line):
                kernels.setdefault(name, set()).add(_LOGGED[found[1]])
    # A layer may be named on the kernels that rearrange its data too, so those that multiply take precedence.
    logged = others | multiplying
    built = {name: max(logged[name], key=PRECISION_BITS.__getitem__) for name in asked if name in logged}
    if wider := [name for name, kind in built.items() if PRECISION_BITS[kind] > PRECISION_BITS[asked[name]]]:
        raise BackendError(
            f"TensorRT built {len(wider)} layers wider than the graph asks for (first {wider[0]}, in "
            f"{built[wider[0]].upper()}). Try another TensorRT version."
        )
    return LayerTypes(dict(Counter(built.values())), [name for name in asked if name not in built])
