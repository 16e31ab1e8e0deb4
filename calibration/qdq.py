"""INT8 graphs from one set of ranges, on ONNX Runtime's quantiser: one for TensorRT and one for CPUs."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnxruntime.quantization import QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import CalibrationMethod, TensorsData

from mamnet.base import Anatomy

from .layers import is_layer, layers_of
from .observe import float_tensors

Ranges = Mapping[str, tuple[float, float]]
Means = Mapping[str, np.ndarray]

_MOVERS = ("Concat", "Gather", "MaxPool", "Reshape", "Resize", "Slice", "Transpose")
_LEAST_SCALE = 2.0**-20  # FP16, in which TensorRT's graph stores scales, must not round one to zero.


class Layout:
    """Which parts of the FP32 graph can be INT8. Its `layers` are convolutions and the products of linear layers."""

    def __init__(self, model: onnx.ModelProto, anatomy: Anatomy) -> None:
        self.model, self.anatomy = model, anatomy
        self.weights = {tensor.name: tensor for tensor in model.graph.initializer}
        self.maker = {name: node for node in model.graph.node for name in node.output}
        self.readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in model.graph.node:
            for name in node.input:
                self.readers[name].append(node)
        self.layers = [node for node in layers_of(model) if not anatomy.matches(anatomy.never_int8, node.name)]

    def residual_adds(self, layers: Collection[onnx.NodeProto]) -> list[tuple[onnx.NodeProto, str]]:
        """The additions of a skip connection that follow one of `layers`, each with its skip input."""
        mains = [layer for layer in layers if self.anatomy.matches(self.anatomy.residual, layer.name)]
        adds = [(node, layer) for layer in mains for node in self.readers[layer.output[0]] if node.op_type == "Add"]
        return [(add, next(name for name in add.input if name != layer.output[0])) for add, layer in adds]

    def relu_after(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        return [reader for reader in self.readers[node.output[0]] if reader.op_type == "Relu"]

    def cpu_nodes(self, layers: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
        """A CPU keeps tensors in 8 bits between convolutions too, and through the heads' channel mixing."""
        convs = [layer for layer in layers if layer.op_type == "Conv"]
        nodes = convs + [add for add, _ in self.residual_adds(convs)]
        nodes += [relu for node in nodes for relu in self.relu_after(node)]
        made = {node.output[0] for node in nodes}

        def movers(name: str) -> list[onnx.NodeProto] | None:
            """The nodes that only move 8-bit data into this tensor, or None if it has another origin."""
            if name in made:
                return []
            node = self.maker.get(name)
            if node is None or node.op_type not in _MOVERS:
                return None
            sources = [movers(source) for source in node.input[: None if node.op_type == "Concat" else 1]]
            return None if all(s is None for s in sources) else [node] + [n for s in sources for n in s or ()]

        products = [n for n in self.model.graph.node if n.op_type == "MatMul" and n.input[1] in self.weights]
        products = [product for product in products if not is_layer(product) and movers(product.input[0])]
        moving = [mover for node in convs + products for mover in movers(node.input[0]) or ()]
        return nodes + products + moving + [layer for layer in layers if layer.op_type == "MatMul"]

    def tensors(self) -> list[str]:
        """Those that need a range."""
        nodes = self.cpu_nodes(self.layers)
        touched = {name for node in nodes for name in (*node.input, *node.output)}
        return [name for name in float_tensors(self.model) if name in touched]

    def layer_inputs(self) -> list[str]:
        return sorted({layer.input[0] for layer in self.layers})


def for_tensorrt(layout: Layout, ranges: Ranges, means: Means, keep: Collection[str]) -> onnx.ModelProto:
    """NVIDIA's placement: symmetric int8 on the inputs of layers, and on the skip input of each residual add."""
    layers = [layer for layer in layout.layers if layer.name not in keep]
    options = {
        "ActivationSymmetric": True,
        "QuantizeBias": False,
        "OpTypesToExcludeOutputQuantization": ["Conv", "MatMul"],
    }
    quantiser = _quantiser(layout, layers, ranges, means, QuantType.QInt8, 127, options)
    for skip in (skip for add, skip in layout.residual_adds(layers) if add.name not in keep):
        quantiser.quantize_activation_tensor(skip)
    return _finish(quantiser)


def for_cpu(layout: Layout, ranges: Ranges, means: Means, keep: Collection[str]) -> onnx.ModelProto:
    """uint8 activations, and 7-bit weights: with 8, x86 CPUs without VNNI overflow their 16-bit sums."""
    nodes = layout.cpu_nodes([layer for layer in layout.layers if layer.name not in keep])
    return _finish(
        _quantiser(
            layout, nodes, ranges, means, QuantType.QUInt8, 63, {"OpTypesToExcludeOutputQuantization": ["MatMul"]}
        )
    )


def _quantiser(
    layout: Layout,
    nodes: list[onnx.NodeProto],
    ranges: Ranges,
    means: Means,
    kind: Any,
    steps: int,
    options: dict[str, Any],
) -> Any:
    model = onnx.ModelProto()
    model.CopyFrom(layout.model)
    chosen, overrides = {node.name for node in nodes}, {}
    for layer in (node for node in layers_of(model) if node.name in chosen):
        weight = numpy_helper.to_array(layout.weights[layer.input[1]])
        axis = int(layer.op_type == "MatMul")  # Of the outputs.
        by_output = weight.T[..., None] if axis else weight.reshape(*weight.shape[:2], -1)
        scales = _half_exact(np.abs(by_output).max((1, 2)) / steps)
        overrides[layer.input[1]] = [{"axis": axis, "scale": scale, "zero_point": np.int8(0)} for scale in scales]
        # Rounding the weights shifts each output's mean, most of their harm. The bias takes that shift back.
        _add_to_bias(layout, model, layer, _mean_shift(by_output, scales, means[layer.input[0]]))
    limits = {name: (np.array(low, np.float32), np.array(high, np.float32)) for name, (low, high) in ranges.items()}
    options = options | {
        "WeightSymmetric": True,
        "TensorQuantOverrides": overrides,
        "MinimumRealRange": 255 * _LEAST_SCALE,
    }
    earlier = logging.root.manager.disable
    logging.disable(logging.WARNING)  # It advises a preprocessing that these graphs do not need.
    try:
        return QDQQuantizer(
            model, True, steps < 127, QuantType.QInt8, kind, TensorsData(CalibrationMethod.MinMax, limits),
            sorted(chosen), [], sorted({node.op_type for node in nodes}), options,
        )  # fmt: skip
    finally:
        logging.disable(earlier)


def _mean_shift(weight: np.ndarray, scales: np.ndarray, input_means: np.ndarray) -> np.ndarray:
    """What each output loses on average when a weight (outputs, inputs of its group, taps) is rounded."""
    step = scales[:, None, None]
    lost = (weight - (weight / step).round() * step).sum(2)
    by_group = input_means.reshape(-1, weight.shape[1])
    return (lost * by_group.repeat(len(weight) // len(by_group), 0)).sum(1)


def _add_to_bias(layout: Layout, model: onnx.ModelProto, layer: onnx.NodeProto, shift: np.ndarray) -> None:
    """A convolution holds its bias. That of a linear layer is in the addition after its product, if it has one."""
    node, slot = layer, 2
    if layer.op_type == "MatMul":
        node, slot = next(node for node in model.graph.node if layer.output[0] in node.input), 1
        if node.op_type != "Add" or node.input[slot] not in layout.weights:
            return
    bias = numpy_helper.to_array(layout.weights[node.input[slot]]) if len(node.input) > slot else 0
    node.input[slot:] = [f"{layer.name}.corrected_bias"]
    model.graph.initializer.append(numpy_helper.from_array((bias + shift).astype(np.float32), node.input[slot]))


def _half_exact(scales: np.ndarray) -> np.ndarray:
    """Rounded up to values that FP16 holds exactly."""
    scales = scales.clip(_LEAST_SCALE)
    unit = np.maximum(2.0 ** (np.floor(np.log2(scales)) - 10), 2.0**-24)
    return (np.ceil(scales / unit) * unit).astype(np.float32)


def _finish(quantiser: Any) -> onnx.ModelProto:
    quantiser.quantize_model()
    quantiser.model.topological_sort()
    model = quantiser.model.model
    del model.graph.value_info[:]
    return onnx.shape_inference.infer_shapes(model)
