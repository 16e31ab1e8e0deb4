"""Reading TensorRT-RTX's build log for the precision of a plan's layers and the memory that they move.

The precision needs checking because TensorRT silently builds a layer in a higher one if it has no kernel for it.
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
    """The log lines of the layers in the first optimisation profile, which is the one for a single clip.

    Each layer's name has the number of its subgraph in it, and each profile has equally many subgraphs.
    """
    matches = [re.search(r"_myl(\d+)_\d+, LayerType", line) for line in layers]
    subgraphs = [int(match[1]) if match else 0 for match in matches]
    per_profile = (max(subgraphs, default=0) + 1) / max(profiles, 1)
    return [line for line, subgraph in zip(layers, subgraphs, strict=True) if subgraph < per_profile]


def tensor_bytes(layers: Sequence[str]) -> int | None:
    """The bytes that the layers in these log lines read and write, with weights, or None if the log does not say."""
    tensors = [(shape.split(","), kind) for line in layers for shape, kind in _TENSOR.findall(line) if shape]
    if not tensors or not all(kind in _BYTES and all(map(str.isdigit, shape)) for shape, kind in tensors):
        return None
    return sum(math.prod(map(int, shape)) * _BYTES[kind] for shape, kind in tensors)


@dataclass(frozen=True)
class LayerTypes:
    """How many layers the build log shows in each precision, and the names of the layers that it does not show."""

    counts: dict[str, int]
    unlisted: list[str]


def asked_types(trt: Any, network: Any, kind: Any) -> dict[str, str]:
    """The precision that the graph asks for, for each layer of this `kind` that is named after a PyTorch module."""
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    dequantised = {layer.get_output(0).name for layer in layers if layer.type == trt.LayerType.DEQUANTIZE}
    # The parser puts a reshape between a linear layer and its dequantised weights.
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
    """Fail if the build log's `layers` lines show a higher precision than the graph `asked` for."""
    if any("UINT8 zero_point" in line for line in log):
        raise BackendError("TensorRT would misread this graph's uint8 quantisation. Build from model.trt.onnx.")
    multiplying: dict[str, set[str]] = {}
    others: dict[str, set[str]] = {}
    for line in layers:
        found = re.search(r"Datatype: (\w+)", line)
        if found and found[1] in _LOGGED:
            kernels = multiplying if re.search(r"LayerType: (correlation|gemm|runtime_fusion)", line) else others
            for name in asked.keys() & re.findall(r"\[ONNX Layer: ([^\]]+)", line):
                kernels.setdefault(name, set()).add(_LOGGED[found[1]])
    # A layer may be named on the kernels that rearrange its data too, so those that multiply take precedence.
    logged = others | multiplying
    built = {name: max(logged[name], key=PRECISION_BITS.__getitem__) for name in asked if name in logged}
    higher = [name for name, kind in built.items() if PRECISION_BITS[kind] > PRECISION_BITS[asked[name]]]
    if higher:
        raise BackendError(
            f"TensorRT built {len(higher)} layers in a higher precision than the graph asks for (first {higher[0]}, "
            f"in {built[higher[0]].upper()}). Try another TensorRT version."
        )
    return LayerTypes(dict(Counter(built.values())), [name for name in asked if name not in built])
