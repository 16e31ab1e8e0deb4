"""A traced graph's layers: its convolutions and the products of its linear layers, named after their modules."""

import onnx


def is_layer(node: onnx.NodeProto) -> bool:
    """The exporter starts the names of all other nodes with `node_`."""
    return node.op_type == "Conv" or (node.op_type == "MatMul" and not node.name.startswith("node_"))


def layers_of(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for node in model.graph.node if is_layer(node)]
