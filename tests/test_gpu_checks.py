"""What the export does with a GPU's answers. The GPU is pretended: these tests say nothing about a real one.

TensorRT-RTX really builds each plan. The ONNX file that it came from then runs in its place, on the CPU.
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

from export import evidence, graph_engines, onnx_files, parity, pipeline, second_opinion
from export.build import build
from export.options import Options
from export.plan_check import reference_engine
from export.polygraphy_setup import environment
from export.second_opinion import Case, Opinion, ask_polygraphy, make_case
from export.tracing import engine_file
from runtime import AccuracyError, BackendError, Engine
from runtime.backends.openvino.library import has_bfloat16
from runtime.cuda import driver
from runtime.spec import read_spec

from .helpers import BIN, python, snapshot

pytest.importorskip("tensorrt_rtx")


@pytest.fixture
def gpu(monkeypatch):
    """`plan` and `onnx` hold a function of the maps for each opening of such a file, or an error to raise."""
    state = SimpleNamespace(plan=[], onnx=[], sources=[], cases=[], plan_is_good=False)
    device = SimpleNamespace(index=0, architecture=89, describe=lambda: "Pretended (sm89)")

    class Pretended(Engine):
        def __init__(self, path, device):
            faults = [] if device == "cpu" else state.plan if path.suffix == ".plan" else state.onnx
            self.fault = faults.pop(0) if faults else np.asarray
            if isinstance(self.fault, Exception):
                raise self.fault
            if path.suffix == ".plan":
                state.sources.append(state.source.read_bytes())
            super().__init__(state.source if path.suffix == ".plan" else path, "cpu")

        def __call__(self, clips):
            return self.fault(super().__call__(clips))

    def ask(plan, source, spec, device, case, folder):
        state.cases.append(case)
        return Opinion(state.plan_is_good, "The second opinion.")

    def run(check, *arguments, real=pipeline.PlanCheck.run):
        state.source = check.source
        return real(check, *arguments)

    monkeypatch.setattr("export.plan_check.PlanCheck.run", run)
    monkeypatch.setattr("export.plan_check.ask_polygraphy", ask)
    for module in ("export.plan_check", "export.checks"):
        monkeypatch.setattr(f"{module}.find_gpu", lambda name: device)
        monkeypatch.setattr(f"{module}.Engine", lambda path, *rest: Pretended(path, *rest) if rest else Engine(path))
    return state


def off(maps):
    return maps + 0.1


@pytest.fixture
def export(small_ckpt, tmp_path, monkeypatch, exported):
    """An export at size 32. Tracing is most of its time, so the FP32 graph is traced only once."""
    graph = ir.load(exported(size=32) / "model.onnx")
    monkeypatch.setattr(onnx_files, "to_onnx", lambda *_: graph)
    return lambda **options: pipeline.export_model(Options(small_ckpt, tmp_path, size=32, device="cpu", **options))


def test_a_plan_that_misses_is_rebuilt_with_more_in_fp32(gpu, export, tmp_path, monkeypatch):
    simulated = []
    real = graph_engines.simulate
    monkeypatch.setattr(graph_engines, "simulate", lambda model: simulated.append(model) or real(model))
    gpu.plan = [off, off]
    source, plan = export(fp16=True).files
    assert source.details["widened"] == ["the attention", "the decoder"]
    assert len(gpu.sources[0]) < len(gpu.sources[1]) < len(gpu.sources[2])
    assert (tmp_path / "model.onnx").read_bytes() == gpu.sources[2]
    assert len(simulated) == 3
    assert "against PyTorch on cuda:0" in plan.checked[-1]
    assert [note.partition(",")[0] for note in source.unchecked] == ([] if has_bfloat16() else ["bfloat16"])


def test_the_export_gives_up_after_the_last_step(gpu, export, tmp_path):
    gpu.onnx = [off] * 3
    with pytest.raises(AccuracyError, match=r"No engine was written.*model\.onnx is too far"):
        export(fp16=True, backend="onnx")
    assert not gpu.onnx
    assert not list(tmp_path.iterdir())


def test_an_int8_plan_that_misses_is_rebuilt_too(gpu, export, data_set, tmp_path):
    gpu.plan = [off]
    _, source, plan = export(int8=True, calib=[data_set], tolerance=1).files
    assert source.details["widened"] == ["the attention"]
    assert plan.details["convolutions"]["fp32"] == len(source.details["kept_in_fp32"]) > 0
    assert plan.details["gate"]["clips"] == 4
    # A plan that another tool builds takes its description from model.json.
    assert json.loads((tmp_path / "model.json").read_text())["engine"] == asdict(read_spec(source.path))


def test_a_failure_of_onnx_runtime_costs_no_file(gpu, export, tmp_path):
    gpu.onnx = [Exception("no kernel image is available\nand a long trace")]
    export()
    files = json.loads((tmp_path / "model.json").read_text())["files"]
    assert files["model.onnx"]["not_checked"] == ["on a GPU. no kernel image is available."]
    assert (tmp_path / "model.plan").is_file()


def test_a_failure_brings_no_private_path_into_model_json(gpu, export, tmp_path):
    gpu.plan = [BackendError(f"{tmp_path}/model.failed/reproduce.sh shows it.")]
    gpu.onnx = [Exception(f"{sys.prefix}/lib/libcudnn.so is broken")]
    assert str(tmp_path) in export().not_written["model.plan"]
    report = json.loads((tmp_path / "model.json").read_text())
    assert report["not_written"]["model.plan"].startswith("model.failed/reproduce.sh shows it.")
    assert report["files"]["model.onnx"]["not_checked"] == ["on a GPU. lib/libcudnn.so is broken."]


def test_a_plan_is_never_held_to_bfloat16(toy, tmp_path, monkeypatch):
    monkeypatch.setattr("runtime.backends.openvino.has_bfloat16", lambda: True)
    (path := tmp_path / "model.onnx").write_bytes(engine_file(ir.load(toy), replace(read_spec(toy), bfloat16=True)))
    with reference_engine(path) as engine:
        assert "bfloat16" not in engine.backend.library


def test_a_fault_in_our_own_code_is_not_retried_and_keeps_the_onnx_file(gpu, export, tmp_path):
    gpu.plan, gpu.plan_is_good = [off], True
    report = export(fp16=True)
    assert len(gpu.sources) == 1
    assert "The second opinion" in report.not_written["model.plan"]
    assert {path.name for path in tmp_path.iterdir()} == {"model.onnx", "model.json"}


def test_the_torch_back_end_is_checked_on_the_cpu_if_the_gpu_fails(gpu, export):
    gpu.onnx = [BackendError("PyTorch is a CPU-only build.")]
    (written,) = export(backend="torch").files
    assert written.unchecked == ["on a GPU. PyTorch is a CPU-only build."]
    assert written.checked[0].endswith("on the CPU")


@pytest.mark.parametrize("targets", [[], ["sm86", "sm89"]])
def test_a_plan_that_does_not_load_on_its_own_gpu_is_not_published(gpu, toy, tmp_path, targets):
    gpu.plan = [BackendError("It does not load.")]
    with pytest.raises(BackendError, match=r"It does not load\. The second opinion"):
        build(toy, tmp_path / "m.plan", targets)
    assert not list(tmp_path.iterdir())


def test_a_plan_for_another_gpu_is_published_as_not_checked(gpu, toy, tmp_path):
    gpu.plan = [BackendError("It does not load.")]
    assert "for sm120 and does not load on Pretended" in build(toy, tmp_path / "m.plan", ["sm120"]).unchecked[0]
    assert (tmp_path / "m.plan").is_file()


@pytest.mark.parametrize("cause", ["too old", "CUDA_ERROR_OUT_OF_MEMORY"])
def test_an_old_driver_or_a_full_gpu_does_not_cost_the_plan(gpu, toy, tmp_path, monkeypatch, cause):
    with monkeypatch.context() as patch, pytest.raises(BackendError) as old:
        patch.setattr(driver, "call", lambda function: 12040)
        driver.Device.require_cuda(SimpleNamespace(architecture=89), "13", "TensorRT")
    gpu.plan = [old.value if cause == "too old" else BackendError(f"CUDA failed in cuMemAlloc with {cause}.")]
    assert cause in build(toy, tmp_path / "m.plan").unchecked[0]


def test_a_reference_that_cannot_run_does_not_cost_the_plan(gpu, toy, tmp_path, monkeypatch):
    def missing(*_, **__):
        raise ModuleNotFoundError(name="onnxruntime")

    monkeypatch.setattr("export.build.reference_engine", missing)
    written = build(toy, tmp_path / "m.plan")
    assert "onnxruntime is not installed" in written.unchecked[0]
    assert written.checked == ["it runs on cuda:0 and gives finite maps"]


@pytest.mark.parametrize("batch", [1, 2])
def test_both_profiles_are_checked(gpu, exported, tmp_path, batch):
    gpu.plan = [lambda maps: off(maps) if len(maps) == batch else maps]
    with pytest.raises(AccuracyError, match="too far"):
        build(exported(motion=True, max_batch=2) / "model.onnx", tmp_path / "m.plan")
    (case,) = gpu.cases
    assert len(case.inputs["clips"]) == len(case.expected["motion"]) == batch


def on_onnx_runtime(arguments):
    """The same arguments, for the ONNX file beside the plan."""
    return [argument.replace("model.plan", "model.onnx").replace("--trt", "--onnxrt") for argument in arguments]


def probe_case(source):
    spec = read_spec(source)
    clips = parity.probe_batch(spec)
    with Engine(source, "cpu") as engine:
        return spec, make_case(spec, clips, parity.maps_of(engine, clips), partial(Engine, source, "cpu"))


@pytest.mark.parametrize(("shift", "verdict"), [(0, "mam-vsod is at fault"), (0.01, "the plan itself is at fault")])
def test_polygraphy_tells_who_is_at_fault_and_its_command_reproduces_that(toy, tmp_path, monkeypatch, shift, verdict):
    real = second_opinion.run_polygraphy
    monkeypatch.setattr(second_opinion, "run_polygraphy", lambda arguments, env: real(on_onnx_runtime(arguments), env))
    spec, case = probe_case(toy)
    case = Case(case.inputs, {name: maps + np.float32(shift) for name, maps in case.expected.items()})
    opinion = ask_polygraphy(toy, toy, spec, "cuda:0", case, tmp_path / "it's $my folder")
    assert verdict in opinion.text
    assert opinion.plan_is_good == (not shift)

    _, script = shlex.split(opinion.text.partition("To reproduce it: ")[2])
    (command,) = on_onnx_runtime([Path(script).read_text()])
    result = subprocess.run(f"PATH={shlex.quote(str(BIN))} {command}", shell=True, capture_output=True, text=True)
    assert result.returncode == bool(shift), result.stdout + result.stderr
    assert ("FAILED | Output: 'saliency'" if shift else "PASSED | Output: 'saliency'") in result.stdout + result.stderr


@pytest.mark.skipif(driver.has_gpu(), reason="is about machines without a GPU")
def test_polygraphy_takes_the_real_command_as_far_as_the_driver(toy, tmp_path, monkeypatch):
    build(toy, tmp_path / "m.plan")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    spec, folder = read_spec(tmp_path / "m.plan"), tmp_path / "m.failed"
    opinion = ask_polygraphy(tmp_path / "m.plan", toy, spec, "cuda:1", probe_case(toy)[1], folder)
    assert not opinion.plan_is_good
    assert "cannot run the plan either" in opinion.text
    assert "cuda" in opinion.text.partition("To reproduce")[0].lower()
    assert "CUDA_VISIBLE_DEVICES=7 polygraphy run" in (folder / "reproduce.sh").read_text()

    (folder / "notes.txt").write_text("mine")
    evidence.clear_evidence(folder)
    assert list(snapshot(folder).values()) == [b"mine"]


def test_a_stream_engines_case_is_one_step_with_real_states(exported):
    source = exported(stream=True, motion=True, fp16=True) / "model.onnx"
    spec, case = probe_case(source)
    assert {name: x.shape for name, x in case.inputs.items()} == {name: t.shape for name, t in spec.inputs.items()}
    assert not np.array_equal(case.inputs["before"], case.inputs["current"])
    with Engine(source, "cpu") as engine:
        np.testing.assert_allclose(case.expected["saliency"][0, 0], engine(parity.probe_batch(spec))[0, 1], atol=1e-6)


def test_polygraphy_finds_the_cuda_runtime_and_never_installs_a_package(monkeypatch):
    monkeypatch.setenv("POLYGRAPHY_AUTOINSTALL_DEPS", "1")
    assert environment(rtx=True)["POLYGRAPHY_AUTOINSTALL_DEPS"] == "0"
    code = """
import os
from export.polygraphy_setup import environment, import_polygraphy
assert not import_polygraphy(rtx=True).config.AUTOINSTALL_DEPS
os.environ.update(environment(rtx=True))
from polygraphy import cuda
assert cuda.wrapper().handle"""
    result = python(code)
    assert result.returncode == 0, result.stderr
