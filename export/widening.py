"""What moves to FP32, and in which order, when an FP16 graph is too far from its reference."""

from dataclasses import dataclass

import onnx

from mamnet.base import Anatomy


@dataclass(frozen=True)
class Step:
    """`part` names these `nodes` of the graph for the user."""

    part: str
    nodes: list[str]


def widening_steps(fp32: onnx.ModelProto, anatomy: Anatomy) -> list[Step]:
    """From the cheapest to the dearest. Each step's nodes join those of the steps before it."""
    names = [node.name for node in fp32.graph.node]
    attention, decoder = (names.index(layer) for layer in anatomy.attention)
    # The attention comes first because its logits can be large.
    # Some TensorRT releases square a normalisation's input in the type that it comes in.
    normalisations = [node.name for node in fp32.graph.node if node.op_type == "LayerNormalization"]
    return [
        Step("the attention", names[attention:decoder]),
        Step("the normalisations", normalisations),
        Step("the decoder", names[decoder:]),
    ]
