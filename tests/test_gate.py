"""What the accuracy gate rejects, and the bias correction of INT8 layers."""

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
from calibration.fallback import Sensitivity, search_fallback
from calibration.gate import Gate
from calibration.qdq import QdqPlacement, Quantiser
from calibration.ranges import measure
from calibration.reporter import SILENT
from export import onnx_files, parity
from mamnet.base import LayerRoles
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


def corrupted(exact, **changes):
    """An engine with each of `changes` applied to the output of its name."""

    def run(inputs):
        outputs = {name: np.empty(tensor.shape, np.float32) for name, tensor in exact.spec.outputs.items()}
        exact.backend.submit(inputs, outputs)()
        return outputs | {name: change(outputs[name]) for name, change in changes.items()}

    return Engine(CpuRunner(exact.spec, "", run))


CORRUPTIONS = {
    "inverted": lambda maps: 1 - maps,
    "empty": np.zeros_like,
    "faint": lambda maps: maps / 2,
    "shifted": lambda maps: np.roll(maps, 6, -1),
    "not finite": lambda maps: maps * np.nan,
}


@pytest.mark.parametrize("output", ["saliency", "motion"])
@pytest.mark.parametrize("corrupt", CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_the_gate_rejects_either_corrupted_map(exact, samples, output, corrupt):
    assert not Gate(samples, exact, None).judge(corrupted(exact, **{output: corrupt})).passed


def test_rounding_passes_and_a_tolerance_of_1_accepts_anything(exact, samples):
    def rounded(maps):
        return (maps * 63).round() / 63

    assert Gate(samples, exact, None).judge(corrupted(exact, saliency=rounded, motion=rounded)).passed
    inverted = CORRUPTIONS["inverted"]
    assert Gate(samples, exact, 1).judge(corrupted(exact, saliency=inverted, motion=inverted)).passed
    assert not Gate(samples, exact, 0.3).judge(corrupted(exact, motion=inverted)).passed


def test_labels_reject_a_small_loss_that_no_other_limit_would(exact, labelled):
    verdict = Gate(labelled, exact, None).judge(corrupted(exact, saliency=lambda maps: np.roll(maps, 1, -1)))
    assert [metric.name for metric in verdict.metrics if metric.excess > 0] == ["S-measure lost against FP32"]
    assert not verdict.passed


def test_the_fallback_search_finds_the_layer_that_harms_only_motion(exact, samples):
    gate, groups = Gate(samples, exact, None), [[name] for name in "abcdefghijkl"]

    def engine_keeping(kept):
        return corrupted(exact) if "k" in kept else corrupted(exact, motion=CORRUPTIONS["empty"])

    trials = []
    sensitivity = Sensitivity(groups, lambda kept: trials.append(kept) or engine_keeping(kept), exact, gate.clips)
    for layers in ("abcdefghijkl", "ijkl"):  # These stand for the CPU graph, and then the TensorRT graph.
        result = search_fallback(list(layers), engine_keeping, gate, sensitivity, SILENT)
        assert (result.kept, result.verdict.passed) == (["k"], True)
    assert len(trials) == len(groups)


def test_the_fallback_search_tries_as_many_groups_as_it_may_keep(exact, labelled):
    gate, layers = Gate(labelled, exact, None), list("abcdefghijklmnop")

    def engine_keeping(kept):
        return corrupted(exact) if len(kept) >= 12 else corrupted(exact, saliency=CORRUPTIONS["empty"])

    sensitivity = Sensitivity([[name] for name in layers], engine_keeping, exact, gate.clips)
    assert len(search_fallback(layers, engine_keeping, gate, sensitivity, SILENT).kept) == 12
    assert not search_fallback(layers[:15], engine_keeping, gate, sensitivity, SILENT).verdict.passed


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("harmed", [None, "saliency", "motion"])
def test_bfloat16_is_not_allowed_if_it_harms_either_map(toy, exact, samples, monkeypatch, precision, harmed):
    # With this much drift allowed, an INT8 engine passes the synthetic clip, so only the gate can reject it.
    spec = replace(read_spec(toy), precision=precision, drift=1.0)
    clips = samples[0].pixels[None]
    unrounded, gate = parity.maps_of(exact, clips), Gate(samples, exact, None)
    reference = SimpleNamespace(fp32=exact, clips=clips, fp32_maps=unrounded, gate=gate, footage_clips=[])
    changes = {harmed: CORRUPTIONS["faint"]} if harmed else {}
    monkeypatch.setattr(onnx_files.openvino, "has_bfloat16", lambda: True)
    monkeypatch.setattr(onnx_files, "cpu_engine", lambda model, spec: corrupted(exact, **changes))
    assert onnx_files.try_bfloat16(None, spec, reference)[0] == (harmed is None)


def test_bfloat16_is_not_allowed_if_it_harms_only_the_footage(toy, exact, labelled, monkeypatch):
    black, spec = np.zeros((1, 4, 64, 64, 3), np.uint8), replace(read_spec(toy), precision="fp16")
    reference = SimpleNamespace(fp32=exact, clips=black, fp32_maps=parity.maps_of(exact, black), footage_clips=[])
    monkeypatch.setattr(onnx_files, "probe_clips", lambda spec: [black])  # The real probe has red in it too.
    monkeypatch.setattr(onnx_files.openvino, "has_bfloat16", lambda: True)
    monkeypatch.setattr(
        onnx_files, "cpu_engine", lambda *_: corrupted(exact, saliency=lambda maps: np.minimum(maps, 0.6))
    )
    assert onnx_files.try_bfloat16(None, spec, reference)[0]
    reference.footage_clips = [labelled[0].pixels]
    assert not onnx_files.try_bfloat16(None, spec, reference)[0]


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
def test_bias_correction_cancels_the_mean_error_of_quantised_weights(make, quantise):
    torch.manual_seed(0)
    layer = make()
    model, clip = one_layer(layer), np.full((4, 32, 32, 3), 200, np.uint8)
    layout = QdqPlacement(ir.from_proto(model), LayerRoles("none", "none", "none", "none", r"\w+", ("", "")))
    statistics = measure(layout.model, Spec(32), [clip], layout.tensors(), layout.layer_inputs())
    rounded = ir.to_proto(quantise(Quantiser(layout, statistics.ranges("minmax"), statistics.channel_mean)))
    next(node for node in rounded.graph.node if node.name == "layer").input[0] = "x"  # Only the weights are rounded.
    last = next(node for node in reversed(rounded.graph.node) if node.output[0] in ("y", "layer.rescaled")).output[0]
    (expected,), (result,) = (
        ReferenceEvaluator(graph).run([name], {"clips": clip[None]}) for graph, name in ((model, "y"), (rounded, last))
    )
    # Without the correction, it would be 1e-3 or more.
    np.testing.assert_allclose(result, expected, atol=2e-5)
