"""What an export and a build do with a GPU's results. The GPU is fake, so these tests say nothing about a real one.

A fake back end runs the ONNX file that a plan came from, on the CPU. A build takes seconds, so the plan itself is only
its metadata, except in the tests that use `real_builder`.
"""

import json
import shlex
import subprocess
import sys
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest

from export import cross_check, parity, pipeline, plan, verify
from export.build import build
from export.cross_check import Case, ask_polygraphy, make_case, polygraphy_environment
from export.onnx_files import engine_file
from export.options import Options
from export.plan_log import LayerTypes
from export.verify import reference_engine
from runtime import AccuracyError, BackendError, Engine
from runtime.backends.cpu import CpuRunner
from runtime.backends.opening import open_unverified
from runtime.backends.openvino.library import has_bfloat16
from runtime.cuda import driver
from runtime.errors import UnavailableError
from runtime.spec import read_spec

from .helpers import BIN, python, snapshot

pytest.importorskip("tensorrt_rtx")


class FakeGpu:
    """A device and its back end. Each opening of a file takes the next fault from the list for its kind of file.

    A fault is an exception that the opening raises, or a function that changes each run's outputs.
    """

    index, architecture = 0, 89

    def __init__(self):
        self.plan_faults, self.other_faults = [], []
        self.source = None  # The ONNX file that runs in place of a plan which has none beside it.
        self.plan_sources = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def describe(self):
        return f"Fake GPU (sm{self.architecture})"

    def open(self, path, device):
        is_plan = path.suffix == ".plan"
        faults = self.plan_faults if is_plan else self.other_faults
        fault = faults.pop(0) if faults else dict
        if isinstance(fault, Exception):
            raise fault
        source = (self.source or next(path.parent.glob("*.onnx"))) if is_plan else path
        if is_plan:
            self.plan_sources.append(source.read_bytes())
        on_cpu = open_unverified(source, "cpu", library="onnxruntime" if source.suffix == ".onnx" else None)
        backend = CpuRunner(read_spec(path), "fake", lambda inputs: fault(on_cpu.run(inputs)))
        backend.device = device
        return backend


def build_only_metadata(builder, graph, spec, stock):
    return plan.Plan(spec.dumps().encode(), spec, None, None, LayerTypes({}, []), LayerTypes({}, []), has_checksum=True)


@pytest.fixture
def real_builder(gpu, monkeypatch, build_with_tensorrt=plan._build):
    monkeypatch.setattr(plan, "_build", build_with_tensorrt)


@pytest.fixture
def gpu(monkeypatch):
    fake = FakeGpu()
    monkeypatch.setattr(plan, "Device", lambda index: fake)
    monkeypatch.setattr(plan, "_build", build_only_metadata)
    monkeypatch.setattr(verify, "open_unverified", fake.open)
    monkeypatch.setattr(cross_check, "run_polygraphy", lambda *_: "the GPU is fake")  # This saves a process.
    return fake


def wrong_maps(outputs):
    return {**outputs, "saliency": outputs["saliency"] + 0.1}


def overflow(outputs):
    return {**outputs, "check": outputs["check"] * np.nan}


@pytest.fixture
def export(small_ckpt, tmp_path, monkeypatch, exported):
    """An export at size 32. Tracing is most of its time, so the FP32 graph is traced only once."""
    graph = ir.load(exported(size=32) / "model.onnx")
    monkeypatch.setattr(pipeline, "to_onnx", lambda *_: graph)
    return lambda **options: pipeline.export_model(Options(small_ckpt, tmp_path, size=32, **options))


def report_in(folder):
    return json.loads((folder / "model.json").read_text())


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def test_a_plan_that_misses_is_rebuilt_with_more_in_fp32_up_to_the_whole_network(gpu, export, tmp_path):
    gpu.plan_faults = [wrong_maps, overflow, wrong_maps]
    onnx_file, plan_file = export(fp16=True).files
    assert onnx_file.details["widened"] == ["the memory read", "the decoder", "the rest of the network"]
    assert len(onnx_file.details["kept_in_fp32"]) == 52
    sizes = [len(source) for source in gpu.plan_sources]
    assert sizes == sorted(set(sizes))
    assert (tmp_path / "model.onnx").read_bytes() == gpu.plan_sources[3]
    assert "against PyTorch on cuda:0" in plan_file.checked[-2]
    assert "against the stored probe outputs on cuda:0" in plan_file.checked[-1]
    assert [note.partition(",")[0] for note in onnx_file.unchecked] == ([] if has_bfloat16() else ["bfloat16"])
    assert names_in(tmp_path) == {"model.onnx", "model.plan", "model.json"}


def test_a_plan_that_always_misses_costs_neither_the_fp16_file_nor_the_earlier_plan(gpu, export, tmp_path):
    (tmp_path / "model.plan").write_bytes(earlier := b'ftrt mam-vsod:{"format":3}')
    gpu.plan_faults = [wrong_maps] * 4
    with pytest.raises(AccuracyError, match=r"Wrote \S+model\.onnx, but model\.plan failed.*too far.*Polygraphy"):
        export(fp16=True)
    assert not gpu.plan_faults
    assert names_in(tmp_path) == {"model.onnx", "model.json", "model.previous.plan", "model.failed"}
    assert (tmp_path / "model.onnx").read_bytes() == gpu.plan_sources[0]
    assert (tmp_path / "model.previous.plan").read_bytes() == earlier
    assert report_in(tmp_path)["files"]["model.onnx"]["failed"] is None
    assert "too far" in report_in(tmp_path)["not_written"]["model.plan"]


@pytest.mark.parametrize(("architecture", "cause"), [(75, "no FP32 matrix product"), (89, "The GPU is full")])
def test_a_miss_stands_if_the_fallback_cannot_be_verified(gpu, real_builder, export, tmp_path, architecture, cause):
    gpu.architecture, gpu.plan_faults = architecture, [wrong_maps, UnavailableError("The GPU is full.")]
    with pytest.raises(AccuracyError, match=f"too far.*fallback could not be verified.*{cause}"):
        export(fp16=True)
    assert names_in(tmp_path) == {"model.onnx", "model.json", "model.failed"}
    assert (tmp_path / "model.onnx").read_bytes() == gpu.plan_sources[0]


def test_without_a_plan_onnx_runtime_decides_on_the_fallback(gpu, export):
    gpu.other_faults = [wrong_maps]
    (onnx_file,) = export(fp16=True, backend="onnx").files
    assert onnx_file.details["widened"] == ["the memory read"]


def test_an_int8_plan_that_misses_is_rebuilt_too(gpu, real_builder, export, data_set, tmp_path):
    gpu.plan_faults = [wrong_maps]
    _, source, plan_file = export(int8=True, calib=[data_set], tolerance=1).files
    assert source.details["widened"] == ["the memory read"]
    assert plan_file.details["convolutions"]["fp32"] == len(source.details["kept_in_fp32"]) > 0
    assert plan_file.details["gate"]["clips"] == 4
    # A plan that another tool builds takes its metadata from model.json.
    assert report_in(tmp_path)["engine"] == asdict(read_spec(source.path))


@pytest.mark.parametrize(
    ("fault", "error"), [(wrong_maps, AccuracyError), (BackendError("An illegal address."), BackendError)]
)
def test_a_failure_in_onnx_runtime_is_an_error_that_keeps_a_good_plan(gpu, export, tmp_path, fault, error):
    gpu.other_faults = [fault]
    with pytest.raises(error, match=r"Wrote \S+model\.onnx and \S+model\.plan, but model\.onnx failed"):
        export(fp16=True)
    files = report_in(tmp_path)["files"]
    assert "cuda:0" in files["model.onnx"]["failed"]
    assert (files["model.plan"]["failed"], len(gpu.plan_sources)) == (None, 1)
    assert (tmp_path / "model.plan").is_file()


def test_a_plan_that_crashes_is_an_error_and_is_not_retried(gpu, export, tmp_path):
    gpu.plan_faults = [BackendError(f"{sys.prefix}/lib/libnvinfer.so gave an illegal address.")] * 2
    with pytest.raises(BackendError, match=r"model\.plan does not run on cuda:0.*illegal address"):
        export(fp16=True)
    assert len(gpu.plan_faults) == 1
    assert names_in(tmp_path) == {"model.onnx", "model.json", "model.failed"}
    cause = report_in(tmp_path)["not_written"]["model.plan"]
    assert "cuda:0. lib/libnvinfer.so gave" in cause
    assert cause.endswith("sh model.failed/reproduce.sh")  # The report holds none of the user's folders.


def test_an_exception_of_our_own_is_not_reported_as_a_skipped_check(gpu, export, tmp_path):
    gpu.other_faults = [KeyError("ours")]
    with pytest.raises(KeyError):
        export(backend="onnx")
    assert not names_in(tmp_path)


def test_a_library_that_cannot_use_the_gpu_costs_no_file(gpu, export):
    gpu.other_faults = [UnavailableError("PyTorch is a CPU-only build.")]
    (file,) = export(backend="torch").files
    assert file.unchecked == ["its results on a GPU. PyTorch is a CPU-only build."]
    assert file.checked[0].endswith("on the CPU")


def test_a_program_that_is_wrong_on_the_gpu_is_not_written(gpu, export, tmp_path):
    gpu.other_faults = [wrong_maps]
    with pytest.raises(AccuracyError, match=r"No engine was written.*model\.pt2 is too far"):
        export(backend="torch")
    assert not names_in(tmp_path)


def test_a_plan_is_never_compared_with_bfloat16(toy, tmp_path, monkeypatch):
    monkeypatch.setattr("runtime.backends.openvino.has_bfloat16", lambda: True)
    (path := tmp_path / "model.onnx").write_bytes(engine_file(ir.load(toy), replace(read_spec(toy), bfloat16=True)))
    with reference_engine(path) as engine:
        assert "bfloat16" not in engine.backend.library


@pytest.mark.parametrize("targets", [[], ["sm86", "sm89"]])
def test_a_plan_that_does_not_load_on_its_own_gpu_is_not_published(gpu, toy, tmp_path, targets):
    gpu.plan_faults = [BackendError("It does not load.")]
    with pytest.raises(BackendError, match=r"It does not load\. Polygraphy cannot run the plan either"):
        build(toy, tmp_path / "m.plan", targets)
    assert names_in(tmp_path) == {"m.failed"}
    build(toy, tmp_path / "m.plan", targets, device="cpu")
    assert names_in(tmp_path) == {"m.failed", "m.plan"}  # Only a plan that passes on the GPU clears the failure.
    gpu.source = toy
    build(toy, tmp_path / "m.plan", targets)
    assert names_in(tmp_path) == {"m.plan"}


def test_a_plan_for_another_gpu_is_published_as_not_checked(gpu, toy, tmp_path):
    assert "for sm120 and this GPU is another" in build(toy, tmp_path / "m.plan", ["sm120"]).unchecked[0]
    assert (tmp_path / "m.plan").is_file()


def test_a_gpu_that_tensorrt_rtx_does_not_support_gets_the_onnx_file_and_the_cause(gpu, export):
    gpu.architecture, gpu.plan_faults = 90, [BackendError("It does not load.")]
    report = export()
    assert "does not support this GPU. Install the tensorrt extra" in report.not_written["model.plan"]
    assert "on cuda:0" in report.files[0].checked[-1]


def test_a_plan_that_opens_and_then_crashes_is_a_failure_on_such_a_gpu_too(gpu, toy, tmp_path):
    def crash(outputs):
        raise BackendError("An illegal address.")

    gpu.architecture, gpu.source, gpu.plan_faults = 90, toy, [crash]
    with pytest.raises(BackendError, match=r"^No plan was written\. m\.plan does not run on cuda:0\. An illegal"):
        build(toy, tmp_path / "m.plan")


def test_turing_gets_an_fp16_plan_for_itself_and_no_fp32_plan(gpu, real_builder, export, tmp_path):
    gpu.architecture = 75
    assert "no FP32 matrix product on Turing" in export().not_written["model.plan"]
    assert export(fp16=True).files[1].details["built_for"] == "sm75"


@pytest.mark.parametrize("cause", ["driver is too old", "CUDA_ERROR_OUT_OF_MEMORY"])
def test_an_old_driver_or_a_full_gpu_does_not_cost_the_plan(gpu, toy, tmp_path, monkeypatch, cause):
    status = pytest.importorskip("cuda.bindings.driver").CUresult
    old_and_full = SimpleNamespace(
        cuDriverGetVersion=lambda: (status.CUDA_SUCCESS, 12040),
        cuMemAlloc=lambda size: (status.CUDA_ERROR_OUT_OF_MEMORY, None),
    )
    with monkeypatch.context() as patch, pytest.raises(BackendError) as raised:
        patch.setattr(driver, "bindings", lambda: old_and_full)
        driver.Device.require_cuda(gpu, "13" if "old" in cause else "12", "TensorRT")
        driver.call("cuMemAlloc", 1)
    gpu.plan_faults = [raised.value]
    assert cause in build(toy, tmp_path / "m.plan").unchecked[0]


@pytest.fixture
def no_cpu_library(monkeypatch):
    """As on a Jetson, which has neither ONNX Runtime nor OpenVINO."""

    def missing(*_):
        raise ModuleNotFoundError(name="onnxruntime")

    monkeypatch.setattr(verify, "onnx_on_cpu", missing)


@pytest.mark.parametrize("options", [{"max_batch": 2}, {"stream": True, "fp16": True}])
def test_without_a_cpu_library_a_plan_is_verified_by_the_stored_outputs(
    gpu, no_cpu_library, exported, tmp_path, options
):
    gpu.source, gpu.plan_faults = exported(motion=True, **options) / "model.onnx", [wrong_maps]
    with pytest.raises(AccuracyError, match=r"No plan was written.*too far from its stored probe outputs"):
        build(gpu.source, tmp_path / "m.plan")
    assert not names_in(tmp_path)
    assert "against the stored probe outputs" in build(gpu.source, tmp_path / "m.plan").checked[-1]


def test_a_file_without_stored_outputs_still_builds(gpu, no_cpu_library, toy, tmp_path):
    gpu.source = toy
    file = build(toy, tmp_path / "m.plan")
    assert "onnxruntime is not installed" in file.unchecked[0]
    assert file.checked == ["it gives finite maps on cuda:0, in a batch of 1"]


@pytest.mark.parametrize("batch", [1, 5])
def test_one_wrong_clip_in_the_smallest_or_the_largest_batch_is_found(gpu, exported, tmp_path, batch):
    def last_clip_is_wrong(outputs):
        if len(outputs["motion"]) == batch:
            outputs["motion"][-1] += 0.01
        return outputs

    original = exported(motion=True, max_batch=2) / "model.onnx"
    gpu.source, gpu.plan_faults = tmp_path / "model.onnx", [last_clip_is_wrong]
    gpu.source.write_bytes(engine_file(ir.load(original), replace(read_spec(original), max_batch=5)))
    with pytest.raises(AccuracyError, match=f"too far.*in a batch of {batch}"):
        build(gpu.source)
    assert f"--optimization-profile {int(batch > 1)}" in (tmp_path / "model.failed/reproduce.sh").read_text()


def on_onnx_runtime(arguments):
    """The same arguments, for the ONNX file beside the plan."""
    return [argument.replace("model.plan", "model.onnx").replace("--trt", "--onnxrt") for argument in arguments]


def synthetic_case(source):
    spec = read_spec(source)
    clips = parity.synthetic_batch(spec)
    with Engine(source, "cpu") as engine:
        return spec, make_case(spec, clips, parity.maps_of(engine, clips), partial(Engine, source, "cpu"))


@pytest.mark.parametrize(("shift", "verdict"), [(0, "mam-vsod is at fault"), (0.01, "the plan itself is at fault")])
def test_polygraphy_tells_who_is_at_fault_and_its_command_reproduces_that(toy, tmp_path, monkeypatch, shift, verdict):
    real = cross_check.run_polygraphy
    monkeypatch.setattr(cross_check, "run_polygraphy", lambda arguments, env: real(on_onnx_runtime(arguments), env))
    spec, case = synthetic_case(toy)
    case = Case(case.inputs, {name: maps + np.float32(shift) for name, maps in case.expected.items()})
    opinion = ask_polygraphy(toy, toy, spec, "cuda:0", case, tmp_path / "it's $my folder")
    assert verdict in opinion

    _, script = shlex.split(opinion.partition("To reproduce it: ")[2])
    (command,) = on_onnx_runtime([Path(script).read_text()])
    result = subprocess.run(f"PATH={shlex.quote(str(BIN))} {command}", shell=True, capture_output=True, text=True)
    assert result.returncode == bool(shift), result.stdout + result.stderr
    assert ("FAILED | Output: 'saliency'" if shift else "PASSED | Output: 'saliency'") in result.stdout + result.stderr


@pytest.mark.skipif(driver.has_gpu(), reason="is about machines without a GPU")
def test_polygraphy_takes_the_real_command_as_far_as_the_driver(toy, tmp_path, monkeypatch):
    build(toy, tmp_path / "m.plan")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    spec, folder = read_spec(tmp_path / "m.plan"), tmp_path / "m.failed"
    opinion = ask_polygraphy(tmp_path / "m.plan", toy, spec, "cuda:1", synthetic_case(toy)[1], folder)
    assert "cannot run the plan either" in opinion
    assert "cuda" in opinion.partition("To reproduce")[0].lower()
    assert "CUDA_VISIBLE_DEVICES=7 polygraphy run" in (folder / "reproduce.sh").read_text()

    (folder / "notes.txt").write_text("mine")
    cross_check.clear_reproduction(folder)
    assert list(snapshot(folder).values()) == [b"mine"]


def test_a_stream_engines_case_is_one_step_with_real_states(exported):
    source = exported(stream=True, motion=True, fp16=True) / "model.onnx"
    spec, case = synthetic_case(source)
    assert {name: x.shape for name, x in case.inputs.items()} == {name: t.shape for name, t in spec.inputs.items()}
    assert not np.array_equal(case.inputs["before"], case.inputs["current"])
    with Engine(source, "cpu") as engine:
        np.testing.assert_allclose(
            case.expected["saliency"][0, 0], engine(parity.synthetic_batch(spec))[0, 1], atol=1e-6
        )


def test_polygraphy_finds_the_cuda_runtime_and_never_installs_a_package(monkeypatch):
    monkeypatch.setenv("POLYGRAPHY_AUTOINSTALL_DEPS", "1")
    assert polygraphy_environment(rtx=True)["POLYGRAPHY_AUTOINSTALL_DEPS"] == "0"
    code = """
import os
from export.cross_check import import_polygraphy, polygraphy_environment
assert not import_polygraphy(rtx=True).config.AUTOINSTALL_DEPS
os.environ.update(polygraphy_environment(rtx=True))
from polygraphy import cuda
assert cuda.wrapper().handle"""
    result = python(code)
    assert result.returncode == 0, result.stderr
