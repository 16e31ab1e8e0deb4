"""Wide 3x3 convolutions by Winograd's F(3x3, 3x3): 25 products for a tile of nine outputs, rather than 81.

ONNX Runtime has no such CPU kernel, so this spells it out in matrix products. GPUs do better on the plain
convolution, which is why it happens when a file is opened and not when it is exported.
"""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

# Below these, moving the tiles costs more than the products save.
LEAST_CHANNELS, LEAST_TILES = 256, 64

# A convolution may leave out any of these attributes but its pads.
_PLAIN = {
    "pads": [1, 1, 1, 1],
    "auto_pad": b"NOTSET",
    "dilations": [1, 1],
    "group": 1,
    "kernel_shape": [3, 3],
    "strides": [1, 1],
}

_POINTS = np.array([0, 1, -1, 2.0])  # And infinity.


def _evaluation(terms: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_FROM_WEIGHT, _FROM_TILE, _TO_OUTPUT = (
    np.kron(matrix, matrix).astype(np.float32)
    for matrix in (_evaluation(3), np.linalg.inv(_evaluation(5)).T, _evaluation(3).T)
)


def use_winograd(model: onnx.ModelProto) -> None:
    """In place, on the floating-point convolutions that gain from it."""
    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    shapes = {value.name: [axis.dim_value for axis in value.type.tensor_type.shape.dim] for value in graph.value_info}
    nodes: list[onnx.NodeProto] = []
    constants: dict[str, np.ndarray] = {}
    for node in graph.node:
        if _gains(node, weights, shapes):
            weight, bias = (numpy_helper.to_array(weights[name]) for name in node.input[1:])
            nodes += _rewrite(node, weight, bias, shapes[node.input[0]][2], constants)
        else:
            nodes.append(node)
    if constants:
        used = {name for node in nodes for name in node.input}
        del graph.node[:]
        graph.node.extend(nodes)
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name not in used:
                del graph.initializer[index]
        while constants:
            name, value = constants.popitem()
            graph.initializer.append(numpy_helper.from_array(value, name))


def _gains(node: onnx.NodeProto, weights: dict[str, onnx.TensorProto], shapes: dict[str, list[int]]) -> bool:
    if not _is_plain_3x3(node, weights) or len(shape := shapes.get(node.input[0], [])) != 4:
        return False
    frames, channels, height, width = shape
    tiles = (frames or 4) * (height // 3) ** 2  # Zero stands for a free batch.
    return height == width and height % 3 == 0 and channels >= LEAST_CHANNELS and tiles >= LEAST_TILES


def _is_plain_3x3(node: onnx.NodeProto, weights: dict[str, onnx.TensorProto]) -> bool:
    """The one kind of convolution that `_rewrite` computes: dense, in FP32, with a bias, and padded by one."""
    if node.op_type != "Conv" or len(node.input) != 3 or not all(name in weights for name in node.input[1:]):
        return False
    weight = weights[node.input[1]]
    given = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return (
        weight.data_type == onnx.TensorProto.FLOAT
        and weight.dims[2:] == [3, 3]
        and given == {name: value for name, value in _PLAIN.items() if name in given or name == "pads"}
    )


def _rewrite(
    conv: onnx.NodeProto, weight: np.ndarray, bias: np.ndarray, size: int, constants: dict[str, np.ndarray]
) -> list[onnx.NodeProto]:
    outputs, inputs = weight.shape[:2]
    nodes: list[onnx.NodeProto] = []

    def add(operator: str, *operands: str | np.ndarray | list[int], **attributes: Any) -> str:
        name = f"{conv.output[0]}.winograd{len(nodes)}"
        names = [operand if isinstance(operand, str) else f"{name}.{i}" for i, operand in enumerate(operands)]
        constants.update({n: np.asarray(x) for n, x in zip(names, operands, strict=True) if not isinstance(x, str)})
        nodes.append(helper.make_node(operator, names, [name], **attributes))
        return name

    # Pixels are rows of (frame, channel). The border reads one more row, of zeros.
    pixels = np.pad(np.arange(size * size).reshape(size, size), 1, constant_values=size * size)
    windows = np.lib.stride_tricks.sliding_window_view(pixels, (5, 5))[::3, ::3].transpose(2, 3, 0, 1)
    places = np.arange(size * size).reshape(3, 3, size // 3, size // 3).transpose(2, 0, 3, 1)
    kernels = (_FROM_WEIGHT @ weight.transpose(2, 3, 1, 0).reshape(9, -1)).reshape(25, inputs, outputs)

    x = add("Reshape", add("Transpose", conv.input[0], perm=[0, 2, 3, 1]), [-1, size * size, inputs])
    x = add("Gather", add("Pad", add("Transpose", x, perm=[1, 0, 2]), [0, 0, 0, 1, 0, 0]), windows.ravel())
    x = add("MatMul", _FROM_TILE, add("Reshape", x, [25, -1]))
    x = add("MatMul", add("Reshape", x, [25, -1, inputs]), kernels)
    x = add("MatMul", _TO_OUTPUT, add("Reshape", x, [25, -1]))
    x = add("Gather", add("Reshape", x, [size * size, -1, outputs]), places.ravel())
    x = add("Add", add("Transpose", x, perm=[1, 0, 2]), bias)
    add("Transpose", add("Reshape", x, [-1, size, size, outputs]), perm=[0, 3, 1, 2])
    nodes[-1].output[0] = conv.output[0]
    return nodes
