"""A traced graph's layers: its convolutions and the products of its linear layers, named after their modules."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # mam-build needs only the names, and runs without it.
    import onnx_ir as ir

NOT_A_LAYER = "node_"  # The names of all other nodes start with this.


def is_layer(node: ir.Node) -> bool:
    return node.op_type == "Conv" or (node.op_type == "MatMul" and not str(node.name).startswith(NOT_A_LAYER))


def layers_of(model: ir.Model) -> dict[str, ir.Node]:
    return {str(node.name): node for node in model.graph if is_layer(node)}
