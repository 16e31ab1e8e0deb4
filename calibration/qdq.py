"""Inserting QuantizeLinear and DequantizeLinear (Q/DQ) nodes, to turn an FP32 graph into an INT8 one.

`QdqPlacement` decides which layers and tensors are quantised. `Quantiser` builds a graph for CPUs or for TensorRT.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from mamnet.base import LayerRoles

from .graphs import add_constant, add_node, drop_unused_constants, float_tensors, redirect, values_of
from .layers import is_layer, layers_of

_FLOAT = ir.DataType.FLOAT
_INT7_MAX = 63
_INT8_MAX = 127
_UINT8_MAX = 255
_SYMMETRIC_ZERO_POINT = np.array(0, np.int8)
_INTEGERS = "steps"  # In an exported graph, the name of each tensor of quantised integers ends in this word.

_FP16_MANTISSA_BITS = 10
_FP16_MIN_NORMAL = 2.0**-14
_FP16_MIN_SUBNORMAL = 2.0**-24
_MIN_SCALE = 2.0**-20  # The TensorRT graph stores scales in FP16, where they must not round to zero.


class QdqPlacement:
    """Lists the layers and tensors to quantise. It lists them by name, so it applies to copies of the graph too."""

    def __init__(self, model: ir.Model, layer_roles: LayerRoles) -> None:
        self.model = model
        self.layer_roles = layer_roles
        self._nodes = layers_of(model)
        self.cpu_layers = [name for name in self._nodes if not layer_roles.matches(layer_roles.never_int8, name)]
        self.tensorrt_layers = [
            name for name in self.cpu_layers if not layer_roles.matches(layer_roles.cpu_only_int8, name)
        ]
        self._upstream_of_a_layer: set[ir.Node] = set()
        for node in reversed(model.graph):
            if any(is_layer(consumer) or consumer in self._upstream_of_a_layer for consumer in node.successors()):
                self._upstream_of_a_layer.add(node)

    def input_of(self, layer: str) -> str:
        return _name(self._nodes[layer].inputs[0])

    def tensorrt_tensors(self, layers: Collection[str], in_fp32: Collection[str] = ()) -> set[str]:
        """Return the tensors to quantise for TensorRT, as NVIDIA recommends placing them.

        They are the inputs of `layers`, and the skip input of each residual Add that `in_fp32` does not name.
        """
        skips = {skip for add, skip in self._residual_adds(layers) if add.name not in in_fp32}
        return skips | set(map(self.input_of, layers))

    def cpu_tensors(self, layers: Collection[str]) -> set[str]:
        """Return the tensors to quantise for a CPU: TensorRT's, and the outputs of convolutions and residual Adds.

        ONNX Runtime computes a node in INT8 only if its output is quantised too. The outputs of the last convolutions
        are left out, because they are logits, which need more precision.
        """
        nodes = [self._nodes[name] for name in layers]
        producers = [node for node in nodes if node.op_type == "Conv" and node in self._upstream_of_a_layer]
        producers += [add for add, _ in self._residual_adds(layers)]
        return self.tensorrt_tensors(layers) | set(map(_output_after_relu, producers))

    def tensors(self) -> list[str]:
        """Return every tensor whose range must be calibrated, in the order in which they are computed."""
        needed = self.cpu_tensors(self.cpu_layers)
        return [_name(tensor) for tensor in float_tensors(self.model) if tensor.name in needed]

    def layer_inputs(self) -> list[str]:
        """Return the tensors whose channel means are needed for bias correction."""
        return sorted(set(map(self.input_of, self.cpu_layers)))

    def _residual_adds(self, layers: Collection[str]) -> list[tuple[ir.Node, str]]:
        """Return each residual Add that follows one of `layers`, with the name of its skip input."""
        outputs = [
            self._nodes[name].outputs[0] for name in layers if self.layer_roles.matches(self.layer_roles.residual, name)
        ]
        return [
            (add, _name(add.inputs[1 - index]))
            for output in outputs
            for add, index in output.uses()
            if add.op_type == "Add"
        ]


def _output_after_relu(node: ir.Node) -> str:
    """Return the name of the node's output, or of the ReLU's output if a ReLU is its only consumer."""
    consumers = node.successors()
    if [consumer.op_type for consumer in consumers] == ["Relu"]:
        node = consumers[0]
    return _name(node.outputs[0])


def _name(value: ir.Value | None) -> str:
    assert value is not None and value.name
    return value.name


@dataclass(frozen=True)
class Quantiser:
    """Builds INT8 copies of the placement's graph. The layers named in `float_layers` stay in floating point."""

    placement: QdqPlacement
    ranges: Mapping[str, tuple[float, float]]  # It maps each of `placement.tensors()` to its calibrated (low, high).
    means: Mapping[str, np.ndarray]  # It maps each of `placement.layer_inputs()` to the mean of each channel.

    def for_cpu(self, float_layers: Collection[str] = ()) -> ir.Model:
        """Return a graph with uint8 activations and 7-bit weights.

        With 8-bit weights, the 16-bit sums of an x86 CPU without VNNI instructions would overflow.
        """
        model = self.placement.model.clone()
        nodes = layers_of(model)
        names = [name for name in self.placement.cpu_layers if name not in float_layers]
        for name in names:
            layer = _Layer(model.graph, nodes[name], self.means[self.placement.input_of(name)])
            layer.quantise_per_channel(np.maximum(layer.max_weights / _INT7_MAX, _MIN_SCALE))
        for tensor in _tensors_named(model, self.placement.cpu_tensors(names)):
            low, high = self.ranges[_name(tensor)]
            scale = max((max(high, 0) - min(low, 0)) / _UINT8_MAX, _MIN_SCALE)
            zero_point = round(-min(low, 0) / scale)
            # A zero point of 0 is the default. It is left out, because a file with fewer constants opens faster.
            _quantise_activation(model.graph, tensor, scale, np.array(zero_point, np.uint8) if zero_point else None)
        drop_unused_constants(model.graph)
        return model

    def for_tensorrt(self, float_layers: Collection[str] = ()) -> ir.Model:
        """Return a graph with symmetric int8 activations and weights. The caller converts the rest of it to FP16.

        `float_layers` may also name residual Adds, whose skip inputs are then not quantised.
        """
        model = self.placement.model.clone()
        nodes = layers_of(model)
        names = [name for name in self.placement.tensorrt_layers if name not in float_layers]
        for tensor in _tensors_named(model, self.placement.tensorrt_tensors(names, float_layers)):
            peak = np.abs(self.ranges[_name(tensor)]).max()
            scale = float(_round_up_to_fp16(peak / _INT8_MAX))
            _quantise_activation(model.graph, tensor, scale, _SYMMETRIC_ZERO_POINT)
        for name in names:
            layer = _Layer(model.graph, nodes[name], self.means[self.placement.input_of(name)])
            scales = _round_up_to_fp16(layer.max_weights / _INT8_MAX)
            if layer.is_linear:
                layer.quantise_per_channel(scales, with_zero_points=True)
            else:
                layer.quantise_per_tensor_and_rescale(scales)
        drop_unused_constants(model.graph)
        return model


def _tensors_named(model: ir.Model, names: Collection[str]) -> list[ir.Value]:
    return [tensor for tensor in float_tensors(model) if tensor.name in names]


def _quantise_activation(graph: ir.Graph, tensor: ir.Value, scale: float, zero_point: np.ndarray | None) -> None:
    """Insert a Q/DQ pair after `tensor`, and make all its consumers read the pair's output.

    The inference library then never has to store a floating-point copy of the tensor.
    """
    uses = tensor.uses()
    constants = [add_constant(graph, f"{tensor.name}.scale", np.array(scale, np.float32))]
    dtype = ir.DataType.UINT8
    if zero_point is not None:
        constants.append(add_constant(graph, f"{tensor.name}.zero", zero_point))
        dtype = ir.DataType.from_numpy(zero_point.dtype)
    quantised = add_node(graph, "QuantizeLinear", [tensor, *constants], f"{tensor.name}.{_INTEGERS}", dtype)
    redirect(uses, add_node(graph, "DequantizeLinear", [quantised, *constants], f"{tensor.name}.rounded", _FLOAT))


class _Layer:
    """A Conv or MatMul node to quantise. `max_weights` holds each output channel's largest absolute weight."""

    def __init__(self, graph: ir.Graph, node: ir.Node, input_means: np.ndarray) -> None:
        self._graph = graph
        self._node = node
        self._input_means = input_means
        self._weight = values_of(node.inputs[1])
        self.is_linear = node.op_type == "MatMul"
        self.max_weights = np.abs(self._by_output_channel(self._weight)).max((1, 2))

    def quantise_per_channel(self, scales: np.ndarray, with_zero_points: bool = False) -> None:
        """Quantise the weight with one scale for each output channel, and correct the bias for the rounding."""
        scales = scales.astype(np.float32)
        integers, bias_correction = self._quantise_weight(scales)
        constants = {_INTEGERS: integers, "scale": scales}
        if with_zero_points:
            constants["zero"] = np.zeros(len(scales), np.int8)
        self._replace_weight(constants, axis=1 if self.is_linear else 0)
        if self.is_linear:
            for add, index in self._node.outputs[0].uses():  # A linear layer's bias, if any, is in a separate Add.
                bias = add.inputs[1 - index] if add.op_type == "Add" else None
                if bias is not None and bias.is_initializer():
                    add.replace_input_with(1 - index, self._add_constant("bias", values_of(bias) + bias_correction))
        else:
            bias = self._add_constant("bias", self._conv_bias() + bias_correction)
            self._node.resize_inputs(3)
            self._node.replace_input_with(2, bias)

    def quantise_per_tensor_and_rescale(self, scales: np.ndarray) -> None:
        """Quantise a convolution's weight with one scale, and apply the per-channel `scales` in a BatchNormalization.

        The result equals per-channel quantisation. With per-channel scales on the weight itself, TensorRT-RTX would
        write the convolution's output to memory in FP32 instead of FP16, which doubles that memory traffic.
        """
        shared_scale = _round_up_to_fp16(np.median(scales))
        gains = _round_up_to_fp16(np.maximum(scales / shared_scale, _FP16_MIN_NORMAL))
        integers, bias_correction = self._quantise_weight(gains * shared_scale)
        self._replace_weight({_INTEGERS: integers, "scale": shared_scale, "zero": _SYMMETRIC_ZERO_POINT})
        parameters = {
            "gain": gains,
            "bias": self._conv_bias() + bias_correction,
            "mean": np.zeros_like(gains),
            "variance": np.ones_like(gains),
        }
        self._node.resize_inputs(2)  # The bias has moved into the BatchNormalization.
        output = self._node.outputs[0]
        uses = output.uses()
        inputs = [output, *(self._add_constant(name, values) for name, values in parameters.items())]
        name = f"{self._node.name}.rescaled"
        redirect(uses, add_node(self._graph, "BatchNormalization", inputs, name, _FLOAT, epsilon=0.0))

    def _by_output_channel(self, weight: np.ndarray) -> np.ndarray:
        """Reshape a weight to (output channels, input channels per group, kernel positions)."""
        return weight.T[..., None] if self.is_linear else weight.reshape(*weight.shape[:2], -1)

    def _quantise_weight(self, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the integer weight, and the bias correction that cancels each output channel's mean rounding error.

        Uncorrected, that mean error causes most of the accuracy loss from quantising the weights.
        """
        scales = scales if self.is_linear else scales.reshape(-1, 1, 1, 1)
        integers = (self._weight / scales).round()
        errors = self._by_output_channel(self._weight - integers * scales).sum(2)
        means_by_group = self._input_means.reshape(-1, errors.shape[1])
        outputs_per_group = len(errors) // len(means_by_group)
        correction = (errors * means_by_group.repeat(outputs_per_group, 0)).sum(1)
        return integers.astype(np.int8), correction.astype(np.float32)

    def _conv_bias(self) -> np.ndarray | int:
        return values_of(self._node.inputs[2]) if len(self._node.inputs) > 2 else 0

    def _add_constant(self, name: str, values: np.ndarray) -> ir.Value:
        return add_constant(self._graph, f"{self._node.name}.int8.{name}", np.asarray(values))

    def _replace_weight(self, constants: Mapping[str, np.ndarray], **attributes: int) -> None:
        """Make the layer read its weight from a new DequantizeLinear node, whose inputs are `constants`."""
        inputs = [self._add_constant(name, values) for name, values in constants.items()]
        weight = add_node(self._graph, "DequantizeLinear", inputs, f"{self._node.name}.int8", _FLOAT, **attributes)
        self._node.replace_input_with(1, weight)
        # Dequantise directly before the layer, so that an unoptimised run never has all the FP32 weights in memory.
        dequantise = weight.producer()
        assert dequantise is not None
        self._graph.insert_before(self._node, dequantise)


def _round_up_to_fp16(scales: np.ndarray) -> np.ndarray:
    """Round scales up to values that FP16 represents exactly, so that the conversion to FP16 cannot change them."""
    scales = np.maximum(scales, _MIN_SCALE)
    spacing = np.maximum(2.0 ** (np.floor(np.log2(scales)) - _FP16_MANTISSA_BITS), _FP16_MIN_SUBNORMAL)
    return (np.ceil(scales / spacing) * spacing).astype(np.float32)
