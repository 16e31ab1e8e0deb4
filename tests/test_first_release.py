"""What the first release (commit 5748ef1) wrote still opens, and what its manual shows still runs.

first_release/make.py made the stored files with that commit's code. test_batch.py has its output folder.
"""

import json
import re
import runpy
import shlex
import shutil
import sys
import tarfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
import typer

from benchmarks.accuracy import evaluate, from_engine
from benchmarks.cli import bench_main
from benchmarks.eval_cli import eval_main
from export.cli import build_main, export_main
from export.provenance import find_checkpoint
from mamnet import checkpoint
from mamnet.datasets import find_videos
from mamnet.training.cli import main as train_main
from mamnet.training.loop import train
from mamnet.training.recipe import Settings
from runtime import Engine, InputError
from runtime.backends.openvino import library as openvino
from runtime.cli import main as run_main
from runtime.spec import FORMAT, read_spec

from .helpers import invoke
from .videos import balls, read_video, write_video

COMMANDS = {
    "mam-bench": bench_main,
    "mam-build": build_main,
    "mam-eval": eval_main,
    "mam-export": export_main,
    "mam-run": run_main,
    "mam-train": train_main,
}
OLDEST_TORCH = "2.14"  # It wrote the .pt2 file.


@pytest.fixture(scope="module")
def stored(once):
    def unpack(folder):
        with tarfile.open(Path(__file__).with_name("first_release") / "files.tar.xz", copybufsize=2**20) as archive:
            archive.extractall(folder, filter="data")

    return once("first-release", unpack)


@pytest.mark.parametrize(
    ("name", "library"),
    [
        ("fp32/model.onnx", "onnxruntime"),
        ("fp32/model.onnx", "openvino"),
        ("fp16/model.onnx", "onnxruntime"),
        ("fp16/model.onnx", "openvino"),
        ("stream/model.onnx", None),
        ("shared/model.onnx", None),
        ("int8/model.onnx", None),
        ("int8/model.trt.onnx", None),
        ("torch/model.pt2", None),
    ],
)
def test_an_engine_gives_the_same_maps(stored, name, library):
    if (library == "openvino" and not openvino.installed()) or (".pt2" in name and torch.__version__ < OLDEST_TORCH):
        pytest.skip("needs OpenVINO, or a later PyTorch")
    frames, earlier = np.load(stored / "frames.npy"), dict(np.load(stored / f"{name}.npz"))
    with Engine(stored / name, "cpu", library=library) as engine:
        assert json.loads(str(earlier.pop("spec"))).items() <= asdict(engine.spec).items()
        now = {"clip": engine(frames[:4]), "stream": np.stack(list(engine.stream(frames)))}
        if engine.spec.motion:
            now["motion"] = engine.motion(frames[:4])
    assert now.keys() == earlier.keys()
    for call, maps in now.items():
        error = np.abs(maps[:, ::7, ::7] - earlier[call])
        assert earlier[call].std() > 0.03
        # On another CPU, a value may fall on the other side of an INT8 step.
        assert error.mean() < 2e-3 if "int8" in name else error.max() < 1e-4


def test_a_report_still_names_the_checkpoint_and_describes_another_tools_plan(stored, tmp_path):
    spec = read_spec(engine := stored / "fp32/model.onnx")
    assert find_checkpoint(engine, spec).samefile(stored / "best.pth")
    shutil.copy(stored / "fp32/model.json", tmp_path)
    (tmp_path / "model.engine").write_bytes(b"ftrt")
    assert asdict(read_spec(tmp_path / "model.engine")) | {"format": 1} == asdict(spec)


def test_an_export_replaces_an_earlier_one_beside_its_cache(stored, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(shutil.copytree(stored / "cache", tmp_path / "cache")))
    out = shutil.copytree(stored / "int8", tmp_path / "int8")
    arguments = ["--ckpt", stored / "best.pth", "--size", 64, "--backend", "onnx", "--out", out]
    result = invoke(export_main, "--int8", "--calib", stored / "videos", "--tolerance", 1, *arguments)
    assert result.exit_code == 0, result.output
    with Engine(out / "model.onnx", "cpu") as new, Engine(stored / "fp32/model.onnx", "cpu") as exact:
        assert (new.spec.format, new.spec.weights) == (FORMAT, exact.spec.weights)
        clip = np.load(stored / "frames.npy")[:4]
        assert np.abs(new(clip) - exact(clip)).mean() < 0.02


def moved_run(stored, name, out, ckpt):
    """Settings that resume a stored run in `out`. A state names its data by full paths, so those are replaced."""
    state = torch.load(stored / name / "state.pt", mmap=True)
    assert state["format"] == 1
    state["settings"] |= {"videos": str((stored / "videos").resolve()), "ckpt": str(ckpt.resolve())}
    torch.save(state, out / "state.pt")
    record = json.loads((stored / f"{name}.json").read_text())
    return {"out": out, "videos": (stored / "videos",), "ckpt": ckpt, **record["options"]}, record["losses"]


@pytest.mark.parametrize(
    ("name", "ckpt", "held_out"), [("paper", "best.pth", "0 images"), ("quick", "starter", "video2")]
)
def test_a_training_run_goes_on_as_it_would_have(stored, tmp_path, name, ckpt, held_out):
    """A resumed run does not read `ckpt` again, but takes on the starter's terms."""
    options, expected = moved_run(stored, name, tmp_path, Path(ckpt))
    with pytest.raises(InputError, match="--network unset, not paper"):
        train(Settings(**options, network="paper"))
    losses, lines = [], []
    best = train(Settings(**options), lambda step: losses.append(step.loss), lines.append)
    assert lines[0].endswith(f"Held out: {held_out}.")
    assert losses == pytest.approx(expected, abs=1e-3)
    assert checkpoint.load(best).non_commercial == (ckpt == "starter")


def blocks(stored, language, pages="*"):
    text = "".join(page.read_text(encoding="utf-8") for page in sorted(stored.glob(f"manual/{pages}.md")))
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(stored, pages="*"):
    lines = re.findall(r"(?:^|--no-python )(mam-.*)", "".join(blocks(stored, "sh", pages)), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def test_every_command_in_the_manual_is_still_understood(stored):
    found = commands(stored)
    assert (len(found), {name for name, *_ in found}) == (21, set(COMMANDS))
    for name, *arguments in found:
        typer.main.get_command(COMMANDS[name]).make_context(name, arguments)


@pytest.fixture
def users_folder(stored, toy, tmp_path, monkeypatch):
    """The working folder, with the files that the manual names."""
    shutil.copy(toy, tmp_path / "model.onnx")
    (tmp_path / "archive").mkdir()
    for name in ("clip.mov", "video.mp4", "archive/a.mp4"):
        write_video(tmp_path / name, balls(5))
    (tmp_path / "best.pth").symlink_to(stored / "best.pth")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_manuals_runs_on_files_work(stored, users_folder):
    for name, source, *arguments in commands(stored, "video"):
        if Path(source).exists():  # The others need a camera and a cluster.
            result = invoke(COMMANDS[name], source, *(word.replace(".plan", ".onnx") for word in arguments))
            assert result.exit_code == 0, result.output
    assert [len(read_video(users_folder / name)) for name in ("overlay.mp4", "subject.webm")] == [5, 5]
    assert len(list(users_folder.glob("masks/a/*.png"))) == 5


def test_the_manuals_python_works(stored, users_folder):
    frames = np.load(stored / "frames.npy")
    names = {"clip": frames[:4], "clips": np.stack([frames[:4]] * 2), "frames": frames}
    for code in (code for page in ("engine", "video", "README") for code in blocks(stored, "python", page)):
        exec(code.replace("model.plan", "model.onnx"), names)
    assert (names["maps"].shape, names["saliency"].shape) == ((2, 4, 64, 64), (720, 1280))
    assert (names["outcome"].status, len(read_video(users_folder / "subject.webm"))) == ("done", 5)
    with Engine("model.onnx") as engine:
        assert evaluate(find_videos(stored / "videos", "val"), from_engine(engine))["s_measure"] > 0.9


@pytest.mark.parametrize(("example", "lines"), [("camera", 5), ("gpu_tensors", 1)])
def test_the_examples_work(stored, users_folder, monkeypatch, capsys, example, lines):
    monkeypatch.setattr(sys, "argv", [example, "model.onnx", "video.mp4"])
    runpy.run_path(str(stored / "examples" / f"{example}.py"), run_name="__main__")
    assert len(capsys.readouterr().out.splitlines()) == lines
