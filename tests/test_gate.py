"""What the gate rejects, and INT8's correction of biases."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn

from calibration import footage
from calibration.gate import Gate
from calibration.layout import Layout
from calibration.qdq import Quantiser
from calibration.ranges import measure
from calibration.repair import Sensitivity, repair
from calibration.reporter import SILENT
from export import bfloat16, parity
from export.report import Written
from mamnet.base import Anatomy
from runtime import Engine
from runtime.backends.cpu import CpuRunner
from runtime.spec import Spec, read_spec


@pytest.fixture(scope="module")
def exact(toy):
    with Engine(toy, "cpu") as engine:
        yield engine


@pytest.fixture(scope="module")
def labelled(data_set):
    return footage.choose([data_set], 64, calibrate=False, moving=False).gate


@pytest.fixture(params=["labelled", "unlabelled"])
def samples(request, labelled):
    return labelled if request.param == "labelled" else [replace(sample, labels=[None] * 4) for sample in labelled]


def spoilt(exact, **changes):
    """An engine with each of `changes` applied to the output of its name."""

    def run(inputs):
        outputs = {name: np.empty(tensor.shape, np.float32) for name, tensor in exact.spec.outputs.items()}
        exact.backend.submit(inputs, outputs)()
        return outputs | {name: change(outputs[name]) for name, change in changes.items()}

    return Engine(CpuRunner(exact.spec, "", run))


SPOILERS = {
    "inverted": lambda maps: 1 - maps,
    "empty": np.zeros_like,
    "faint": lambda maps: maps / 2,
    "shifted": lambda maps: np.roll(maps, 6, -1),
    "not finite": lambda maps: maps * np.nan,
}


@pytest.mark.parametrize("output", ["saliency", "motion"])
@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
def test_the_gate_rejects_either_spoilt_map(exact, samples, output, spoil):
    assert not Gate(samples, exact, None).judge(spoilt(exact, **{output: spoil})).passed


def test_rounding_passes_and_a_tolerance_of_1_accepts_anything(exact, samples):
    def rounded(maps):
        return (maps * 63).round() / 63

    assert Gate(samples, exact, None).judge(spoilt(exact, saliency=rounded, motion=rounded)).passed
    inverted = SPOILERS["inverted"]
    assert Gate(samples, exact, 1).judge(spoilt(exact, saliency=inverted, motion=inverted)).passed
    assert not Gate(samples, exact, 0.3).judge(spoilt(exact, motion=inverted)).passed


def test_labels_reject_a_small_loss_that_no_other_limit_would(exact, labelled):
    verdict = Gate(labelled, exact, None).judge(spoilt(exact, saliency=lambda maps: np.roll(maps, 1, -1)))
    assert [figure.name for figure in verdict.figures if figure.excess > 0] == ["S-measure lost against FP32"]
    assert not verdict.passed


def test_the_repair_finds_the_layer_that_harms_only_motion(exact, samples):
    gate, groups = Gate(samples, exact, None), [[name] for name in "abcdefghijkl"]

    def engine_keeping(kept):
        return spoilt(exact) if "k" in kept else spoilt(exact, motion=SPOILERS["empty"])

    trials = []
    sensitivity = Sensitivity(groups, lambda kept: trials.append(kept) or engine_keeping(kept), exact, gate.clips)
    for layers in ("abcdefghijkl", "ijkl"):  # As for the graph for CPUs, and then the one for TensorRT.
        result = repair(list(layers), engine_keeping, gate, sensitivity, SILENT)
        assert (result.kept, result.verdict.passed) == (["k"], True)
    assert len(trials) == len(groups)


def test_the_repair_tries_as_many_groups_as_it_may_keep(exact, labelled):
    gate, layers = Gate(labelled, exact, None), list("abcdefghijklmnop")

    def engine_keeping(kept):
        return spoilt(exact) if len(kept) >= 12 else spoilt(exact, saliency=SPOILERS["empty"])

    sensitivity = Sensitivity([[name] for name in layers], engine_keeping, exact, gate.clips)
    assert len(repair(layers, engine_keeping, gate, sensitivity, SILENT).kept) == 12
    assert not repair(layers[:15], engine_keeping, gate, sensitivity, SILENT).verdict.passed


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("harmed", [None, "saliency", "motion"])
def test_bfloat16_is_not_allowed_if_it_harms_either_map(toy, exact, samples, monkeypatch, precision, harmed):
    # With this drift the probe clip lets an INT8 engine through, which leaves it to the gate.
    spec = replace(read_spec(toy), precision=precision, drift=1.0)
    clips = samples[0].pixels[None]
    unrounded, gate = parity.maps_of(exact, clips), Gate(samples, exact, None)
    checks = SimpleNamespace(clips=clips, unrounded=unrounded, gate=gate, footage_clips=[])
    changes = {harmed: SPOILERS["faint"]} if harmed else {}
    monkeypatch.setattr(bfloat16, "has_bfloat16", lambda: True)
    monkeypatch.setattr(bfloat16, "cpu_engine", lambda model, spec: spoilt(exact, **changes))
    assert bfloat16.try_bfloat16(None, spec, exact, checks, Written(toy, toy)).bfloat16 == (harmed is None)


def test_bfloat16_is_not_allowed_if_it_harms_only_the_footage(toy, exact, labelled, monkeypatch):
    black, spec = np.zeros((1, 4, 64, 64, 3), np.uint8), replace(read_spec(toy), precision="fp16")
    checks = SimpleNamespace(clips=black, unrounded=parity.maps_of(exact, black), footage_clips=[])
    monkeypatch.setattr(bfloat16, "has_bfloat16", lambda: True)
    monkeypatch.setattr(bfloat16, "cpu_engine", lambda *_: spoilt(exact, saliency=lambda maps: np.minimum(maps, 0.6)))
    assert bfloat16.try_bfloat16(None, spec, exact, checks, Written(toy, toy)).bfloat16
    checks.footage_clips = [labelled[0].pixels]
    assert not bfloat16.try_bfloat16(None, spec, exact, checks, Written(toy, toy)).bfloat16


def one_layer(layer):
    """A graph that has an engine's tensors, and `layer` from x to y. Each channel of x has a mean of its own."""
    if isinstance(layer, nn.Linear):
        shape, weight = "1, 1024, 12", layer.weight.T
        operation = "[layer] product = MatMul(x, weight)\n" + (
            "[node_add] y = Add(product, bias)" if layer.bias is not None else "[node_relu] y = Identity(product)"
        )
    else:
        shape, weight = "1, 12, 32, 32", layer.weight
        settings = f"group = {layer.groups}, dilations = {list(layer.dilation)}, strides = {list(layer.stride)}"
        operation = f"[layer] y = Conv<{settings}>(x, weight{', bias' if layer.bias is not None else ''})"
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 20]>
        g (uint8[1,4,32,32,3] clips) => (float[1,4,32,32] saliency, float[1,128] check)
        <int64[{shape.count(",") + 1}] shape = {{{shape}}}, int64[1] last = {{-1}}, int64[2] flat = {{1, 128}}> {{
            [node_cast] pixels = Cast<to = 1>(clips)
            [node_shape] shaped = Reshape(pixels, shape)
            [node_gain] x = Mul(shaped, gains)
            {operation}
            [node_map] saliency = ReduceMean<keepdims = 0>(pixels, last)
            [node_rows] rows = ReduceMean<keepdims = 0>(saliency, last)
            [node_check] check = Reshape(rows, flat)
        }}""")
    gains = torch.linspace(-1, 2, 12).reshape(-1, *[1] * (weight.ndim - 2)) / 255
    for name, tensor in {"weight": weight, "bias": layer.bias, "gains": gains}.items():
        if tensor is not None:
            model.graph.initializer.append(onnx.numpy_helper.from_array(tensor.detach().numpy(), name))
    return onnx.shape_inference.infer_shapes(model)


LAYERS = {
    "plain": lambda: nn.Conv2d(12, 8, 3),
    "no bias": lambda: nn.Conv2d(12, 8, 3, stride=2, bias=False),
    "grouped": lambda: nn.Conv2d(12, 6, 3, groups=3),
    "depthwise": lambda: nn.Conv2d(12, 12, 5, groups=12),
    "depthwise, two each": lambda: nn.Conv2d(12, 24, 3, groups=12),
    "dilated": lambda: nn.Conv2d(12, 8, 3, dilation=3),
    "linear": lambda: nn.Linear(12, 20),
    "square linear": lambda: nn.Linear(12, 12),
}


@pytest.mark.parametrize("quantise", [Quantiser.for_cpu, Quantiser.for_tensorrt])
@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_the_bias_takes_back_the_shift_that_rounding_the_weights_causes(make, quantise):
    torch.manual_seed(0)
    layer = make()
    model, clip = one_layer(layer), np.full((4, 32, 32, 3), 200, np.uint8)
    layout = Layout(ir.from_proto(model), Anatomy("none", "none", "none", "none", r"\w+", ("", "")))
    statistics = measure(layout.model, Spec(32), [clip], layout.tensors(), layout.layer_inputs())
    rounded = ir.to_proto(quantise(Quantiser(layout, statistics.ranges("minmax"), statistics.channel_mean)))
    next(node for node in rounded.graph.node if node.name == "layer").input[0] = "x"  # Only the weights are rounded.
    last = next(node for node in reversed(rounded.graph.node) if node.output[0] in ("y", "layer.rescaled")).output[0]
    (expected,), (result,) = (
        ReferenceEvaluator(graph).run([name], {"clips": clip[None]}) for graph, name in ((model, "y"), (rounded, last))
    )
    # Without the correction, it would be 1e-3 or more.
    np.testing.assert_allclose(result, expected, atol=2e-5)
