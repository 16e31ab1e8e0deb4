"""INT8 linear layers as 1x1 convolutions, with the same sums.

Without VNNI, OpenVINO's INT8 linear layer is no faster than its FP32 one, while its INT8 convolution is twice as fast.
"""

from typing import Any

import numpy as np

from .library import openvino
from .nodes import only_reader, source, stored


def linear_as_convolutions(graph: Any) -> None:
    """In place. The graph's shapes are fixed."""
    for node in graph.get_ordered_ops():
        if node.get_type_name() == "MatMul" and (weight := _int8_weight(node)):
            _rewrite(node, *weight)


def _int8_weight(product: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """The steps (inputs, outputs) and each output's scale, as OpenVINO reads a DequantizeLinear with no zero point."""
    if any(product.get_attributes().values()) or not (scaled := source(product, 1, "Multiply")):
        return None
    widened, shaped = source(scaled, 0, "Convert"), source(scaled, 1, "Reshape")
    steps, scales = widened and stored(widened, 0), shaped and stored(shaped, 0)
    if steps is None or scales is None or steps.dtype != np.int8 or steps.ndim != 2:
        return None
    return (steps, scales) if list(shaped.output(0).get_shape()) == [1, steps.shape[1]] else None


def _rewrite(product: Any, steps: np.ndarray, scales: np.ndarray) -> None:
    ops, shape = openvino().opset13, list(product.output(0).get_shape())

    def by_channel(values: np.ndarray, *axes: int) -> Any:
        return ops.constant(np.ascontiguousarray(values).reshape(axes))

    weight = ops.convert(by_channel(steps.T, -1, len(steps), 1, 1), np.float32)
    x = ops.transpose(ops.reshape(product.input_value(0), [1, 1, -1, len(steps)], False), [0, 3, 1, 2])
    x = ops.convolution(x, ops.multiply(weight, by_channel(scales, -1, 1, 1, 1)), [1, 1], [0, 0], [0, 0], [1, 1])
    # Done on the image, the bias and the GELU become part of the convolution.
    last = product
    if (add := only_reader(last, "Add")) and (bias := stored(add, 1)) is not None and bias.shape == scales.shape:
        last, x = add, ops.add(x, by_channel(bias, 1, -1, 1, 1))
    if gelu := only_reader(last, "Gelu"):
        last, x = gelu, ops.gelu(x, gelu.get_attributes()["approximation_mode"])
    last.output(0).replace(ops.reshape(ops.transpose(x, [0, 2, 3, 1]), shape, False).output(0))
