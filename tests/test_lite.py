"""The lite network, from its checkpoints to its engines."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest
import torch

from benchmarks.baselines import stock_network
from benchmarks.reference import deployed_gmacs, reference_gmacs
from export import parity
from export.cli import export_main
from export.forms import deploy
from export.fp16 import fp32_fallbacks, to_half
from mamnet import checkpoint, pretrained
from mamnet.lite.network import KEY_FRAME, Lite
from mamnet.training.devices import sync_batch_norm
from runtime import Engine, InputError
from runtime.scenes import is_cut
from runtime.spec import Spec

from .helpers import fails, reference, seeded_state

CLIPS = np.stack([parity.synthetic_clip(64, seed) for seed in range(3)])


@pytest.fixture(scope="module")
def network(lite_ckpt):
    return checkpoint.load(lite_ckpt).requires_grad_(False)


@pytest.fixture
def clip_engine(exported, lite_ckpt):
    return exported(ckpt=lite_ckpt, motion=True, max_batch=2, backend="auto")


def report(folder):
    return json.loads((folder / "model.json").read_text())


def test_it_needs_at_most_11_gmac_a_clip():
    spec = Spec(network="lite")
    assert 10 < deployed_gmacs(spec) <= 11
    assert reference_gmacs(spec) <= 11


def test_every_frame_reads_the_key_frame_and_no_other(network):
    clip = torch.from_numpy(CLIPS[:1])
    maps = network(clip)[0]
    assert maps.std() > 0.02
    for changed in range(4):
        other = clip.clone()
        other[0, changed] = clip[0, changed].flip(0, 1)
        differs = ((network(other)[0] - maps).abs().amax((1, 2)) > 1e-4).tolist()
        assert differs == [changed in (t, KEY_FRAME) for t in range(4)]


@pytest.mark.parametrize("size", [32, 96])
def test_the_deployment_form_equals_the_reference_at_any_size(network, size):
    clips = torch.from_numpy(np.stack([parity.synthetic_clip(size, seed) for seed in range(2)]))
    saliency, motion, _ = deploy(network, size, motion=True)(clips)
    np.testing.assert_allclose(saliency, network(clips), atol=1e-4)
    np.testing.assert_allclose(motion, network.motion(clips), atol=1e-4)


@pytest.mark.parametrize("library", [None, "onnxruntime"])
def test_an_fp32_engine_equals_the_reference(clip_engine, lite_ckpt, library):
    with Engine(clip_engine / "model.onnx", "cpu", library=library) as engine:
        assert (engine.spec.network, engine.spec.bfloat16) == ("lite", False)
        np.testing.assert_allclose(engine(CLIPS), reference(lite_ckpt, CLIPS), atol=1e-4)
        np.testing.assert_allclose(engine.motion(CLIPS), reference(lite_ckpt, CLIPS, motion=True), atol=1e-4)
    assert report(clip_engine)["non_commercial"] is False


@pytest.mark.parametrize("first", [1, 2, 3])
def test_each_frame_of_a_clip_with_a_cut_gets_its_own_shots_map(clip_engine, lite_ckpt, first):
    shots = CLIPS[0][:first], 255 - CLIPS[1][first:]
    assert is_cut(shots[0][-1], shots[1][0])
    padded = np.stack([shot[np.minimum(range(4), len(shot) - 1)] for shot in shots])
    expected = np.concatenate([m[: len(shot)] for m, shot in zip(reference(lite_ckpt, padded), shots, strict=True)])
    clip = np.concatenate(shots)
    assert np.abs(reference(lite_ckpt, clip[None])[0] - expected).max() > 0.01
    with Engine(clip_engine / "model.onnx", "cpu") as engine:
        np.testing.assert_allclose(engine(clip), expected, atol=1e-4)
        np.testing.assert_allclose(list(engine.stream(clip)), expected, atol=1e-4)


@pytest.mark.parametrize(("motion", "fp16"), [(False, False), (True, True)])
def test_in_a_stream_engine_each_frame_is_its_own_key_frame(exported, lite_ckpt, network, motion, fp16):
    folder = exported(ckpt=lite_ckpt, stream=True, motion=motion, fp16=fp16, backend="auto")
    frames, limit = np.concatenate(CLIPS[:2]), 1e-3 if fp16 else 1e-5
    with Engine(folder / "model.onnx", "cpu", library="onnxruntime" if fp16 else None) as engine:
        assert np.abs(list(engine.stream(frames)) - reference(lite_ckpt, frames[:, None])[:, 0]).mean() < limit
        if motion:
            expected = network.streamed().motion(torch.from_numpy(frames)[None])[0].numpy()
            assert np.abs(list(engine.stream_motion(frames))[:-1] - expected).mean() < limit
    assert not network.every_frame_is_key


def test_plans_are_built_in_the_types_that_were_asked_for(exported, lite_ckpt, clip_engine):
    pytest.importorskip("tensorrt_rtx")
    half = exported(ckpt=lite_ckpt, stream=True, motion=True, fp16=True, backend="auto")
    for folder, kind in ((clip_engine, "fp32"), (half, "fp16")):
        plan = report(folder)["files"]["model.plan"]
        assert (plan["convolutions"], plan["linear_layers"]) == ({kind: 38}, {kind: 59})


def test_int8_covers_the_transformer_and_the_depthwise_convolutions(exported, lite_ckpt, data_set):
    folder = exported(ckpt=lite_ckpt, int8=True, calib=[data_set], tolerance=1, backend="auto")
    expected = reference(lite_ckpt, CLIPS)
    for name, library in (("model.onnx", None), ("model.onnx", "onnxruntime"), ("model.trt.onnx", None)):
        with Engine(folder / name, "cpu", library=library) as engine:
            assert 1e-5 < np.abs(engine(CLIPS) - expected).mean() < 0.5 * expected.std()
    pytest.importorskip("tensorrt_rtx")
    plan = report(folder)["files"]["model.plan"]
    assert (plan["convolutions"], plan["linear_layers"]) == ({"int8": 33, "fp16": 3}, {"int8": 48, "fp16": 11})


def test_share_deep_is_refused(lite_ckpt, data_set, tmp_path):
    arguments = ["--ckpt", lite_ckpt, "--share-deep", 2, "--calib", data_set, "--backend", "onnx", "--out", tmp_path]
    assert "Leave --share-deep out" in fails(export_main, *arguments)


def test_the_fp32_fallback_begins_with_the_transformers_attention_and_ends_with_everything(clip_engine):
    graph = ir.load(clip_engine / "model.onnx")
    none, first, *_, last = fallbacks = fp32_fallbacks(graph, Lite.layer_roles, [])
    assert [len(fallback.parts) for fallback in fallbacks] == [0, 1, 2, 3, 4, 5]
    operators = Counter(node.op_type for node in graph.graph if node.name in first.nodes)
    assert (operators["Softmax"], operators["MatMul"]) == (14, 28)  # DINOv2 has 12 blocks, and the selector 2.
    assert (none.nodes, last.nodes) == (set(), {node.name for node in graph.graph})
    tensors = [value for node in to_half(graph, last.nodes).graph for value in (*node.inputs, *node.outputs) if value]
    assert ir.DataType.FLOAT16 not in {value.dtype for value in tensors}


def test_the_torch_back_end(exported, lite_ckpt):
    with Engine(exported(ckpt=lite_ckpt, backend="torch", fp16=True, max_batch=2) / "model.pt2", "cpu") as engine:
        assert np.abs(engine(CLIPS) - reference(lite_ckpt, CLIPS)).mean() < 1e-3


def test_a_checkpoint_names_its_network_in_any_wrapper_and_a_later_one_is_refused(lite_ckpt, tmp_path):
    state = checkpoint.read_state(lite_ckpt)
    torch.save({"model": {f"module.{key}": value for key, value in state.items()}}, tmp_path / "wrapped.pth")
    assert checkpoint.load(tmp_path / "wrapped.pth").name == "lite"
    with pytest.raises(InputError, match="later release"):
        checkpoint.from_state(state | {"lite_format": torch.tensor(2)}, "It")


def test_lites_terms_survive_any_conversion(lite_ckpt):
    network = checkpoint.load(lite_ckpt)
    assert not network.non_commercial
    network.non_commercial = True
    assert checkpoint.from_state({key: value.half() for key, value in network.state_dict().items()}, "").non_commercial


def test_sharing_batch_norm_between_gpus_changes_no_map(lite_ckpt, network):
    sync_batch_norm(shared := checkpoint.load(lite_ckpt))
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in shared.modules())
    np.testing.assert_allclose(
        shared.eval()(torch.from_numpy(CLIPS)).detach(), network(torch.from_numpy(CLIPS)), atol=1e-5
    )


def test_an_encoder_file_that_is_not_the_pinned_one_is_refused(tmp_path, monkeypatch):
    torch.save(state := seeded_state("resnet18"), file := tmp_path / "other.pth")
    arguments = ["--backbone-file", file, "--backend", "onnx", "--out", tmp_path / "out"]
    assert "Give model.safetensors of timm/vit_small_patch14_dinov2" in fails(export_main, *arguments)
    with pytest.raises(InputError, match=r"mobilenetv4.* as --shallow-file"):
        pretrained.MOBILENET.load(file, "--shallow-file")
    monkeypatch.setattr(pretrained, "RESNET50", replace(pretrained.RESNET50, digest=checkpoint.digest(state)))
    assert "add --ckpt starter" in fails(export_main, *arguments)


def test_the_shipped_weights_are_small_and_have_both_heads():
    assert pretrained.LITE_FILE.stat().st_size <= 10e6
    assert {"decoder.out.bias", "motion_head.out.bias"} <= set(checkpoint.read_state(pretrained.LITE_FILE))


def test_it_is_timed_against_the_papers_resnet_101(network, small_ckpt):
    stock = stock_network(network)
    assert (stock.name, stock.backbone) == ("paper", "resnet101")
    assert 0.01 < stock.encoder.resnet(torch.from_numpy(CLIPS[0]))[-1].max() < 8000
    assert stock_network(paper := checkpoint.load(small_ckpt)) is paper
