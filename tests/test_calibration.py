import json
import re
import shutil
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import numpy_helper

from calibration import footage, ranges
from calibration.gate import Gate, disagreement
from export import parity
from export.cli import build_main, export_main
from export.forms import deploy
from export.options import Options
from export.pipeline import export_model
from export.plan import build_plan, find_builder
from export.reference import torch_engine
from export.report import Check, Status
from export.tracing import to_onnx
from mamnet import checkpoint
from mamnet.footage import most_clips, sample_clips
from runtime import AccuracyError, Engine, InputError
from runtime.scenes import is_cut
from runtime.spec import Spec, read_spec
from runtime.video.reading.source import Source

from .helpers import ball, fails, noise, reference, write_image
from .videos import balls, ffmpeg, needs_ffmpeg, write_video


@pytest.fixture
def int8(exported, data_set):
    return exported(int8=True, calib=[data_set / "video0", data_set / "video1"], tolerance=1, backend="auto")


def test_the_tensorrt_graph_follows_nvidias_placement(int8):
    graph = onnx.load(int8 / "model.trt.onnx").graph
    maker = {name: node for node in graph.node for name in node.output}
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    encoder = [node for node in graph.node if node.op_type == "Conv" and node.name.startswith("encoder.")]
    assert all(maker[name].op_type == "DequantizeLinear" for conv in encoder for name in conv.input[:2])
    for node in (node for node in graph.node if node.op_type.endswith("uantizeLinear")):
        scale, zero = (constants[name] for name in node.input[1:])
        assert (scale.dtype, zero.dtype, zero.any(), scale.min() > 0) == (np.float16, np.int8, False, True)
        assert scale.size == 1
    sums = [[maker[name] for name in node.input if name in maker] for node in graph.node if node.op_type == "Add"]
    rescaled = [node for node in graph.node if node.op_type == "BatchNormalization" and maker[node.input[0]] in encoder]
    assert len(rescaled) == len(encoder)
    residuals = [sorted(node.op_type for node in pair) for pair in sums if any(node in rescaled for node in pair)]
    assert residuals == [["BatchNormalization", "DequantizeLinear"]] * 8


def test_the_plan_has_int8_convolutions(int8):
    pytest.importorskip("tensorrt_rtx")
    files = json.loads((int8 / "model.json").read_text())["files"]
    assert files["model.trt.onnx"]["kept_in_float"] == []
    assert files["model.plan"]["convolutions"] == {"int8": 25, "fp16": 27}
    assert "Build from the model.trt.onnx" in fails(build_main, int8 / "model.onnx")


def test_int8_convolutions_write_fp16_and_not_fp32(int8):
    pytest.importorskip("tensorrt_rtx")
    builder, source = find_builder(["sm89"]), int8 / "model.trt.onnx"
    with builder.library.listen() as log:
        build_plan(builder, source.read_bytes(), read_spec(source))
    convolutions = [line for line in log.lines if re.search(r"LayerType: correlation.*Datatype: Int8", line)]
    assert [re.search(r"Outputs:.*?Datatype: (\w+)", line)[1] for line in convolutions] == ["Half"] * 25


def test_the_cpu_graph_is_near_fp32_and_cannot_saturate_without_vnni(int8, small_ckpt):
    weights = [t for t in onnx.load(int8 / "model.onnx").graph.initializer if t.data_type == onnx.TensorProto.INT8]
    assert 2 * 255 * max(np.abs(numpy_helper.to_array(tensor).astype(int)).max() for tensor in weights) < 2**15
    clips = np.array(balls(4, width=64))[None]
    for name in ("model.onnx", "model.trt.onnx"):
        with Engine(int8 / name, "cpu") as engine:
            assert 0 < np.abs(engine(clips) - reference(small_ckpt, clips)).mean() < 0.03


@pytest.fixture
def unlabelled(data_set):
    return [video / "Imgs" for video in sorted(data_set.iterdir())]


def shrink_ranges(monkeypatch, chosen):
    """Make the ranges of the `chosen` tensors a hundred times too small."""
    original = ranges.Statistics.ranges

    def shrunk(self, method):
        found = original(self, method)
        return found | {name: (found[name][0] / 100, found[name][1] / 100) for name in chosen(list(found))}

    monkeypatch.setattr(ranges.Statistics, "ranges", shrunk)


def test_a_layer_with_a_bad_range_falls_back_to_floating_point(small_ckpt, unlabelled, tmp_path, monkeypatch):
    shrink_ranges(monkeypatch, lambda names: names[:1])
    options = Options(small_ckpt, tmp_path, int8=True, calib=unlabelled, size=32, backend="onnx", tolerance=0.2)
    for file in export_model(options).files:
        assert file.details["kept_in_float"][0] == "encoder.resnet.conv1"  # The most harmful comes first.
        assert file.details["gate"]["disagreement"] <= 0.2


def test_the_gate_refuses_what_no_fallback_cures(small_ckpt, unlabelled, tmp_path, monkeypatch):
    shrink_ranges(monkeypatch, lambda names: names)
    with pytest.raises(AccuracyError, match=r"misses the accuracy gate by 0\.\d+"):
        export_model(Options(small_ckpt, tmp_path, int8=True, calib=unlabelled, size=32, backend="onnx"))
    assert not list(tmp_path.iterdir())


def test_sharing_passes_the_gate_too_and_never_crosses_a_cut(small_ckpt, unlabelled, tmp_path):
    options = Options(
        small_ckpt, tmp_path, share_deep=4, max_batch=2, calib=unlabelled, size=64, backend="onnx", tolerance=0
    )
    with pytest.raises(AccuracyError, match="disagreement with FP32"):
        export_model(options)
    export_model(replace(options, tolerance=1, worst_frames=tmp_path / "worst.png"))
    assert (tmp_path / "worst.png").read_bytes().startswith(b"\x89PNG")
    first, second = balls(6), [255 - frame for frame in balls(5, seed=1)]
    with Engine(tmp_path / "model.onnx") as engine:
        apart = [*engine.stream(first), *engine.stream(second)]
        np.testing.assert_allclose(list(engine.stream(first + second)), apart, atol=1e-5)


@pytest.fixture
def shared(small_ckpt, once, monkeypatch):
    """The module of an export at size 32 with motion and --share-deep 2. Exports use its graph, traced once."""
    module, spec = deploy(checkpoint.load(small_ckpt), 32, motion=True, share_deep=2), Spec(32, motion=True)
    folder = once("shared", lambda into: ir.save(to_onnx(module, spec.inputs, list(spec.outputs)), into / "g.onnx"))
    monkeypatch.setattr("export.pipeline.to_onnx", lambda *_: ir.load(folder / "g.onnx"))
    return module


def test_int8_with_sharing_gates_both_maps_of_both_graphs(shared, data_set, small_ckpt, tmp_path):
    options = {"int8": True, "share_deep": 2, "motion": True, "size": 32, "backend": "onnx", "tolerance": 1}
    files = export_model(Options(small_ckpt, tmp_path, calib=[data_set], **options)).to_json()["files"]
    clips = np.array(balls(4, width=32, height=32))
    for name in ("model.onnx", "model.trt.onnx"):
        gate = files[name]["gate"]
        assert gate["s_loss"] is not None
        assert 0 < gate["disagreement"] < 1
        assert 0 < gate["motion_disagreement"] < 1
        with Engine(tmp_path / name, "cpu") as engine, torch_engine(shared, engine.spec) as unrounded:
            assert (engine.spec.precision, engine.spec.share_deep) == ("int8", 2)
            assert 0 < parity.compare(parity.maps_of(engine, clips), parity.maps_of(unrounded, clips)).mean < 0.03


@pytest.mark.parametrize(
    "options", [{"int8": True}, {"share_deep": 2}, {"share_deep": 2, "fp16": True}], ids=["int8", "shared", "fp16"]
)
def test_an_export_with_a_corrupted_motion_map_is_not_written(
    shared, small_ckpt, unlabelled, tmp_path, monkeypatch, options
):
    """Only the gate's reference is inverted, so that no earlier check can be what notices."""
    # The graph was traced with --share-deep 2, so without that option it differs from PyTorch.
    monkeypatch.setattr("export.reference.Reference.check_parity", lambda *_: Check(Status.PASSED, ""))
    monkeypatch.setattr("mamnet.base.LayerRoles.groups", lambda _, layers: [layers])  # This shortens the search.

    def inverted_gate(*arguments):
        gate = Gate(*arguments)
        gate._motion = 1 - gate._motion
        return gate

    monkeypatch.setattr("export.reference.Gate", inverted_gate)
    common = {"motion": True, "calib": unlabelled, "size": 32, "backend": "onnx", "tolerance": 0.5}
    with pytest.raises(AccuracyError, match=r"misses the accuracy gate.*motion map's disagreement (1|0\.[5-9])"):
        export_model(Options(small_ckpt, tmp_path, **common, **options))
    assert not list(tmp_path.iterdir())


def test_a_stream_engine_can_be_int8(exported, unlabelled, small_ckpt):
    frames = np.array(balls(6, width=64))
    with Engine(exported(int8=True, stream=True, calib=unlabelled, tolerance=1) / "model.onnx") as engine:
        assert np.abs(list(engine.stream(frames)) - reference(small_ckpt, frames[None])[0]).mean() < 0.03


def test_cuts_are_noticed_in_the_dark_and_motion_and_grain_are_not():
    a, moved, other = ball()[0], ball(2)[0], ball(9, seed=5)[0][::-1]
    assert is_cut(a, other)
    assert is_cut(a // 6, other // 6)
    assert not is_cut(a, moved)
    assert not is_cut(noise(288, 288) // 32, noise(288, 288, seed=1) // 32)


def test_disagreement_is_relative_to_the_object():
    maps = np.zeros((2, 100, 100))
    maps[0, :20, :20], maps[1, :60, :60] = 1, 1
    assert disagreement(0.9 * maps, maps) == pytest.approx([0.1, 0.1])


def test_ranges_are_cached_by_weights_and_pixels(exported, monkeypatch):
    path = exported(size=32) / "model.onnx"
    model, spec, observe, runs = ir.load(path), Engine(path).spec, ranges.observe, []
    monkeypatch.setattr(ranges, "observe", lambda *arguments: runs.append(arguments) or observe(*arguments))
    stem = next(node for node in model.graph if node.op_type == "Conv")
    names = [stem.inputs[0].name]

    def measure(seed):
        return ranges.measure(model, spec, [noise(4, 32, 32, seed=seed)], names, names).ranges("minmax")[names[0]]

    assert measure(0) == measure(0) == pytest.approx((-0.485 / 0.229, 0.594 / 0.225))
    measure(1)
    stem.inputs[1].const_value = ir.tensor(0 * stem.inputs[1].const_value.numpy())
    measure(1)
    assert len(runs) == 3


def test_percentile_and_entropy_ignore_a_lone_outlier():
    values = np.r_[np.abs(np.random.default_rng(0).normal(size=10**6)), 40].astype(np.float32)
    histogram = np.bincount(values.view(np.uint32) >> 16, minlength=2**15)
    statistics = ranges.Statistics({"x": np.array(0)}, {"x": values.max()}, {"x": histogram}, {})
    highs = {method: statistics.ranges(method)["x"][1] for method in ("minmax", "percentile", "entropy")}
    assert highs["minmax"] == 40
    assert highs["percentile"] == pytest.approx(np.percentile(values, ranges.PERCENTILE), rel=0.02)
    assert 3 < highs["entropy"] < 8


def test_the_gate_sees_other_videos_than_calibration(tmp_path):
    for seed in range(4):
        write_video(tmp_path / f"{seed}.mp4", balls(12, seed=seed))
    shutil.copy(tmp_path / "0.mp4", tmp_path / "copy.mp4")
    chosen = footage.choose([tmp_path], 32, calibrate=True, moving=False)
    first, second = ({sample.source for sample in side} for side in (chosen.calibration, chosen.gate))
    assert len(first) == len(second) == 2
    assert not first & second


def test_a_long_video_is_sampled_all_over(tmp_path, monkeypatch):
    monkeypatch.setattr(footage, "CANDIDATES", 4)
    frames = [frame for seed in range(4) for frame in balls(8, seed=seed)]
    path = write_video(
        tmp_path / "a.mp4", frames, pts=range(0, 32_000, 1000), options={"g": "4", "bf": "0", "crf": "8"}
    )
    corners = np.array([sample.pixels[0, -1, -1] for sample in footage.choose([path], 32, False, False).gate], int)
    assert all(np.abs(corners - frame[-1, -1]).max(1).min() < 12 for frame in frames[::8])


LONG_AUDIO = ["-f", "lavfi", "-i", "anullsrc=r=8000:d=400", "-c:a", "pcm_u8"]


@needs_ffmpeg
@pytest.mark.parametrize(
    ("name", "key_frames", "options", "most_decoded"),
    [
        ("a.mp4", "infinite", [], 1000),
        ("a.ts", "infinite", [], 1000),
        ("a.mkv", "600", [], 1000),
        ("a.h264", "10", [], 1000),
        ("a.mp4", "10", [], 200),
        ("a.ts", "10", [], 200),
        ("a.flv", "10", [], 200),
        ("a.mkv", "10", ["-output_ts_offset", 5000], 200),
        ("a.mkv", "10", LONG_AUDIO, 200),
    ],
)
def test_clips_come_from_all_over_whatever_the_key_frames(
    tmp_path, monkeypatch, name, key_frames, options, most_decoded
):
    source = ["-f", "lavfi", "-i", "color=s=32x32:r=5:d=200,format=yuv420p,geq=lum=16+N/5:cb=128:cr=128"]
    ffmpeg(*source, *options, "-x264-params", f"keyint={key_frames}:scenecut=0", "-c:v", "libx264", tmp_path / name)
    decoded, pictures = [], Source.frames
    monkeypatch.setattr(Source, "frames", lambda *a, **k: (decoded.append(0) or p for p in pictures(*a, **k)))
    numbers = [sample.pixels.mean() * 219 / 255 * 5 for sample in sample_clips(tmp_path / name, 4, 32)]
    assert numbers == pytest.approx([125, 375, 625, 875], abs=20)
    assert len(decoded) <= most_decoded
    assert most_clips(tmp_path / name) == 250


@pytest.mark.parametrize(
    ("make", "option", "message"),
    [
        (lambda f: write_image(f / "a.png", ball()[0]), "--int8", "single still"),
        (lambda f: write_video(f / "a.mp4", balls(1) * 40), "--int8", "single still"),
        (lambda f: write_video(f / "a.mp4", balls(1) * 40), "--share-deep=2", "moving footage"),
        (lambda f: write_video(f / "a.mp4", [ball()[0] * 0] * 40), "--int8", "black or blank"),
        (lambda f: (f / "a.mp4").write_bytes(b"junk"), "--int8", "a.mp4 cannot be opened"),
        (lambda f: None, "--int8", "no video and no image"),
    ],
)
def test_useless_footage_gets_a_clear_answer(small_ckpt, tmp_path, make, option, message):
    make(tmp_path)
    assert message in fails(export_main, "--ckpt", small_ckpt, option, "--calib", tmp_path, "--out", tmp_path / "out")


def test_the_cpu_graph_is_refused_on_a_gpu(int8):
    with pytest.raises(InputError, match="INT8 graph for CPUs"):
        Engine(int8 / "model.onnx", "cuda")
