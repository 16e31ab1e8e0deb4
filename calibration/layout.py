"""Which layers and tensors of an FP32 graph become INT8, on TensorRT and on a CPU."""

from collections.abc import Collection

import onnx_ir as ir

from mamnet.base import Anatomy

from .graphs import float_tensors
from .layers import is_layer, layers_of


class Layout:
    """Layers and tensors go by their names, which hold in copies of the graph too."""

    def __init__(self, model: ir.Model, anatomy: Anatomy) -> None:
        self.model, self.anatomy = model, anatomy
        self._nodes = layers_of(model)
        self.cpu_layers = [name for name in self._nodes if not anatomy.matches(anatomy.never_int8, name)]
        self.tensorrt_layers = [name for name in self.cpu_layers if not anatomy.matches(anatomy.cpu_only_int8, name)]
        self._feeding_a_layer: set[ir.Node] = set()
        for node in reversed(model.graph):
            if any(is_layer(reader) or reader in self._feeding_a_layer for reader in node.successors()):
                self._feeding_a_layer.add(node)

    def input_of(self, layer: str) -> str:
        return _name(self._nodes[layer].inputs[0])

    def tensorrt_tensors(self, layers: Collection[str], in_fp32: Collection[str] = ()) -> set[str]:
        """NVIDIA's placement: the inputs of layers, and the skip input of each residual add."""
        skips = {skip for add, skip in self._residual_adds(layers) if add.name not in in_fp32}
        return skips | set(map(self.input_of, layers))

    def cpu_tensors(self, layers: Collection[str]) -> set[str]:
        """ONNX Runtime also needs the results of convolutions and adds in 8 bits. Logits are too delicate for that."""
        convs = [node for name in layers if (node := self._nodes[name]).op_type == "Conv"]
        makers = [conv for conv in convs if conv in self._feeding_a_layer]
        makers += [add for add, _ in self._residual_adds(layers)]
        return self.tensorrt_tensors(layers) | set(map(_result_after_relu, makers))

    def tensors(self) -> list[str]:
        """All that need a range, in the order in which they are made."""
        needed = self.cpu_tensors(self.cpu_layers)
        return [name for tensor in float_tensors(self.model) if (name := _name(tensor)) in needed]

    def layer_inputs(self) -> list[str]:
        return sorted(set(map(self.input_of, self.cpu_layers)))

    def _residual_adds(self, layers: Collection[str]) -> list[tuple[ir.Node, str]]:
        """The additions of a skip connection that follow one of `layers`, each with its skip input."""
        results = [self._nodes[name].outputs[0] for name in layers if self.anatomy.matches(self.anatomy.residual, name)]
        return [
            (add, _name(add.inputs[1 - index]))
            for result in results
            for add, index in result.uses()
            if add.op_type == "Add"
        ]


def _result_after_relu(node: ir.Node) -> str:
    readers = node.successors()
    return _name((readers[0] if [reader.op_type for reader in readers] == ["Relu"] else node).outputs[0])


def _name(value: ir.Value | None) -> str:
    assert value is not None and value.name
    return value.name
