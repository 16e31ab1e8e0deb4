import importlib.metadata
import json
import math
import shutil
from dataclasses import replace

import cv2
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch

from benchmarks.reference import deployed_gmacs
from export import parity, pipeline
from export.cli import export_main
from export.fp16 import simulated, to_half
from export.options import Options
from export.plan import build_plan, find_builder
from export.plan_log import tensor_bytes
from runtime import AccuracyError, Engine
from runtime.backends.onnxruntime.fp32 import in_fp32, to_fp32
from runtime.backends.opening import onnx_on_cpu
from runtime.backends.openvino import library as openvino
from runtime.spec import read_spec

from .golden import seeded
from .helpers import ROOT, fails, golden, kept, noise, python, reference, seeded_state, snapshot


def test_fp32_engine_matches_the_golden_arrays(exported, golden_ckpt):
    clip, expected = seeded.clip(1), golden(1)
    with Engine(exported(ckpt=golden_ckpt(1), size=288, motion=True) / "model.onnx", "cpu") as engine:
        np.testing.assert_allclose(kept(engine(clip)), expected["saliency"], atol=1e-4, rtol=0)
        np.testing.assert_allclose(kept(engine.motion(clip)[1]), expected["motion"], atol=1e-4, rtol=0)
        np.testing.assert_allclose(kept(list(engine.stream(clip[:1]))), expected["saliency_1_frame"], atol=1e-4, rtol=0)


def test_stream_engine_equals_the_whole_video_as_one_clip(exported, golden_ckpt):
    with Engine(exported(ckpt=golden_ckpt(2), size=288, stream=True) / "model.onnx", "cpu") as engine:
        maps = list(engine.stream(seeded.clip(2, 7)))
    np.testing.assert_allclose(kept(maps), golden(2)["saliency_7_frames"], atol=1e-4, rtol=0)


@pytest.fixture
def fp16(exported, golden_ckpt):
    return exported(ckpt=golden_ckpt(1), size=288, fp16=True, backend="tensorrt")


def test_fp16_arithmetic_stays_near_the_golden_arrays(fp16):
    path = fp16 / "model.onnx"
    error = np.abs(kept(simulated(ir.load(path), read_spec(path))(seeded.clip(1))) - golden(1)["saliency"]).mean()
    assert 1e-5 < error <= 1e-3


def test_both_libraries_give_an_fp16_file_the_same_maps_in_fp32(fp16):
    path, spec = fp16 / "model.onnx", replace(read_spec(fp16 / "model.onnx"), bfloat16=False)
    libraries = ["onnxruntime", *["openvino"] * openvino.installed()]
    maps = [Engine(onnx_on_cpu(spec, path, library=library))(seeded.clip(1)) for library in libraries]
    np.testing.assert_allclose(maps[-1], maps[0], atol=2e-5)
    assert np.abs(kept(maps[0]) - golden(1)["saliency"]).mean() < 1e-3


def test_the_fp16_plan_is_small_and_all_fp16(fp16):
    plan = json.loads((fp16 / "model.json").read_text())["files"]["model.plan"]
    if not plan["built_by"].startswith("tensorrt_rtx"):
        pytest.skip("only TensorRT-RTX logs its layers")
    assert plan["layers"] <= 180
    assert plan["convolutions"] == {"fp16": 136}


def test_the_head_moves_at_most_130_megabytes_on_sm89(fp16):
    pytest.importorskip("tensorrt_rtx")
    builder, source = find_builder(["sm89"]), fp16 / "model.onnx"
    with builder.library.listen() as log:
        plan = build_plan(builder, source.read_bytes(), read_spec(source))
    layers = [line for line in log.lines if "LayerType:" in line]
    (decoder_end,) = (index for index, line in enumerate(layers) if "ONNX Layer: decoder.2.merge.conv" in line)
    assert not any("saliency_head" in line for line in layers[:decoder_end])
    assert 100e6 < tensor_bytes(layers[decoder_end + 1 :]) <= 130e6 < plan.tensor_bytes


def test_the_report_hands_over_what_others_need_and_nothing_private(exported, small_ckpt, data_set):
    folder = exported(int8=True, calib=[data_set / "video0", data_set / "video1"], tolerance=1, backend="auto")
    text = (folder / "model.json").read_text()
    report = json.loads(text)
    assert report["toolkit"] == importlib.metadata.version("mam-vsod")
    assert report["opset"] == onnx.load(folder / "model.onnx").opset_import[0].version
    assert "INTER_LINEAR" in report["resize"]["interpolation"]
    assert (report["checkpoint"], report["calibrated_on"]["videos"]) == ("small.pth", 2)
    assert {path.name for path in folder.iterdir()} - {"model.plan"} == {"model.onnx", "model.trt.onnx", "model.json"}
    assert report["calibrated_on"]["gate_clips"] == report["files"]["model.onnx"]["gate"]["clips"]
    assert not any(name in text for name in (small_ckpt.parent.name, data_set.name, folder.name, "video0"))


def test_the_files_macs_are_those_reported(fp16):
    graph = onnx.load(fp16 / "model.onnx").graph
    shapes = {v.name: [d.dim_value for d in v.type.tensor_type.shape.dim] for v in graph.value_info}
    shapes |= {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    depth = {"Conv": lambda n: math.prod(shapes[n.input[1]][1:])}
    depth["MatMul"] = depth["Gemm"] = lambda n: shapes[n.input[0]][-1]
    macs = sum(math.prod(shapes[n.output[0]]) * depth[n.op_type](n) for n in graph.node if n.op_type in depth)
    assert macs / 1e9 == pytest.approx(deployed_gmacs(read_spec(fp16 / "model.onnx")), rel=1e-3)


def test_files_hold_no_path_of_this_machine(exported):
    for path in (exported(motion=True, max_batch=2) / "model.onnx", exported(backend="torch", fp16=True) / "model.pt2"):
        assert str(ROOT).encode() not in path.read_bytes()


def test_fp16_stays_finite_where_activations_pass_its_range(tmp_path, small_ckpt):
    state = seeded_state("resnet18")
    for key in ("weight", "bias"):
        state[f"encoder.layer2.1.bn1.{key}"] *= 1e6
    state["encoder.layer2.1.conv2.weight"] /= 1e6
    torch.save(state, tmp_path / "loud.pth")
    report = pipeline.export_model(Options(tmp_path / "loud.pth", tmp_path, fp16=True, size=64))
    assert report.files[0].details["kept_in_fp32"] == ["encoder.resnet.layer2.1.conv1", "encoder.resnet.layer2.1.conv2"]
    model, clips = ir.load(tmp_path / "model.onnx"), noise(1, 4, 64, 64)
    assert np.abs(simulated(model, report.spec)(clips) - reference(small_ckpt, clips)).mean() < 1e-3

    to_fp32(model)
    with np.errstate(over="ignore"), pytest.raises(AccuracyError, match="not finite"):
        simulated(to_half(model, []), report.spec)(clips)
    with pytest.raises(AccuracyError, match="cannot mix precisions"):
        pipeline.export_model(Options(tmp_path / "loud.pth", tmp_path / "pt2", fp16=True, size=32, backend="torch"))


def test_fp16_rounding_that_misses_parity_falls_back_to_fp32(small_ckpt, tmp_path, monkeypatch):
    errors = iter([1e-2, 1e-4])
    compare = parity.compare

    def first_simulation_misses(maps, reference):
        error = compare(maps, reference)
        return replace(error, mean=next(errors, error.mean)) if error.mean > 1e-5 else error

    monkeypatch.setattr(parity, "compare", first_simulation_misses)
    (file,) = pipeline.export_model(Options(small_ckpt, tmp_path, fp16=True, size=32, backend="onnx")).files
    assert (file.details["widened"], file.details["kept_in_fp32"]) == (["the memory read"], ["key_value"])


def test_a_node_that_makes_its_own_fp32_constant_is_cast_to_fp16():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 20]>
        g (float[2] x) => (float[2] y) {
            [shape] shape = Shape(x)
            [fill] fill = ConstantOfShape<value = float[1] {3}>(shape)
            [sum] sum = Add(x, fill)
            [out] y = Relu(sum)
        }""")
    onnx.checker.check_model(
        ir.to_proto(to_half(ir.from_proto(onnx.shape_inference.infer_shapes(model)), [])), full_check=True
    )


def test_onnx_runtime_computes_an_fp16_file_in_fp32(fp16):
    graph = onnx.load_from_string(in_fp32((fp16 / "model.onnx").read_bytes())).graph
    types = {tensor.data_type for tensor in graph.initializer} | {
        v.type.tensor_type.elem_type for v in graph.value_info
    }
    assert onnx.TensorProto.FLOAT16 not in types


def test_parity_notices_a_wrong_border(exported):
    maps = np.full((1, 4, 288, 288), 0.5, np.float32)
    shifted = maps.copy()
    shifted[..., 0] += 0.1
    error = parity.compare({"saliency": shifted}, {"saliency": maps})
    assert error.mean < parity.FP16_MEAN
    assert not error.within(read_spec(exported(backend="torch", fp16=True) / "model.pt2"))


@pytest.mark.parametrize("failure", [AccuracyError("off"), KeyboardInterrupt()])
def test_a_failed_export_leaves_the_earlier_files(exported, small_ckpt, tmp_path, monkeypatch, failure):
    shutil.copytree(exported(motion=True, max_batch=2), tmp_path, dirs_exist_ok=True)
    before = snapshot(tmp_path)

    def write_then_fail(model, builder, staging, reporter):
        (staging / "model.onnx").write_bytes(b"half done")
        raise failure

    monkeypatch.setattr(pipeline, "_export_onnx", write_then_fail)
    with pytest.raises(type(failure)):
        pipeline.export_model(Options(small_ckpt, tmp_path, size=32, backend="onnx"))
    assert snapshot(tmp_path) == before
    assert len(list(tmp_path.iterdir())) == len(before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ckpt", "absent.pth"], "no checkpoint file at absent.pth"),
        (["--size", 100], "multiple of 32"),
        (["--size", 4096], "multiple of 32"),
        (["--max-batch", 0], "--max-batch is 0"),
        (["--int8"], "Add --calib"),
        (["--share-deep", 2], "Add --calib"),
        (["--share-deep", 3], "Give 2 or 4"),
        (["--share-deep", 2, "--stream", "--calib", "x"], "--stream has no clips"),
        (["--int8", "--calib", "x", "--tolerance", "nan"], "Give 0 to 1"),
        (["--target", "sm90"], "no target sm90"),
        (["--out", f"{__file__}/out"], "Cannot write to the folder"),
    ],
)
def test_bad_options_get_one_line(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert message in fails(export_main, *arguments)
    assert not list(tmp_path.iterdir())


def wrapped(error):
    try:
        raise ValueError("The exporter failed.") from error
    except ValueError as outer:
        return outer


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: bytearray(2**60),
        lambda: np.empty(2**60, np.uint8),
        lambda: torch.empty(2**60, dtype=torch.uint8),
        lambda: cv2.resize(np.zeros((2, 2)), (2**28, 2**28)),
        lambda: onnxruntime.OrtValue.ortvalue_from_shape_and_type([2**60], np.uint8),
    ],
)
@pytest.mark.parametrize("passed_on", [lambda error: error, wrapped])
def test_any_library_running_out_of_memory_gets_one_line(tmp_path, monkeypatch, allocate, passed_on):
    def run_out(*_):
        try:
            allocate()
        except Exception as error:
            failure = passed_on(error)
        raise failure

    monkeypatch.setattr(pipeline, "load_model", run_out)
    assert "Memory ran out" in fails(export_main, "--backend", "onnx", "--out", tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_fault_of_ours_is_not_taken_for_a_lack_of_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "load_model", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fails(export_main, "--backend", "onnx", "--out", tmp_path)


def test_motion_needs_a_motion_head(tmp_path):
    torch.save(seeded_state("resnet18", motion=False), tmp_path / "plain.pth")
    assert "no motion head" in fails(export_main, "--ckpt", tmp_path / "plain.pth", "--motion", "--out", tmp_path)


@pytest.mark.parametrize(
    ("without", "arguments", "message"),
    [
        (["torch"], [], 'pip install ".[export]"'),
        (["onnxruntime"], [], 'pip install ".[cpu]"'),
        (["tensorrt", "tensorrt_rtx"], ["--backend", "tensorrt"], 'pip install ".[rtx]"'),
    ],
)
def test_a_missing_extra_is_named(tmp_path, without, arguments, message):
    result = python("from export.cli import export_main; export_main()", *arguments, without=without, cwd=tmp_path)
    assert result.returncode == 5
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1


def test_the_torch_back_end_needs_neither_onnx_nor_pyav(small_ckpt, tmp_path):
    arguments = ["--ckpt", small_ckpt, "--backend", "torch", "--size", 32, "--stream", "--motion", "--out", tmp_path]
    without = ["onnx", "onnxruntime", "onnxscript", "av", "huggingface_hub", "safetensors"]
    result = python("from export.cli import export_main; export_main()", *arguments, without=without)
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"model.pt2", "model.json"}
