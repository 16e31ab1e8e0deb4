"""`make gpu`'s script, without a GPU."""

import json
import subprocess
import sys

import numpy as np
import pytest

from mamnet import checkpoint, pretrained
from runtime import InputError, MamError
from tools import gpu_steps, gpu_suite

from .helpers import ROOT, ball, write_image


def new_run(work, subject="paper", cls=gpu_steps.Run, **changes):
    options = {"device": "cpu", "size": 32, "batch": [1], "runs": 1, "frames": None, "tests": "", "video_frames": 2}
    return cls(subject, str(work), **options | {"backbone_file": None} | changes)


def test_it_goes_on_past_a_crash_and_a_hang_and_leaves_one_file(tmp_path, monkeypatch):
    def commands(settings, work):
        yield "crash", ["-c", "import os; print('last words', flush=True); os._exit(139)"]
        yield "hang", ["-c", "import time; time.sleep(600)"]
        assert list(json.loads(settings.out.read_text())["steps"]) == ["crash", "hang"]
        yield "fine", ["-c", "pass"]

    def run_step(arguments, work, seconds, real=gpu_suite.run_step):
        return real(arguments, work, 0.2 if "sleep" in arguments[1] else seconds)

    monkeypatch.setattr(gpu_suite, "commands", commands)
    monkeypatch.setattr(gpu_suite, "run_step", run_step)
    assert gpu_suite.main(["--out", str(tmp_path / "r.json")])
    (report,) = tmp_path.iterdir()
    crash, hang, fine = json.loads(report.read_text())["steps"].values()
    assert (crash["status"], crash["log"], hang["status"], fine["status"]) == ("failed", ["last words"], "failed", "ok")
    assert crash["cause"] == "It ended with exit status 139. Its last line: last words"
    assert "stopped after" in hang["cause"]


def test_a_step_whose_library_is_missing_is_skipped_with_the_cause(tmp_path, monkeypatch):
    missing = ["av", "tensorrt", "tensorrt_rtx", "timm", "polygraphy", "onnx", "onnx_ir", "onnxscript", "onnxruntime"]
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({missing}))")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    steps = ["--steps", "tensorrt", "rtx-default", "onnx", "video", "--subjects", "paper"]
    assert not gpu_suite.main(["--out", str(tmp_path / "r.json"), *steps])
    report = json.loads((tmp_path / "r.json").read_text())["steps"]
    assert [(step["status"], step["cause"]) for step in report.values()] == [
        ("skipped", "TensorRT is not installed."),
        *(("skipped", f"The module {name} is not installed.") for name in ("tensorrt_rtx", "onnx", "av")),
    ]


def test_lite_is_skipped_without_timm(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(gpu_steps.Skipped, match="timm is not installed"):
        gpu_steps.stream(new_run(tmp_path, "lite"))


@pytest.mark.parametrize("has_encoder", [True, False])
def test_the_report_says_whether_lite_had_its_real_weights(small_ckpt, tmp_path, monkeypatch, has_encoder):
    def load_network(ckpt, backbone_file):
        if not has_encoder:
            raise InputError("Cannot download it.")
        return checkpoint.load(small_ckpt)  # This stands in for the real weights.

    monkeypatch.setattr(pretrained, "load_network", load_network)
    if not has_encoder:  # Seeded weights never silently replace a file that the user gave.
        with pytest.raises(InputError):
            new_run(tmp_path, "lite", backbone_file="wrong.safetensors").checkpoint()
    for run in (new_run(tmp_path, "lite"), new_run(tmp_path, "lite")):  # The second step reuses the first one's file.
        assert run.checkpoint().is_file()
        seeded = "seeded, because the real ones cannot be loaded. Cannot download it."
        assert run.results["weights"] == ("real" if has_encoder else seeded)
    assert ("lite_format" in checkpoint.read_state(run.checkpoint())) != has_encoder


def test_make_gpu_installs_and_runs_every_step(tmp_path):
    recipe = subprocess.check_output(["make", "-n", "gpu", f"FRAMES={tmp_path}"], cwd=ROOT, text=True)
    (line,) = [line for line in recipe.splitlines() if "tools.gpu_suite" in line]
    settings = gpu_suite.parse_arguments(line.partition("tools.gpu_suite")[2].replace('"', "").split())
    names = [name.partition(" ")[0] for name, _ in gpu_suite.commands(settings, tmp_path)]
    assert (names[:2], set(names[2:]), settings.frames) == (["install"] * 2, set(gpu_steps.STEPS), tmp_path)


def test_real_frames_must_be_within_the_tolerance_on_each_back_end(exported, small_ckpt, tmp_path, monkeypatch):
    for t in range(5):
        for name, image in zip(("Imgs/{}.jpg", "masks/{}.png"), ball(t), strict=True):
            write_image(tmp_path / "video" / name.format(t), image)
    assert np.shape(gpu_steps.real_clips(tmp_path, 32)) == (1, 4, 32, 32, 3)
    with pytest.raises(InputError, match="holds 4 JPEG or PNG frames"):
        gpu_steps.real_clips(tmp_path / "absent", 32)

    class Run(gpu_steps.Run):
        def checkpoint(self):
            return small_ckpt

        def export(self, backend):
            if backend == "tensorrt":
                raise gpu_steps.Skipped("It needs a GPU.")
            return exported(size=32) / gpu_steps.FILES[backend]  # There is no model.pt2.

    run = new_run(tmp_path, cls=Run, frames=str(tmp_path))
    with pytest.raises(MamError, match=r"failed on torch\. There is no engine file"):
        gpu_steps.frames(run)
    assert run.results["onnx"]["worst_mean_error"] < 1e-5
    assert run.results["tensorrt"] == {"skipped": "It needs a GPU."}

    monkeypatch.setattr(gpu_steps, "reference_maps", lambda *_: np.zeros((1, 4, 32, 32)))
    with pytest.raises(MamError, match=r"on onnx, torch\. The real frames did not come within 0\.001"):
        gpu_steps.frames(run)
