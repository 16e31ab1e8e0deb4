"""Two passes that rewrite OpenVINO's graph for speed when a file is opened. Both need fixed shapes.

GPUs are faster on the original graph, which is why this is not done at export.
"""

import math
from typing import Any, Literal

import numpy as np

from .library import openvino

# Winograd's method is used only within these limits.
MIN_CHANNELS = 256  # With fewer, transforming the pixels costs about as much as the multiplications that it saves.
MIN_PIXELS = 256  # In a smaller feature map, the time saved is not worth the larger weights' memory.
MAX_WIDTH = 40  # A row is transformed by one dense matrix, whose cost grows with the square of its length.

_PLAIN = {"strides": [1, 1], "dilations": [1, 1], "pads_begin": [1, 1], "pads_end": [1, 1]}


def use_winograd(graph: Any, tile: Literal[2, 3]) -> None:
    """Compute large floating-point 3x3 convolutions by Winograd's method along each row, which OpenVINO lacks.

    A tile of n pixels then takes n + 2 multiplications instead of 3n. The larger `tile` saves more of them, and its
    weights take more memory. Using the method along the columns too would take much more memory still.
    """
    for node in graph.get_ordered_ops():
        if _is_plain_3x3(node):
            _, channels, height, width = node.input(0).get_shape()
            if channels >= MIN_CHANNELS and height * width >= MIN_PIXELS and width <= MAX_WIDTH:
                _to_winograd(node, tile)


def _is_plain_3x3(node: Any) -> bool:
    """Whether it is a dense 3x3 convolution with constant weights, a stride of one and a padding of one."""
    if node.get_type_name() != "Convolution":
        return False
    weight = _constant_input(node, 1)
    return weight is not None and weight.shape[2:] == (3, 3) and _PLAIN.items() <= node.get_attributes().items()


def _to_winograd(conv: Any, tile: int) -> None:
    """Transform each row with `from_row`, convolve down the columns, and transform back with `to_row`."""
    ops = openvino().opset13
    weight = conv.input_value(1).get_node().data
    frames, inputs, height, width = conv.input(0).get_shape()
    outputs = len(weight)
    tiles = math.ceil(width / tile)
    products = tile + 2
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

    # The new weights are FP32 even in an FP16 graph. OpenVINO never computes in FP16 here, so it drops the casts.
    x = ops.matmul(constant(from_row), as_rows(ops.convert(conv.input_value(0), np.float32), width), False, False)
    # Each of a tile's products is one group. The rows are joined into one, because short rows make the kernels slow.
    x = as_images(x, 1, height * tiles)
    x = ops.group_convolution(x, constant(kernels), [1, 1], [0, tiles], [0, tiles], [1, tiles])
    x = ops.matmul(constant(to_row), as_rows(x, tiles * products), False, False)
    # Applying the bias and the ReLU right after the matrix product lets OpenVINO fuse them into it.
    last = conv
    add = _only_consumer(conv, "Add")
    bias = _convolution_bias(add, outputs) if add else None
    if bias is not None:
        last, x = add, ops.add(x, constant(bias))
    if relu := _only_consumer(last, "Relu"):
        last, x = relu, ops.relu(x)
    last.output(0).replace(ops.convert(as_images(x, height, width), weight.dtype).output(0))


def _evaluation(terms: int, points: int) -> np.ndarray:
    """The matrix that evaluates a polynomial of `terms` coefficients at `points` points. The last is infinity."""
    finite = np.vander([0, 1, -1, 2][: points - 1], terms, increasing=True)
    return np.vstack([finite, np.eye(terms)[-1]]).astype(np.float32)


def _convolution_bias(add: Any, channels: int) -> np.ndarray | None:
    """The bias that this node adds, if any. OpenVINO represents a convolution's bias as a reshaped constant."""
    reshape = _producer(add, 1, "Reshape")
    if not reshape or list(add.input(1).get_shape()) != [1, channels, 1, 1]:
        return None
    bias = _constant_input(reshape, 0)
    return None if bias is None else bias.ravel()


def linear_as_convolutions(graph: Any) -> None:
    """Compute INT8 linear layers as 1x1 convolutions, which give the same results.

    Without VNNI, OpenVINO's INT8 linear layer is no faster than FP32, but its convolution is twice as fast.
    """
    for node in graph.get_ordered_ops():
        weight = _int8_weight(node) if node.get_type_name() == "MatMul" else None
        if weight:
            _to_convolution(node, *weight)


def _int8_weight(product: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """A MatMul's INT8 weights (inputs, outputs) and the scale of each output, or None if it has other weights.

    OpenVINO represents a DequantizeLinear without a zero point as Multiply(Convert(integers), Reshape(scales)).
    """
    is_transposed = any(product.get_attributes().values())
    multiply = _producer(product, 1, "Multiply")
    if is_transposed or not multiply:
        return None
    convert = _producer(multiply, 0, "Convert")
    reshape = _producer(multiply, 1, "Reshape")
    if not convert or not reshape:
        return None
    integers, scales = _constant_input(convert, 0), _constant_input(reshape, 0)
    if integers is None or scales is None or integers.dtype != np.int8 or integers.ndim != 2:
        return None
    return (integers, scales) if list(reshape.output(0).get_shape()) == [1, integers.shape[1]] else None


def _to_convolution(product: Any, integers: np.ndarray, scales: np.ndarray) -> None:
    ops = openvino().opset13
    shape = list(product.output(0).get_shape())

    def by_channel(values: np.ndarray, *axes: int) -> Any:
        return ops.constant(np.ascontiguousarray(values).reshape(axes))

    weight = ops.convert(by_channel(integers.T, -1, len(integers), 1, 1), np.float32)
    x = ops.transpose(ops.reshape(product.input_value(0), [1, 1, -1, len(integers)], False), [0, 3, 1, 2])
    x = ops.convolution(x, ops.multiply(weight, by_channel(scales, -1, 1, 1, 1)), [1, 1], [0, 0], [0, 0], [1, 1])
    # Applying the bias and the GELU right after the convolution lets OpenVINO fuse them into it.
    last = product
    add = _only_consumer(product, "Add")
    bias = _constant_input(add, 1) if add else None
    if bias is not None and bias.shape == scales.shape:
        last, x = add, ops.add(x, by_channel(bias, 1, -1, 1, 1))
    if gelu := _only_consumer(last, "Gelu"):
        last, x = gelu, ops.gelu(x, gelu.get_attributes()["approximation_mode"])
    last.output(0).replace(ops.reshape(ops.transpose(x, [0, 2, 3, 1]), shape, False).output(0))


def _producer(node: Any, index: int, kind: str) -> Any:
    """The node that produces this input, or None unless it is of this kind."""
    producer = node.input_value(index).get_node()
    return producer if producer.get_type_name() == kind else None


def _constant_input(node: Any, index: int) -> np.ndarray | None:
    """The values of a node's input, if they are constant."""
    constant = _producer(node, index, "Constant")
    return constant.data if constant else None


def _only_consumer(node: Any, kind: str) -> Any:
    """The node that reads this one's values, or None unless it is of this kind and there is no other."""
    consumers = [port.get_node() for port in node.output(0).get_target_inputs()]
    consumers = [consumer for consumer in consumers if consumer.get_type_name() != "ShapeOf"]
    return consumers[0] if [consumer.get_type_name() for consumer in consumers] == [kind] else None
