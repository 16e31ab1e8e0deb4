"""Wide 3x3 convolutions by Winograd's method along each row: a tile of n pixels takes n + 2 products, rather than 3n.

OpenVINO has no such kernel, so this spells it out. GPUs do better on the plain convolution, which is why it happens
when a file is opened and not when it is exported. Along both axes it would take much more memory for the weights.
"""

from typing import Any, Literal

import numpy as np

from .library import openvino
from .nodes import only_reader, source, stored

LEAST_CHANNELS = 256  # With fewer, moving the pixels costs about what the products save.
LEAST_PIXELS = 256  # Of a frame. With fewer, the time saved is not worth the larger weights' memory.
WIDEST = 40  # A row is transformed by one dense matrix, whose cost grows with the square of its length.

_PLAIN = {"strides": [1, 1], "dilations": [1, 1], "pads_begin": [1, 1], "pads_end": [1, 1]}


def use_winograd(graph: Any, tile: Literal[2, 3]) -> None:
    """In place, on the floating-point convolutions that gain from it. The graph's shapes are fixed.

    The larger `tile` saves more products, and its weights take more memory.
    """
    for node in graph.get_ordered_ops():
        if _is_plain_3x3(node):
            _, channels, height, width = node.input(0).get_shape()
            if channels >= LEAST_CHANNELS and height * width >= LEAST_PIXELS and width <= WIDEST:
                _rewrite(node, tile)


def _is_plain_3x3(node: Any) -> bool:
    """The one kind of convolution that `_rewrite` computes: dense, with stored weights, and padded by one."""
    return (
        node.get_type_name() == "Convolution"
        and (weight := stored(node, 1)) is not None
        and weight.shape[2:] == (3, 3)
        and _PLAIN.items() <= node.get_attributes().items()
    )


def _rewrite(conv: Any, tile: int) -> None:
    ops, weight = openvino().opset13, conv.input_value(1).get_node().data
    frames, inputs, height, width = conv.input(0).get_shape()
    outputs, tiles, products = len(weight), -(-width // tile), tile + 2
    from_row = np.zeros((tiles, products, tiles * tile + 2), np.float32)
    for index in range(tiles):
        from_row[index, :, index * tile :][:, :products] = np.linalg.inv(_evaluation(products, products)).T
    from_row = from_row.reshape(tiles * products, -1)[:, 1 : width + 1]  # The padding is zeros, so it needs no column.
    to_row = np.kron(np.eye(tiles, dtype=np.float32), _evaluation(tile, products).T)[:width]
    taps = weight.reshape(-1, 3).T.astype(np.float32, copy=False)
    kernels = (_evaluation(3, products) @ taps).reshape(products, outputs, inputs, 1, 3)

    def constant(values: np.ndarray) -> Any:
        return ops.constant(np.ascontiguousarray(values, np.float32))

    def as_rows(images: Any, length: int) -> Any:
        return ops.reshape(ops.transpose(images, [0, 2, 3, 1]), [frames * height, length, -1], False)

    def as_images(rows: Any, *size: int) -> Any:
        return ops.transpose(ops.reshape(rows, [frames, *size, -1], False), [0, 3, 1, 2])

    # In an FP16 graph too, the new weights keep all their digits. OpenVINO computes that in FP32, and drops the casts.
    x = ops.matmul(constant(from_row), as_rows(ops.convert(conv.input_value(0), np.float32), width), False, False)
    # Each of a tile's products is a group. Rows lie end to end, since the kernels are slow on short ones.
    x = as_images(x, 1, height * tiles)
    x = ops.group_convolution(x, constant(kernels), [1, 1], [0, tiles], [0, tiles], [1, tiles])
    x = ops.matmul(constant(to_row), as_rows(x, tiles * products), False, False)
    # Done on the rows, the bias and the ReLU become part of that product.
    last = conv
    if (add := only_reader(last, "Add")) and (bias := _bias_in(add, outputs)) is not None:
        last, x = add, ops.add(x, constant(bias))
    if relu := only_reader(last, "Relu"):
        last, x = relu, ops.relu(x)
    last.output(0).replace(ops.convert(as_images(x, height, width), weight.dtype).output(0))


def _evaluation(terms: int, points: int) -> np.ndarray:
    """From a polynomial's coefficients to its values at so many points, of which the last is infinity."""
    finite = np.vander([0, 1, -1, 2][: points - 1], terms, increasing=True)
    return np.vstack([finite, np.eye(terms)[-1]]).astype(np.float32)


def _bias_in(add: Any, channels: int) -> np.ndarray | None:
    """OpenVINO reads a convolution's bias as the addition of a reshaped constant."""
    shaped = source(add, 1, "Reshape")
    is_bias = shaped and list(add.input(1).get_shape()) == [1, channels, 1, 1]
    return bias.ravel() if is_bias and (bias := stored(shaped, 0)) is not None else None
