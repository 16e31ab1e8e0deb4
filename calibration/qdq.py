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

from .observe import float_tensors

Ranges = Mapping[str, tuple[float, float]]
Means = Mapping[str, np.ndarray]

_MOVERS = ("Concat", "Gather", "MaxPool", "Reshape", "Resize", "Slice", "Transpose")
_LEAST_SCALE = 2.0**-20  # FP16, in which TensorRT's graph stores scales, must not round one to zero.


class Layout:
    """Which parts of the FP32 graph can be INT8."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.weights = {tensor.name: tensor for tensor in model.graph.initializer}
        self.maker = {name: node for node in model.graph.node for name in node.output}
        self.readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in model.graph.node:
            for name in node.input:
                self.readers[name].append(node)
        # The one-channel gates cost nothing, and their errors would scale whole feature maps.
        self.convs = [n for n in model.graph.node if n.op_type == "Conv" and self.weights[n.input[1]].dims[0] > 1]

    def residual_adds(self, convs: Collection[onnx.NodeProto]) -> list[tuple[onnx.NodeProto, str]]:
        """The ResNet's additions that follow one of `convs`, each with its skip input."""
        mains = [conv for conv in convs if conv.name.startswith("encoder.resnet.") and "downsample" not in conv.name]
        adds = [(node, conv) for conv in mains for node in self.readers[conv.output[0]] if node.op_type == "Add"]
        return [(add, next(name for name in add.input if name != conv.output[0])) for add, conv in adds]

    def relu_after(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        return [reader for reader in self.readers[node.output[0]] if reader.op_type == "Relu"]

    def cpu_nodes(self, convs: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
        """A CPU keeps tensors in 8 bits between convolutions too, and through the heads' channel mixing."""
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
        products = [product for product in products if movers(product.input[0])]
        return nodes + products + [mover for node in convs + products for mover in movers(node.input[0]) or ()]

    def tensors(self) -> list[str]:
        """Those that need a range."""
        nodes = self.cpu_nodes(self.convs)
        touched = {name for node in nodes for name in (*node.input, *node.output)}
        return [name for name in float_tensors(self.model) if name in touched]

    def conv_inputs(self) -> list[str]:
        return sorted({conv.input[0] for conv in self.convs})


def for_tensorrt(layout: Layout, ranges: Ranges, means: Means, keep: Collection[str]) -> onnx.ModelProto:
    """NVIDIA's placement: symmetric int8 on the inputs of convolutions, and on the skip input of each residual add."""
    convs = [conv for conv in layout.convs if conv.name not in keep]
    options = {"ActivationSymmetric": True, "QuantizeBias": False, "OpTypesToExcludeOutputQuantization": ["Conv"]}
    quantiser = _quantiser(layout, convs, ranges, means, QuantType.QInt8, 127, options)
    for skip in (skip for add, skip in layout.residual_adds(convs) if add.name not in keep):
        quantiser.quantize_activation_tensor(skip)
    return _finish(quantiser)


def for_cpu(layout: Layout, ranges: Ranges, means: Means, keep: Collection[str]) -> onnx.ModelProto:
    """uint8 activations, and 7-bit weights: with 8, x86 CPUs without VNNI overflow their 16-bit sums."""
    nodes = layout.cpu_nodes([conv for conv in layout.convs if conv.name not in keep])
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
    for conv in (node for node in model.graph.node if node.op_type == "Conv" and node.name in chosen):
        weight = numpy_helper.to_array(layout.weights[conv.input[1]])
        scales = _half_exact(np.abs(weight).max((1, 2, 3)) / steps)
        overrides[conv.input[1]] = [{"axis": 0, "scale": scale, "zero_point": np.int8(0)} for scale in scales]
        # Rounding the weights shifts each output's mean, most of their harm. The bias takes that shift back.
        step = scales[:, None, None, None]
        shift = (weight - (weight / step).round() * step).sum((2, 3)) @ means[conv.input[0]]
        bias = numpy_helper.to_array(layout.weights[conv.input[2]]) if len(conv.input) > 2 else 0
        conv.input[2:] = [f"{conv.name}.corrected_bias"]
        model.graph.initializer.append(numpy_helper.from_array((bias + shift).astype(np.float32), conv.input[2]))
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
