"""Small edits to ONNX graphs, which the passes here and in `export` share."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from .layers import NOT_A_LAYER


def to_bytes(model: ir.Model) -> bytes:
    return ir.to_proto(model).SerializeToString()


def values_of(value: ir.Value | None) -> np.ndarray:
    """Of an initializer."""
    assert value is not None and value.const_value is not None
    return value.const_value.numpy()


def add_constant(graph: ir.Graph, name: str, values: np.ndarray) -> ir.Value:
    tensor = ir.tensor(values, name=name)
    graph.register_initializer(constant := ir.val(name, tensor.dtype, values.shape, const_value=tensor))
    return constant


def add_node(
    graph: ir.Graph, operator: str, inputs: Sequence[ir.Value], name: str, dtype: ir.DataType, **attributes: Any
) -> ir.Value:
    """Add a node right after its first input is made. Its result has that input's shape, unless you change it."""
    result = ir.val(name, dtype, inputs[0].shape)
    node = ir.node(operator, inputs, attributes, outputs=[result], name=NOT_A_LAYER + name)
    if maker := inputs[0].producer():
        graph.insert_after(maker, node)
    else:
        graph.insert_before(graph[0], node)
    return result


def redirect(uses: Iterable[tuple[ir.Node, int]], value: ir.Value) -> None:
    """Make these inputs of nodes read `value`."""
    for node, index in uses:
        node.replace_input_with(index, value)


def drop_unused_constants(graph: ir.Graph) -> None:
    for name in [name for name, constant in graph.initializers.items() if not constant.uses()]:
        del graph.initializers[name]


def float_tensors(model: ir.Model) -> list[ir.Value]:
    """The FP32 tensors that the graph computes."""
    return [value for node in model.graph for value in node.outputs if value.dtype == ir.DataType.FLOAT]
