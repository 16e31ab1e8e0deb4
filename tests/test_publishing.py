"""An export or a build replaces its own earlier files, as a whole or not at all, and never anyone else's."""

import itertools
import json
import shutil
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from export import cross_check, pipeline
from export.build import build
from export.cli import build_main, export_main
from export.folder import NAMES, publishing
from export.options import Options
from export.report import OutputFile
from runtime import InputError
from runtime.spec import Spec

from .helpers import fails, snapshot
from .videos import seeded

SPEC = Spec(32, precision="int8")


def png(width):
    return cv2.imencode(".png", np.zeros((8, width), np.uint8))[1].tobytes()


def ours(name):
    report = json.dumps({"mam_vsod_report": 1, "engine": asdict(SPEC)}).encode()
    return {"model.json": report, "model.worst.png": png(128)}.get(name, b"graph" + SPEC.dumps().encode())


STRANGERS = [b"", b"mine", b'{"mam_vsod_scores": 1}', b"[" * 5000, b"on mam-vsod: notes", png(100)]
CONTENTS = st.sampled_from(["ours", "ours", "broken link", *STRANGERS])


def listing(folder):
    return {path.name: path.readlink() if path.is_symlink() else path.read_bytes() for path in folder.iterdir()}


def interrupt_rename(monkeypatch, number):
    """Press Ctrl-C right after the rename with this number."""
    rename, numbers = Path.replace, itertools.count()

    def interruptible(path, target):
        rename(path, target)
        if next(numbers) == number:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interruptible)


@seeded
@given(
    st.dictionaries(st.sampled_from([*NAMES, "notes.txt"]), CONTENTS),
    st.sets(st.sampled_from(NAMES), min_size=1),
    st.none() | st.integers(0, 11),
)
def test_publishing_is_all_or_nothing_and_spares_other_peoples_files(tmp_path, present, fresh, interrupted_at):
    folder = Path(tempfile.mkdtemp(dir=tmp_path))
    for name, content in present.items():
        if content == "broken link":
            (folder / name).symlink_to("nowhere")
        else:
            (folder / name).write_bytes(ours(name) if content == "ours" else content)
    own = {name for name in NAMES if present.get(name) == "ours"}
    if not own & {"model.json", "model.onnx", "model.pt2"}:  # By itself, the image could be anyone's.
        own.discard("model.worst.png")
    before, steps = listing(folder), []
    with pytest.MonkeyPatch.context() as patch, suppress(InputError, KeyboardInterrupt):
        interrupt_rename(patch, interrupted_at)
        with publishing(folder, fresh, overwrite=True) as staging:
            steps.append("started")
            for name in fresh:
                (staging / name).write_bytes(b"new")
        steps.append("published")

    assert ("started" in steps) == (not fresh & (present.keys() - own))
    assert "published" in steps or "started" not in steps or interrupted_at is not None
    others = {name: content for name, content in before.items() if name not in own}
    assert listing(folder) == (others | dict.fromkeys(fresh, b"new") if "published" in steps else before)


@pytest.mark.parametrize("interrupted_at", [None, *range(6)])
def test_a_plan_that_gets_no_successor_is_renamed_or_else_nothing_changes(tmp_path, monkeypatch, interrupted_at):
    for name in ("model.plan", "model.previous.plan", "model.onnx"):
        (tmp_path / name).write_bytes(name.encode() + ours(name))
    before = listing(tmp_path)
    interrupt_rename(monkeypatch, interrupted_at)
    with suppress(KeyboardInterrupt), publishing(tmp_path, ["model.onnx", "model.plan"]) as staging:
        (staging / "model.onnx").write_bytes(b"new")
    published = {"model.onnx": b"new", "model.previous.plan": before["model.plan"]}
    assert listing(tmp_path) == (published if interrupted_at is None else before)


def test_a_file_that_appears_during_the_work_is_kept(tmp_path):
    with pytest.raises(InputError, match="not written by"), publishing(tmp_path, ["model.onnx"]) as staging:
        (staging / "model.onnx").write_bytes(b"new")
        (tmp_path / "model.onnx").write_bytes(b"mine")
    assert listing(tmp_path) == {"model.onnx": b"mine"}


def test_a_second_export_into_a_folder_is_told_of_the_first(tmp_path):
    with publishing(tmp_path, []):
        assert "Another run is writing" in fails(export_main, "--backend", "onnx", "--out", tmp_path)


@pytest.mark.parametrize(
    "content", [b'mam-vsod:{"format":1,"size":64}', b'mam-vsod:{"format":99}', b'mam-vsod:{"format":2,"si\0\0\0']
)
def test_our_files_are_replaced_whatever_their_release_or_damage(tmp_path, content):
    (tmp_path / "model.onnx").write_bytes(content)
    with publishing(tmp_path, ["model.onnx"]) as staging:
        (staging / "model.onnx").write_bytes(b"new")
    assert listing(tmp_path) == {"model.onnx": b"new"}


def test_every_file_of_a_real_export_is_known_as_ours(exported, data_set, tmp_path):
    folder = exported(int8=True, calib=[data_set / "video0", data_set / "video1"], tolerance=1, backend="auto")
    for path in folder.iterdir():
        (tmp_path / path.name).hardlink_to(path)
    with publishing(tmp_path, [], overwrite=True):
        pass
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("model.onnx", []),
        ("model.json", []),
        ("model.plan", []),
        ("model.failed", []),
        ("model.failed/model.onnx", []),
        ("model.failed/reproduce.sh", []),
        ("model.pt2", ["--backend", "torch"]),
        ("model.trt.onnx", ["--int8", "--calib", "x"]),
    ],
)
def test_an_export_refuses_before_its_work(tmp_path, monkeypatch, name, arguments):
    monkeypatch.setattr(pipeline, "find_builder", lambda *_: "a builder")
    monkeypatch.setattr(pipeline, "load_model", lambda *_: pytest.fail("the work began"))
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(b"mine")
    assert f"{name.partition('/')[0]} was not written by" in fails(export_main, "--out", tmp_path, *arguments)
    assert snapshot(tmp_path) == {Path(name): b"mine"}


@pytest.mark.parametrize(("name", "backend"), [("model.plan", "onnx"), ("model.pt2", "onnx"), ("model.onnx", "torch")])
def test_an_engine_is_not_removed_without_a_replacement_unless_asked(tmp_path, monkeypatch, name, backend):
    def stop(*_):
        raise InputError("The work began.")

    monkeypatch.setattr(pipeline, "load_model", stop)
    (tmp_path / name).write_bytes(ours(name))
    arguments = ["--backend", backend, "--out", tmp_path]
    assert f"would remove {tmp_path / name}" in fails(export_main, *arguments)
    assert "The work began" in fails(export_main, *arguments, "--overwrite")
    assert listing(tmp_path) == {name: ours(name)}


def test_the_worst_frames_image_replaces_no_file_unasked(tmp_path):
    (tmp_path / "a.png").write_bytes(b"mine")
    arguments = ["--int8", "--calib", "x", "--backend", "onnx", "--out", tmp_path, "--worst-frames", tmp_path / "a.png"]
    assert "a.png exists. Add --overwrite" in fails(export_main, *arguments)
    assert listing(tmp_path) == {"a.png": b"mine"}


def test_another_tools_plan_is_kept_and_named_as_out_of_date(small_ckpt, toy, tmp_path, monkeypatch):
    def write_toy(model, builder, staging, reporter):
        return [OutputFile(tmp_path / "model.onnx", Path(shutil.copy(toy, staging)))], None

    monkeypatch.setattr(pipeline, "_export_onnx", write_toy)
    (tmp_path / "model.plan").write_bytes(b"ftrt")
    for _ in range(2):
        said = []
        pipeline.export_model(Options(small_ckpt, tmp_path, size=32, backend="onnx"), said.append)
        assert "model.plan is from another tool" in said[-1]
    assert (tmp_path / "model.plan").read_bytes() == b"ftrt"


@pytest.mark.parametrize("name", ["a.engine", "a.failed/model.plan"])
def test_a_build_refuses_before_its_work(toy, tmp_path, monkeypatch, name):
    monkeypatch.setattr("export.build.find_builder", lambda *_: pytest.fail("the work began"))
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(b"mine")
    assert "was not written by" in fails(build_main, toy, "-o", tmp_path / "a.engine")
    assert snapshot(tmp_path) == {Path(name): b"mine"}


def test_a_build_replaces_its_own_plan(toy, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    (tmp_path / "a.plan").write_bytes(ours("a.plan"))
    assert build(toy, tmp_path / "a.plan", ["sm89"], "cpu").details["bytes"] == (tmp_path / "a.plan").stat().st_size


def test_only_our_own_reproduction_folder_is_replaced_or_cleared(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(cross_check, "run_polygraphy", lambda *_: "it was not started")
    folder, case = tmp_path / "model.failed", cross_check.Case({"clips": np.zeros(1)}, {"saliency": np.zeros(1)})
    for _ in range(2):
        assert "To reproduce it" in cross_check.ask_polygraphy(toy, toy, SPEC, None, case, folder)
    cross_check.clear_reproduction(folder)
    assert not folder.exists()

    folder.mkdir()
    for name in ("reproduce.sh", "model.onnx"):
        (folder / name).write_bytes(b"mine")
    cross_check.clear_reproduction(folder)
    assert "not written by" in cross_check.ask_polygraphy(toy, toy, SPEC, None, case, folder)
    assert list(snapshot(folder).values()) == [b"mine"] * 2
