"""Two passes that rewrite OpenVINO's graph for speed on a CPU. Both need fixed shapes.

They run when a file is opened, and not at export, because the same ONNX file also serves GPUs, which these rewrites
would slow down.
"""

import math
from typing import Any, Literal

import numpy as np

from .library import openvino

# Winograd's method is used only within these limits.
MIN_CHANNELS = 256  # With fewer input channels, the transforms cost about as much as they save.
MIN_PIXELS = 256  # With fewer pixels, the time saved is not worth the memory of the transformed weights.
MAX_WIDTH = 40  # A row is transformed by one dense matrix, whose cost grows with the square of its length.

_PLAIN_ATTRIBUTES = {"strides": [1, 1], "dilations": [1, 1], "pads_begin": [1, 1], "pads_end": [1, 1]}


def use_winograd(graph: Any, tile: Literal[2, 3]) -> None:
    """Compute large floating-point 3x3 convolutions by Winograd's method along each row. OpenVINO lacks that method.

    Each row is cut into tiles of `tile` pixels. A tile of n pixels takes n + 2 multiplications instead of 3n. A larger
    tile saves more multiplications, but its transformed weights take more memory. Using the method along the columns
    too would take much more memory still.
    """
    for node in graph.get_ordered_ops():
        if _is_plain_3x3(node):
            _, channels, height, width = node.input(0).get_shape()
            if channels >= MIN_CHANNELS and height * width >= MIN_PIXELS and width <= MAX_WIDTH:
                _to_winograd(node, tile)


def _is_plain_3x3(node: Any) -> bool:
    """Whether the node is an ungrouped 3x3 convolution with constant weights, a stride of one and a padding of one."""
    if node.get_type_name() != "Convolution":
        return False
    weight = _constant_input(node, 1)
    is_3x3 = weight is not None and weight.shape[2:] == (3, 3)
    return is_3x3 and _PLAIN_ATTRIBUTES.items() <= node.get_attributes().items()


def _to_winograd(conv: Any, tile: int) -> None:
    """Replace a convolution by Winograd's three steps.

    The input transform turns each tile of a row into the `tile + 2` values that the method multiplies. A grouped
    convolution multiplies them by the transformed weights, and sums over the channels and over three adjacent rows. The
    output transform turns those products back into a row of pixels.
    """
    ops = openvino().opset13
    weight = conv.input_value(1).get_node().data
    frames, inputs, height, width = conv.input(0).get_shape()
    outputs = len(weight)
    tiles = math.ceil(width / tile)
    products = tile + 2
    input_transform = np.zeros((tiles, products, tiles * tile + 2), np.float32)
    tile_transform = np.linalg.inv(_evaluation_matrix(products, products)).T
    for index in range(tiles):
        input_transform[index, :, index * tile :][:, :products] = tile_transform
    # Drop the matrix's columns for the padding, which would only multiply zeros.
    input_transform = input_transform.reshape(tiles * products, -1)[:, 1 : width + 1]
    output_transform = np.kron(np.eye(tiles, dtype=np.float32), _evaluation_matrix(tile, products).T)[:width]
    taps = weight.reshape(-1, 3).T.astype(np.float32, copy=False)
    kernels = (_evaluation_matrix(3, products) @ taps).reshape(products, outputs, inputs, 1, 3)

    def constant(values: np.ndarray) -> Any:
        return ops.constant(np.ascontiguousarray(values, np.float32))

    def as_rows(images: Any, length: int) -> Any:
        return ops.reshape(ops.transpose(images, [0, 2, 3, 1]), [frames * height, length, -1], False)

    def as_images(rows: Any, *size: int) -> Any:
        return ops.transpose(ops.reshape(rows, [frames, *size, -1], False), [0, 3, 1, 2])

    # The new weights are FP32 even in an FP16 graph. That costs no time: OpenVINO never computes in FP16 here, so it
    # removes the conversions.
    x = as_rows(ops.convert(conv.input_value(0), np.float32), width)
    x = ops.matmul(constant(input_transform), x, False, False)
    # Each of a tile's products is one group of the convolution. All rows are laid end to end as one long row, because
    # OpenVINO is slow on short rows. The tiles above and below a tile then lie `tiles` positions before and after it,
    # so the convolution over three rows becomes a 1x3 convolution with a dilation of `tiles`.
    x = as_images(x, 1, height * tiles)
    x = ops.group_convolution(x, constant(kernels), [1, 1], [0, tiles], [0, tiles], [1, tiles])
    x = ops.matmul(constant(output_transform), as_rows(x, tiles * products), False, False)
    # Applying the bias and the ReLU right after the matrix product lets OpenVINO fuse them into it.
    last = conv
    add = _only_consumer(conv, "Add")
    bias = _convolution_bias(add, outputs) if add else None
    if bias is not None:
        last, x = add, ops.add(x, constant(bias))
    if relu := _only_consumer(last, "Relu"):
        last, x = relu, ops.relu(x)
    last.output(0).replace(ops.convert(as_images(x, height, width), weight.dtype).output(0))


def _evaluation_matrix(terms: int, points: int) -> np.ndarray:
    """Return the matrix that evaluates a polynomial of `terms` coefficients at `points` points.

    The points are taken from 0, 1, -1 and 2, and the last point is infinity. Winograd's method is built on this.
    """
    finite = np.vander([0, 1, -1, 2][: points - 1], terms, increasing=True)
    return np.vstack([finite, np.eye(terms)[-1]]).astype(np.float32)


def _convolution_bias(add: Any, channels: int) -> np.ndarray | None:
    """Return the bias that an Add node adds, or None. OpenVINO stores a convolution's bias as a reshaped constant."""
    reshape = _producer(add, 1, "Reshape")
    if not reshape or list(add.input(1).get_shape()) != [1, channels, 1, 1]:
        return None
    bias = _constant_input(reshape, 0)
    return None if bias is None else bias.ravel()


def linear_as_convolutions(graph: Any) -> None:
    """Compute INT8 linear layers as 1x1 convolutions, which have the same results.

    On a CPU without VNNI instructions, OpenVINO's INT8 linear layer is no faster than FP32, but its INT8 convolution is
    twice as fast.
    """
    for node in graph.get_ordered_ops():
        weight = _int8_weight(node) if node.get_type_name() == "MatMul" else None
        if weight:
            _to_convolution(node, *weight)


def _int8_weight(matmul: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """Return a MatMul's INT8 weights (inputs, outputs) and the scale of each output, or None if it has other weights.

    OpenVINO represents a DequantizeLinear without a zero point as Multiply(Convert(integers), Reshape(scales)).
    """
    is_transposed = any(matmul.get_attributes().values())
    multiply = _producer(matmul, 1, "Multiply")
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


def _to_convolution(matmul: Any, integers: np.ndarray, scales: np.ndarray) -> None:
    """Replace a MatMul by a 1x1 convolution, whose weight is dequantised from `integers` and `scales`."""
    ops = openvino().opset13
    shape = list(matmul.output(0).get_shape())

    def by_channel(values: np.ndarray, *axes: int) -> Any:
        return ops.constant(np.ascontiguousarray(values).reshape(axes))

    weight = ops.convert(by_channel(integers.T, -1, len(integers), 1, 1), np.float32)
    x = ops.transpose(ops.reshape(matmul.input_value(0), [1, 1, -1, len(integers)], False), [0, 3, 1, 2])
    x = ops.convolution(x, ops.multiply(weight, by_channel(scales, -1, 1, 1, 1)), [1, 1], [0, 0], [0, 0], [1, 1])
    # Applying the bias and the GELU right after the convolution lets OpenVINO fuse them into it.
    last = matmul
    add = _only_consumer(matmul, "Add")
    bias = _constant_input(add, 1) if add else None
    if bias is not None and bias.shape == scales.shape:
        last, x = add, ops.add(x, by_channel(bias, 1, -1, 1, 1))
    if gelu := _only_consumer(last, "Gelu"):
        last, x = gelu, ops.gelu(x, gelu.get_attributes()["approximation_mode"])
    last.output(0).replace(ops.reshape(ops.transpose(x, [0, 2, 3, 1]), shape, False).output(0))


def _producer(node: Any, index: int, kind: str) -> Any:
    """Return the node that produces input `index` of `node`, or None if that producer's type is not `kind`."""
    producer = node.input_value(index).get_node()
    return producer if producer.get_type_name() == kind else None


def _constant_input(node: Any, index: int) -> np.ndarray | None:
    """Return the values of input `index` of `node`, or None if they are not constant."""
    constant = _producer(node, index, "Constant")
    return constant.data if constant else None


def _only_consumer(node: Any, kind: str) -> Any:
    """Return the only node that reads the values of `node`, or None if there are more or its type is not `kind`."""
    consumers = [port.get_node() for port in node.output(0).get_target_inputs()]
    consumers = [consumer for consumer in consumers if consumer.get_type_name() != "ShapeOf"]
    return consumers[0] if [consumer.get_type_name() for consumer in consumers] == [kind] else None
