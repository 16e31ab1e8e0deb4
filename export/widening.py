"""What moves to FP32, and in which order, when an FP16 graph is too far from its reference."""

from collections.abc import Callable, Iterator

import onnx_ir as ir

from calibration.layers import layers_of
from mamnet.base import Anatomy
from runtime import AccuracyError

from .report import Written


class TooCoarse(AccuracyError):
    """FP16's rounding alone takes the maps too far from the reference."""


def ever_wider(
    graph: ir.Model,
    anatomy: Anatomy,
    unsafe: list[str],
    say: Callable[[str], None],
    new_file: Callable[[], Written],
    write: Callable[[Written, list[str]], None],
) -> Iterator[Written]:
    """The file with only the `unsafe` nodes of the FP32 `graph` in FP32, and then with more and more of them.

    `write` writes and checks it with the nodes that it is given. Where that raises TooCoarse, the next step follows.
    """
    attempts: list[tuple[list[str], list[str]]] = [([], unsafe)]
    for part, added in _steps(graph, anatomy).items():
        parts, nodes = attempts[-1]
        if not set(added) <= set(nodes):
            attempts.append(([*parts, part], nodes + added))
    layers = layers_of(graph)
    for parts, nodes in attempts:
        if parts:
            say(f"Trying again with {' and '.join(parts)} in FP32.")
        try:
            write(written := new_file(), nodes)
        except TooCoarse as error:
            if nodes is attempts[-1][1]:
                raise
            say(str(error))
            continue
        written.details |= {"kept_in_fp32": [name for name in layers if name in nodes], "widened": parts}
        written.checked.append(
            f"{len(written.details['kept_in_fp32'])} of {len(layers)} layers need more range or digits than "
            "FP16, and stay in FP32" + (f" with {' and '.join(parts)}" if parts else "")
        )
        yield written


def _steps(graph: ir.Model, anatomy: Anatomy) -> dict[str, list[str]]:
    """The nodes of each part, from the cheapest to the dearest."""
    names = [str(node.name) for node in graph.graph]
    attention, decoder = (names.index(layer) for layer in anatomy.attention)
    return {
        "the attention": names[attention:decoder],  # Its logits can be large.
        # Some TensorRT releases square a normalisation's input in the type that it comes in.
        "the normalisations": [str(node.name) for node in graph.graph if node.op_type == "LayerNormalization"],
        "the decoder": names[decoder:],
    }
