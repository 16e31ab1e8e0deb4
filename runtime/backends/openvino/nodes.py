"""Looking around a node of OpenVINO's graph."""

from typing import Any

import numpy as np


def source(node: Any, index: int, kind: str) -> Any:
    """The node that makes this input, if it is of this kind."""
    maker = node.input_value(index).get_node()
    return maker if maker.get_type_name() == kind else None


def stored(node: Any, index: int) -> np.ndarray | None:
    """The values of a node's input, if they are constant."""
    constant = source(node, index, "Constant")
    return constant.data if constant else None


def only_reader(node: Any, kind: str) -> Any:
    """The node that reads this one's values, if it is of this kind and there is no other."""
    readers = [port.get_node() for port in node.output(0).get_target_inputs()]
    readers = [reader for reader in readers if reader.get_type_name() != "ShapeOf"]
    return readers[0] if [reader.get_type_name() for reader in readers] == [kind] else None
