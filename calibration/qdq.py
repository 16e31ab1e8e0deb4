"""INT8 graphs from one set of ranges: one for TensorRT and one for CPUs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from .graphs import add_constant, add_node, drop_unused_constants, float_tensors, redirect, values_of
from .layers import layers_of
from .layout import Layout

_FLOAT = ir.DataType.FLOAT
_LEAST_SCALE = 2.0**-20  # FP16, in which TensorRT's graph stores scales, must not round one to zero.
_LEAST_GAIN = 2.0**-14  # The smallest number that FP16 holds with all its digits.
_SIGNED_ZERO = np.array(0, np.int8)


@dataclass(frozen=True)
class Quantiser:
    """`ranges` are those of `layout.tensors()`, and `means` each channel's mean in `layout.layer_inputs()`."""

    layout: Layout
    ranges: Mapping[str, tuple[float, float]]
    means: Mapping[str, np.ndarray]

    def for_cpu(self, keep: Collection[str] = ()) -> ir.Model:
        """uint8 activations, and 7-bit weights: with 8, x86 CPUs without VNNI overflow their 16-bit sums."""
        model, names = self.layout.model.clone(), [name for name in self.layout.cpu_layers if name not in keep]
        layers, tensors = layers_of(model), self.layout.cpu_tensors(names)
        for name in names:
            layer = _Layer(model.graph, layers[name], self.means[self.layout.input_of(name)])
            layer.round_by_channel(np.maximum(layer.peaks / 63, _LEAST_SCALE))
        for tensor in (tensor for tensor in float_tensors(model) if tensor.name in tensors):
            low, high = self.ranges[str(tensor.name)]
            scale = max((max(high, 0) - min(low, 0)) / 255, _LEAST_SCALE)
            zero = round(-min(low, 0) / scale)
            # Zero is the default, and each constant less makes the file open sooner.
            _round_tensor(model.graph, tensor, scale, np.array(zero, np.uint8) if zero else None)
        drop_unused_constants(model.graph)
        return model

    def for_tensorrt(self, keep: Collection[str] = ()) -> ir.Model:
        """Symmetric int8. `keep` may name additions as well as layers. The graph is still to be turned to FP16."""
        model, names = self.layout.model.clone(), [name for name in self.layout.tensorrt_layers if name not in keep]
        layers, tensors = layers_of(model), self.layout.tensorrt_tensors(names, keep)
        for tensor in (tensor for tensor in float_tensors(model) if tensor.name in tensors):
            peak = np.abs(self.ranges[str(tensor.name)]).max()
            _round_tensor(model.graph, tensor, float(_half_exact(peak / 127)), _SIGNED_ZERO)
        for name in names:
            layer = _Layer(model.graph, layers[name], self.means[self.layout.input_of(name)])
            if layer.is_linear:
                layer.round_by_channel(_half_exact(layer.peaks / 127), zero_points=True)
            else:
                layer.round_then_rescale(_half_exact(layer.peaks / 127))
        drop_unused_constants(model.graph)
        return model


def _round_tensor(graph: ir.Graph, tensor: ir.Value, scale: float, zero: np.ndarray | None) -> None:
    """All its readers get the rounded tensor, so that no floating-point copy of it is needed."""
    uses, name = tensor.uses(), tensor.name
    constants = [add_constant(graph, f"{name}.scale", np.array(scale, np.float32))]
    constants += [] if zero is None else [add_constant(graph, f"{name}.zero", zero)]
    dtype = ir.DataType.UINT8 if zero is None else ir.DataType.from_numpy(zero.dtype)
    steps = add_node(graph, "QuantizeLinear", [tensor, *constants], f"{name}.steps", dtype)
    redirect(uses, add_node(graph, "DequantizeLinear", [steps, *constants], f"{name}.rounded", _FLOAT))


class _Layer:
    """A convolution or the product of a linear layer, whose weight is to be rounded."""

    def __init__(self, graph: ir.Graph, node: ir.Node, input_means: np.ndarray) -> None:
        self._graph, self._node, self._input_means = graph, node, input_means
        self.is_linear, self._weight = node.op_type == "MatMul", values_of(node.inputs[1])
        self._output_axis = int(self.is_linear)
        self.peaks = np.abs(self._by_output(self._weight)).max((1, 2))

    def round_by_channel(self, scales: np.ndarray, zero_points: bool = False) -> None:
        steps, shift = self._rounded(scales := scales.astype(np.float32))
        zeros = {"zero": np.zeros(len(scales), np.int8)} if zero_points else {}
        self._read_weight_from({"steps": steps, "scale": scales, **zeros}, axis=self._output_axis)
        if not self.is_linear:
            bias = self._constant("bias", self._own_bias() + shift)
            self._node.resize_inputs(3)
            self._node.replace_input_with(2, bias)
            return
        for add, index in self._node.outputs[0].uses():  # A linear layer's bias, if any, is added after its product.
            if add.op_type == "Add" and (other := add.inputs[1 - index]) and other.is_initializer():
                add.replace_input_with(1 - index, self._constant("bias", values_of(other) + shift))

    def round_then_rescale(self, scales: np.ndarray) -> None:
        """One scale for a whole convolution, and a BatchNormalization after it that gives each channel its own.

        The result is the same. But with a scale for each channel, TensorRT-RTX would write the sums out in FP32.
        """
        common = _half_exact(np.median(scales))
        gains = _half_exact(np.maximum(scales / common, _LEAST_GAIN))
        steps, shift = self._rounded(gains * common)
        self._read_weight_from({"steps": steps, "scale": common, "zero": _SIGNED_ZERO})
        parts = {"gain": gains, "bias": self._own_bias() + shift, "mean": 0 * gains, "variance": np.ones_like(gains)}
        self._node.resize_inputs(2)
        result = self._node.outputs[0]
        uses, inputs = result.uses(), [result, *(self._constant(*part) for part in parts.items())]
        name = f"{self._node.name}.rescaled"
        redirect(uses, add_node(self._graph, "BatchNormalization", inputs, name, _FLOAT, epsilon=0.0))

    def _by_output(self, weight: np.ndarray) -> np.ndarray:
        """(outputs, inputs of its group, taps)."""
        return weight.T[..., None] if self.is_linear else weight.reshape(*weight.shape[:2], -1)

    def _rounded(self, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weight in steps, and what each output loses by that on average. That shift is most of the harm."""
        step = scales if self.is_linear else scales.reshape(-1, 1, 1, 1)
        steps = (self._weight / step).round()
        lost = self._by_output(self._weight - steps * step).sum(2)
        by_group = self._input_means.reshape(-1, lost.shape[1])
        shift = (lost * by_group.repeat(len(lost) // len(by_group), 0)).sum(1)
        return steps.astype(np.int8), shift.astype(np.float32)

    def _own_bias(self) -> np.ndarray | int:
        return values_of(self._node.inputs[2]) if len(self._node.inputs) > 2 else 0

    def _constant(self, part: str, values: np.ndarray) -> ir.Value:
        return add_constant(self._graph, f"{self._node.name}.int8.{part}", np.asarray(values))

    def _read_weight_from(self, parts: Mapping[str, np.ndarray], **attributes: int) -> None:
        inputs, name = [self._constant(*part) for part in parts.items()], f"{self._node.name}.int8"
        weight = add_node(self._graph, "DequantizeLinear", inputs, name, _FLOAT, **attributes)
        self._node.replace_input_with(1, weight)
        # Right before its layer, so that a run as written never holds all the weights in floating point.
        self._graph.insert_before(self._node, [maker for maker in [weight.producer()] if maker])


def _half_exact(scales: np.ndarray) -> np.ndarray:
    """Rounded up to values that FP16 holds exactly."""
    scales = np.maximum(scales, _LEAST_SCALE)
    unit = np.maximum(2.0 ** (np.floor(np.log2(scales)) - 10), 2.0**-24)
    return (np.ceil(scales / unit) * unit).astype(np.float32)
