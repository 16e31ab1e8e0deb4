"""The commands and programs in today's manual, and in those of earlier releases, still work.

Commands that take minutes (export, training and benchmarks) are only parsed here, and test_project.py runs the
README's. A toy engine stands in for model.onnx and model.plan.
"""

import inspect
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import create_autospec

import numpy as np
import pytest
import torch

from benchmarks.accuracy import evaluate, from_engine
from export import pipeline
from mamnet.datasets import find_videos
from runtime import Engine

from .helpers import COMMANDS, ROOT, ball, invoke, write_image
from .releases import VERSIONS, unpacked
from .videos import balls, read_video, write_video

MANUALS = [*VERSIONS, "today"]
COMMAND_COUNTS = {"0.1.0": 21, "0.2.0": 36}

# What the manual shows outside its import lines: in its text, or as a method.
SHOWN_IN_THE_TEXT = [
    *(f"runtime:Engine.{name}" for name in ("__call__", "live", "motion", "predict", "stream", "stream_motion")),
    "runtime:Live.push",
    "benchmarks.accuracy:evaluate",
    "benchmarks.accuracy:from_engine",
    "benchmarks.baselines:seeded_paper_network",
    "benchmarks.speed:benchmark",
    "export.build:build",
    "mamnet.checkpoint:load",
    "mamnet.datasets:find_videos",
    "mamnet.pretrained:save_lite",
    "mamnet.pretrained:save_starter",
    "mamnet.training.loop:train",
    "mamnet.training.recipe:Settings",
]


def todays_pages():
    return [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def pages_of(once, manual):
    return todays_pages() if manual == "today" else sorted(unpacked(once, manual).glob("manual/*.md"))


def code_blocks(pages, language):
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands_in(pages):
    """Each of our commands as a tuple of words, also from within a pipeline or after torchrun."""
    script = "".join(code_blocks(pages, "sh")).replace("\\\n", " ")
    lines = re.findall(r"(?:^|--no-python |\| )(mam-[^|\n]*)", script, re.MULTILINE)
    return [tuple(shlex.split(line, comments=True)) for line in lines]


@pytest.mark.parametrize("manual", MANUALS)
def test_every_command_is_understood(once, manual):
    commands = commands_in(pages_of(once, manual))
    assert {name for name, *_ in commands} == set(COMMANDS)
    assert manual == "today" or len(commands) == COMMAND_COUNTS[manual]
    for name, *arguments in commands:
        resolve_name(COMMANDS[name]).parse(arguments)


@pytest.fixture
def users_folder(toy, tmp_path, monkeypatch):
    """The working folder, with the files that the manuals name."""
    shutil.copy(toy, tmp_path / "model.onnx")
    (tmp_path / "archive").mkdir()
    for name in ("video.mp4", "talk.mp4", "archive/a.mp4"):
        write_video(tmp_path / name, balls(5))
    write_video(tmp_path / "clip.mov", balls(5), pts=[0, 30_000, 60_000, 60_040, 60_080])  # Long enough for --start 60.
    write_image(tmp_path / "photos/a.jpg", ball()[0])
    monkeypatch.chdir(tmp_path)
    return tmp_path


def with_toy_engine(arguments):
    return [re.sub(r"\S*model\.(plan|onnx)$", "model.onnx", word) for word in arguments]


@pytest.mark.parametrize("manual", MANUALS)
def test_mam_run_works_as_shown(once, manual, users_folder):
    runs = [arguments for name, *arguments in commands_in(pages_of(once, manual)) if name == "mam-run"]
    for source, *arguments in runs:
        if source in ("-", "camera:0") or "--ray" in arguments:  # These need a pipe, a camera or a cluster.
            continue
        assert Path(source).exists(), f"Add {source} to the fixture."
        result = invoke(resolve_name(COMMANDS["mam-run"]), source, *with_toy_engine(arguments), "--overwrite")
        assert result.exit_code == 0, (source, arguments, result.output)
    assert [len(read_video(users_folder / name)) for name in ("overlay.mp4", "subject.webm")] == [5, 5]
    assert len(list(users_folder.glob("masks/a/*.png"))) == 5


def test_mam_eval_works_as_shown(once, users_folder):
    """The manuals share most of these commands, so each runs only once."""
    stored = unpacked(once, VERSIONS[-1])
    Path("best.pth").symlink_to(stored / "best.pth")
    video = shutil.copytree(stored / "videos/video0", Path("DAVIS/video0"))
    shutil.copytree(video / "GT_object_level", "maps/video0")
    commands = {command for manual in MANUALS for command in commands_in(pages_of(once, manual))}
    evaluations = [arguments for name, *arguments in sorted(commands) if name == "mam-eval"]
    assert len(evaluations) >= 4
    for arguments in evaluations:
        result = invoke(resolve_name(COMMANDS["mam-eval"]), *with_toy_engine(arguments), "--size", 64)
        assert (result.exit_code, "MAE" in result.stdout) == (0, True), (arguments, result.output)


@pytest.mark.parametrize("manual", MANUALS)
def test_the_python_works_as_shown(once, manual, users_folder, data_set, monkeypatch):
    """test_other_tools.py runs the page about other tools, which uses none of our code."""
    monkeypatch.setattr(pipeline, "export_model", create_autospec(pipeline.export_model))  # It checks the arguments.
    pages = [page for page in pages_of(once, manual) if page.stem != "other-tools"]
    frames = np.stack([ball(3 * t, 64, 64)[0] for t in range(6)])
    given = {"clip": frames[:4], "clips": np.stack([frames[:4]] * 2), "frames": frames}
    given |= {"frame": frames[0], "photo": frames[0], "torch": torch}
    results = {}
    with Engine("model.onnx") as engine:
        for page in pages:
            for code in code_blocks([page], "python"):
                names = given | {"engine": engine}
                exec(code.replace("model.plan", "model.onnx"), names)
                results[page.stem] = results.get(page.stem, {}) | names
        assert evaluate(find_videos(data_set, "val"), from_engine(engine))["s_measure"] > 0.9
    assert results["README"]["saliency"].shape == (720, 1280)
    assert results["engine"]["maps"].shape == (2, 4, 64, 64)
    assert results["video"]["outcome"].status == "done"
    assert len(read_video(users_folder / "subject.webm")) == 5


@pytest.mark.parametrize(
    ("version", "example", "lines"),
    [
        ("0.1.0", "camera", 5),
        ("0.1.0", "gpu_tensors", 1),
        ("0.2.0", "camera", 5),
        ("0.2.0", "gpu_tensors", 7),
        ("0.2.0", "async_cameras", 5),
    ],
)
def test_the_examples_of_earlier_releases_work(once, users_folder, monkeypatch, capsys, version, example, lines):
    monkeypatch.setattr(sys, "argv", [example, "model.onnx", "video.mp4"])
    runpy.run_path(str(unpacked(once, version) / "examples" / f"{example}.py"), run_name="__main__")
    assert len(capsys.readouterr().out.splitlines()) == lines


def imported_in_the_manual():
    code = "".join(code_blocks(todays_pages(), "python"))
    imports = re.findall(r"^from ((?:runtime|mamnet|calibration|export|benchmarks)\S*) import (.*)", code, re.MULTILINE)
    return {f"{module}:{name}" for module, names in imports for name in names.split(", ")}


@pytest.mark.parametrize("name", sorted(imported_in_the_manual() | set(SHOWN_IN_THE_TEXT)))
def test_a_public_callable_explains_each_argument(name):
    shown = resolve_name(name)
    docstring = inspect.getdoc(shown) or ""
    if inspect.isclass(shown):  # A class may explain them in its own docstring or in that of __init__.
        docstring += f"\n{inspect.getdoc(shown.__init__)}"
    explained = re.findall(r"^\s+\**(\w+): \S", docstring.partition("Args:")[2], re.MULTILINE)
    assert not inspect.signature(shown).parameters.keys() - {"self", *explained}
