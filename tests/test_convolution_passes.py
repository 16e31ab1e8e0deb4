"""The passes that rewrite convolutions when a file is opened give the same results, on seeded random graphs."""

import random

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

from runtime.backends.onnxruntime import cpu_session
from runtime.backends.openvino import library, rewrites
from runtime.backends.pytorch.fusion import conv_relu, fuse_convolutions

CHANNELS = 4
# Each keeps the input's size unless it has strides, so that the shapes alone cannot tell it from a plain one.
UNSUPPORTED = {
    "dilated": {"dilations": [2, 2], "pads": [2, 2, 2, 2]},
    "dilated in one axis": {"dilations": [1, 3], "pads": [1, 3, 1, 3]},
    "depthwise": {"group": CHANNELS},
    "grouped": {"group": 2},
    "strided": {"strides": [2, 2]},
    "strided and widely padded": {"strides": [2, 2], "pads": [7, 7, 7, 7]},
    "padded on one side": {"pads": [0, 0, 2, 2]},
    "unpadded": {"pads": None},
    "padded automatically": {"pads": None, "auto_pad": "SAME_LOWER"},
    "3x1": {"kernel_shape": [3, 1], "pads": [1, 0, 1, 0]},
    "3x5": {"kernel_shape": [3, 5], "pads": [1, 2, 1, 2]},
}
PLAIN = {"plain": {}, "no bias": {"bias": False}, "read twice": {"second_reader": True}}


def onnx_convolution(seed, overrides):
    rng = np.random.default_rng(seed)
    spelt_out = {"group": 1, "dilations": [1, 1], "strides": [1, 1], "kernel_shape": [3, 3], "auto_pad": "NOTSET"}
    attributes = (
        {name: value for name, value in spelt_out.items() if rng.random() < 0.5} | {"pads": [1] * 4} | overrides
    )
    size, has_bias = attributes.pop("size", rng.integers(1, 13, 2).tolist()), attributes.pop("bias", True)
    second_reader = attributes.pop("second_reader", False)
    outputs, batch = CHANNELS * int(rng.integers(1, 3)), int(rng.integers(1, 4))
    weights = {"w": (outputs, CHANNELS // attributes.get("group", 1), *attributes.get("kernel_shape", [3, 3]))}
    weights |= {"b": (outputs,)} if has_bias else {}
    graph = helper.make_graph(
        [
            helper.make_node("Relu", ["x"], ["a"]),
            helper.make_node("Conv", ["a", *weights], ["c"], **attributes),
            helper.make_node("Relu" if seed % 2 else "Abs", ["c"], ["r"]),
            helper.make_node("Sub", ["r", "c"], ["y"]) if second_reader else helper.make_node("Neg", ["r"], ["y"]),
        ],
        "conv",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [batch, CHANNELS, *size])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(rng.standard_normal(shape, np.float32) / 6, name) for name, shape in weights.items()],
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 20)])
    return onnx.shape_inference.infer_shapes(model), rng.random((batch, CHANNELS, *size), np.float32)


@pytest.mark.skipif(not library.installed(), reason="needs OpenVINO")
@pytest.mark.parametrize("kind", PLAIN | UNSUPPORTED)
def test_winograd_rewrites_plain_convolutions_and_changes_no_result(monkeypatch, kind):
    monkeypatch.setattr(rewrites, "MIN_CHANNELS", 1)
    monkeypatch.setattr(rewrites, "MIN_PIXELS", 1)
    for seed in range(8 if kind in PLAIN else 2):
        model, x = onnx_convolution(seed, (PLAIN | UNSUPPORTED)[kind] | ({} if kind in PLAIN else {"size": (12, 12)}))
        (expected,) = cpu_session(model.SerializeToString(), 1).run(None, {"x": x})
        graph = library.core().read_model(model.SerializeToString(), b"")
        rewrites.use_winograd(graph, tile=2 + seed // 2 % 2)
        result = library.core().compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(x)[0]
        np.testing.assert_allclose(result, expected, atol=1e-4)
        assert kind not in PLAIN or all(node.get_type_name() != "Convolution" for node in graph.get_ops())


@pytest.mark.skipif(not library.installed(), reason="needs OpenVINO")
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("axis", [1, 0], ids=["scaled by output", "scaled by input"])
@pytest.mark.parametrize(
    "after",
    [
        "y = Neg(p)",
        "y = Add(p, b)",
        "s = Add(b, p) y = Gelu(s)",
        "s = Add(p, b) y = Gelu(s)",
        "s = Add(p, b) y = Mul(s, p)",
    ],
)
def test_int8_linear_layers_become_convolutions_with_the_same_result(seed, axis, after):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal([*rng.integers(1, 5, 1 + seed % 3), 8], np.float32)
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 20]>
        linear (float{list(x.shape)} x) => (float{list(x.shape)} y) <float scale = {{0.03}}, uint8 zero = {{120}}> {{
            q = QuantizeLinear(x, scale, zero)
            a = DequantizeLinear(q, scale, zero)
            w = DequantizeLinear<axis = {axis}>(integers, scales)
            p = MatMul(a, w)
            {after}
        }}""")
    scales, bias = rng.random((2, 8), np.float32) / [[50], [1]]
    stored = {"integers": rng.integers(-63, 64, (8, 8), np.int8), "scales": np.float32(scales), "b": np.float32(bias)}
    model.graph.initializer.extend(numpy_helper.from_array(values, name) for name, values in stored.items())
    (expected,) = cpu_session(model.SerializeToString(), 1, as_written=True).run(None, {"x": x})
    graph = library.core().read_model(model.SerializeToString(), b"")
    rewrites.linear_as_convolutions(graph)
    assert any(node.get_type_name() == "Convolution" for node in graph.get_ops()) == (axis == 1)
    if axis == 0:  # Exports have no such layer, and OpenVINO itself gets some of them wrong.
        return
    settings = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    np.testing.assert_allclose(library.core().compile_model(graph, "CPU", settings)(x)[0], expected, atol=1e-4)


# What may stand between a convolution's result `y` and its ReLU. `x` is its input, and `skip` has the shape of `y`.
JOINS = {
    "nothing": lambda y, skip, x: y,
    "a residual": lambda y, skip, x: y + skip,
    "a residual in place": lambda y, skip, x: y.add_(skip),
    "a residual first": lambda y, skip, x: skip + y,
    "a scaled residual": lambda y, skip, x: torch.add(y, skip, alpha=0.5),
    "a number": lambda y, skip, x: y + 0.5,
    "itself": lambda y, skip, x: y + y,
    "a smaller tensor": lambda y, skip, x: y + skip[:, :, :1, :1],
    "one frame": lambda y, skip, x: y + skip[:1],
    "a larger tensor": lambda y, skip, x: y + torch.stack([skip, -skip]),
    "a wider type": lambda y, skip, x: y + skip.double(),
    "a write to the input": lambda y, skip, x: (x.mul_(2), y)[1],
}
FUSED = {"nothing", "a residual", "a residual in place"}


class Block(nn.Module):
    def __init__(self, rng, dense, join):
        super().__init__()
        groups, dilation = (1, 1) if dense else rng.choice([(CHANNELS, 1), (2, 1), (1, 2), (1, (1, 2)), (CHANNELS, 2)])
        kernel, stride = rng.choice([1, 3, (3, 1), 5]), rng.choice([1, 2, (1, 2)])
        padding, bias = rng.choice([0, 1, (2, 0)]), rng.random() < 0.5
        self.conv, self.join = nn.Conv2d(CHANNELS, CHANNELS, kernel, stride, padding, dilation, groups, bias), join

    def forward(self, x, skip):
        x = x.clone()
        return self.join(self.conv(x), skip, x).relu()


class Blocks(nn.ModuleList):
    def forward(self, x, skips):
        return [block(x, skip) for block, skip in zip(self, skips, strict=True)]


@pytest.mark.parametrize(("seed", "dense"), [(0, True), (1, True), (2, True), (3, False), (4, False)])
@torch.no_grad()
def test_fusion_takes_what_cudnn_can_do_and_changes_no_result(seed, dense):
    torch.manual_seed(seed)
    rng, x = random.Random(seed), torch.randn(3, CHANNELS, 11, 10)
    blocks = Blocks(Block(rng, dense, join) for join in JOINS.values())
    skips = [torch.randn_like(block.conv(x)) for block in blocks]
    free = {0: torch.export.Dim("batch")} if seed % 2 else None
    module = torch.export.export(blocks, (x, skips), dynamic_shapes=(free, [free] * len(skips))).module()
    fuse_convolutions(module)
    torch.testing.assert_close(module(x, skips), blocks(x, skips))
    # The CPU would broadcast where cuDNN does not, so equal results alone do not show that those were left unfused.
    (results,) = module.graph.output_node().args
    fused = {name for name, node in zip(JOINS, results, strict=True) if node.target is conv_relu}
    assert fused == (FUSED if dense else set())
