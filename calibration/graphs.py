"""Helpers for editing ONNX graphs, shared by `calibration` and `export`."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from .layers import NOT_A_LAYER


def to_bytes(model: ir.Model) -> bytes:
    return ir.to_proto(model).SerializeToString()


def values_of(value: ir.Value | None) -> np.ndarray:
    """Return the contents of an initializer."""
    assert value is not None and value.const_value is not None
    return value.const_value.numpy()


def add_constant(graph: ir.Graph, name: str, values: np.ndarray) -> ir.Value:
    """Add an initializer to the graph, and return it."""
    tensor = ir.tensor(values, name=name)
    constant = ir.val(name, tensor.dtype, values.shape, const_value=tensor)
    graph.register_initializer(constant)
    return constant


def add_node(
    graph: ir.Graph, operator: str, inputs: Sequence[ir.Value], name: str, dtype: ir.DataType, **attributes: Any
) -> ir.Value:
    """Insert a node directly after the producer of its first input. Return its output, shaped like that input."""
    result = ir.val(name, dtype, inputs[0].shape)
    node = ir.node(operator, inputs, attributes, outputs=[result], name=NOT_A_LAYER + name)
    if producer := inputs[0].producer():
        graph.insert_after(producer, node)
    else:
        graph.insert_before(graph[0], node)
    return result


def redirect(uses: Iterable[tuple[ir.Node, int]], value: ir.Value) -> None:
    """Make each (node, input index) in `uses` read `value` instead."""
    for node, index in uses:
        node.replace_input_with(index, value)


def drop_unused_constants(graph: ir.Graph) -> None:
    """Remove unused initializers.

    onnx-ir's RemoveUnusedNodesPass is avoided, because it would also edit BatchNormalization nodes.
    """
    for name in [name for name, constant in graph.initializers.items() if not constant.uses()]:
        del graph.initializers[name]


def float_tensors(model: ir.Model) -> list[ir.Value]:
    """Return the FP32 tensors that the graph computes, in order."""
    return [value for node in model.graph for value in node.outputs if value.dtype == ir.DataType.FLOAT]
