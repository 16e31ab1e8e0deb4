"""Finding the layers of an exported ONNX graph.

A layer is a convolution, or the MatMul of a linear layer. The export names each one after its PyTorch module.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # mam-build imports this module, and must run without onnx_ir.
    import onnx_ir as ir

NOT_A_LAYER = "node_"  # This prefix starts the name of every node that is not a layer.


def is_layer(node: ir.Node) -> bool:
    return node.op_type == "Conv" or (node.op_type == "MatMul" and not str(node.name).startswith(NOT_A_LAYER))


def layers_of(model: ir.Model) -> dict[str, ir.Node]:
    """Return the layers by name, in the order in which they run."""
    return {str(node.name): node for node in model.graph if is_layer(node)}
