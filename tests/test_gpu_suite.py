"""`make gpu`'s script, without a GPU."""

import json
import subprocess

import numpy as np
import pytest

from runtime import AccuracyError, InputError
from tools import gpu_steps, gpu_suite

from .helpers import ROOT, ball, write_image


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


def test_a_step_that_does_not_apply_is_skipped_without_pyav_and_tensorrt(tmp_path, monkeypatch):
    block = "import sys; sys.modules.update(dict.fromkeys(['av', 'tensorrt', 'tensorrt_rtx', 'timm', 'polygraphy']))"
    (tmp_path / "sitecustomize.py").write_text(block)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert not gpu_suite.main(["--out", str(tmp_path / "r.json"), "--steps", "tensorrt", "--subjects", "paper"])
    step = json.loads((tmp_path / "r.json").read_text())["steps"]["tensorrt paper"]
    assert (step["status"], step["cause"]) == ("skipped", "TensorRT is not installed.")


def test_make_gpu_installs_and_runs_every_step(tmp_path):
    recipe = subprocess.check_output(["make", "-n", "gpu", f"FRAMES={tmp_path}"], cwd=ROOT, text=True)
    (line,) = [line for line in recipe.splitlines() if "tools.gpu_suite" in line]
    settings = gpu_suite.parse_arguments(line.partition("tools.gpu_suite")[2].replace('"', "").split())
    names = [name.partition(" ")[0] for name, _ in gpu_suite.commands(settings, tmp_path)]
    assert (names[:2], set(names[2:]), settings.frames) == (["install"] * 2, set(gpu_steps.STEPS), tmp_path)


def test_real_frames_are_held_to_the_limit_on_each_back_end(exported, small_ckpt, tmp_path, monkeypatch):
    for t in range(5):
        for name, picture in zip(("Imgs/{}.jpg", "masks/{}.png"), ball(t), strict=True):
            write_image(tmp_path / "video" / name.format(t), picture)
    assert np.shape(gpu_steps.real_clips(tmp_path, 32)) == (1, 4, 32, 32, 3)
    with pytest.raises(InputError, match="holds 4 JPEG or PNG frames"):
        gpu_steps.real_clips(tmp_path / "absent", 32)

    class Run(gpu_steps.Run):
        checkpoint = small_ckpt

        def export(self, backend):
            if backend == "tensorrt":
                raise gpu_steps.Skipped("It needs a GPU.")
            return exported(size=32) / gpu_steps.FILES[backend]  # There is no model.pt2.

    run = Run("paper", str(tmp_path), "cpu", 32, [1], 1, str(tmp_path), "")
    with pytest.raises(AccuracyError, match=r"within 0\.001 on torch\."):
        gpu_steps.frames(run)
    assert run.results["onnx"]["worst_mean_error"] < 1e-5
    assert run.results["tensorrt"] == {"skipped": "It needs a GPU."}

    monkeypatch.setattr(gpu_steps, "reference_maps", lambda *_, **__: {"saliency": np.zeros((1, 4, 32, 32))})
    with pytest.raises(AccuracyError, match="on onnx, torch"):
        gpu_steps.frames(run)
