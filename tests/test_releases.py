"""Files that earlier releases wrote still open, and give the same results.

test_manual.py runs those releases' manuals, and test_batch.py resumes their output folders.
"""

import inspect
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from export.cli import export_main
from export.report import find_checkpoint
from mamnet import checkpoint
from mamnet.training.loop import train
from mamnet.training.recipe import Settings
from runtime import Engine, InputError
from runtime.backends.openvino import library as openvino
from runtime.spec import FORMAT, Spec, read_spec

from .helpers import invoke, reference
from .releases import VERSIONS, unpacked

OLDEST_TORCH = "2.14"  # This version wrote the .pt2 files.
ENGINE_FORMATS = {"0.1.0": 1, "0.2.0": 3}
STATE_FORMATS = {"0.1.0": 1, "0.2.0": 2}

PAPER_ENGINES = [
    ("fp32/model.onnx", "onnxruntime"),
    ("fp32/model.onnx", "openvino"),
    ("fp16/model.onnx", "onnxruntime"),
    ("fp16/model.onnx", "openvino"),
    ("stream/model.onnx", None),
    ("shared/model.onnx", None),
    ("int8/model.onnx", None),
    ("int8/model.trt.onnx", None),
    ("torch/model.pt2", None),
]
LITE_ENGINES = [("lite-clip/model.onnx", "onnxruntime"), ("lite-stream/model.onnx", None)]


@pytest.fixture
def stored(once, version):
    return unpacked(once, version)


def sampled(maps):
    """The pixels that make.py stored."""
    return maps[:, ::7, ::7]


@pytest.mark.parametrize(
    ("version", "name", "library"),
    [(version, *engine) for version in VERSIONS for engine in PAPER_ENGINES]
    + [("0.2.0", *engine) for engine in LITE_ENGINES],
)
def test_an_engine_gives_the_same_maps(stored, name, library):
    if (library == "openvino" and not openvino.installed()) or (".pt2" in name and torch.__version__ < OLDEST_TORCH):
        pytest.skip("needs OpenVINO, or a later PyTorch")
    frames = np.load(stored / "frames.npy")
    expected = dict(np.load(stored / f"{name}.npz"))
    metadata = json.loads(str(expected.pop("spec")))
    with Engine(stored / name, "cpu", library=library) as engine:
        assert {field: getattr(engine.spec, field) for field in metadata} == metadata
        results = {"clip": engine(frames[:4]), "stream": np.stack(list(engine.stream(frames)))}
        if engine.spec.motion:
            results["motion"] = engine.motion(frames[:4])
    assert results.keys() == expected.keys()
    for call, maps in results.items():
        error = np.abs(sampled(maps) - expected[call])
        assert expected[call].std() > 0.03
        if "int8" in name:  # On another CPU, a value may round to the neighbouring INT8 step.
            assert error.mean() < 2e-3
        else:
            assert error.max() < 1e-4


@pytest.mark.parametrize(
    ("version", "ckpt", "engine"),
    [("0.1.0", "best.pth", "fp32"), ("0.2.0", "best.pth", "fp32"), ("0.2.0", "lite.pth", "lite-clip")],
)
def test_a_checkpoint_gives_the_maps_of_the_engine_that_was_made_from_it(stored, ckpt, engine):
    (maps,) = reference(stored / ckpt, np.load(stored / "frames.npy")[None, :4])
    error = np.abs(sampled(maps) - np.load(stored / engine / "model.onnx.npz")["clip"])
    assert error.max() < (1e-4 if engine == "fp32" else 1e-2)  # Lite's engine has its weights rounded to FP16.


@pytest.mark.parametrize("version", VERSIONS)
def test_a_report_still_describes_another_tools_plan(stored, version, tmp_path):
    shutil.copy(stored / "fp32/model.json", tmp_path)
    (tmp_path / "model.engine").write_bytes(b"ftrt")
    from_report, from_onnx = read_spec(tmp_path / "model.engine"), read_spec(stored / "fp32/model.onnx")
    assert from_onnx.format == ENGINE_FORMATS[version]
    for field in inspect.signature(Spec).parameters.keys() - {"format"}:
        assert getattr(from_report, field) == getattr(from_onnx, field), field


@pytest.mark.parametrize("version", VERSIONS)
def test_an_engines_checkpoint_is_still_found(stored, tmp_path, monkeypatch):
    """0.1.0 wrote the checkpoint's path into model.json. 0.2.0 wrote it into the cache, so we update it there."""
    cache = shutil.copytree(stored / "cache", tmp_path / "cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    for entry in cache.glob("mam-vsod/checkpoints-v1/*"):
        entry.write_text(str(stored / Path(entry.read_text()).name))
    engine = stored / "fp32/model.onnx"
    assert find_checkpoint(engine, read_spec(engine)).samefile(stored / "best.pth")


@pytest.mark.parametrize(("version", "int8"), [("0.1.0", True), ("0.2.0", False)])
def test_an_export_replaces_an_earlier_one_beside_earlier_caches(once, stored, tmp_path, monkeypatch, int8):
    """INT8 is slow, so only one export uses it. That one finds the cached ranges of every release."""
    for release in VERSIONS:
        shutil.copytree(unpacked(once, release) / "cache", tmp_path / "cache", dirs_exist_ok=True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    out = shutil.copytree(stored / "int8", tmp_path / "int8")
    precision = ["--int8", "--calib", stored / "videos", "--tolerance", 1] if int8 else []
    result = invoke(
        export_main, "--ckpt", stored / "best.pth", "--size", 64, "--backend", "onnx", "--out", out, *precision
    )
    assert result.exit_code == 0, result.output
    assert (out / "model.trt.onnx").exists() == int8
    with Engine(out / "model.onnx", "cpu") as new, Engine(stored / "fp32/model.onnx", "cpu") as exact:
        assert (new.spec.format, new.spec.weights) == (FORMAT, exact.spec.weights)
        clip = np.load(stored / "frames.npy")[:4]
        assert np.abs(new(clip) - exact(clip)).mean() < 0.02


@pytest.mark.parametrize(
    ("version", "name", "ckpt", "held_out"),
    [
        ("0.1.0", "paper", "best.pth", "0 images"),
        ("0.1.0", "quick", "starter", "video2"),
        ("0.2.0", "quick", "starter", "video2"),
        ("0.2.0", "lite", "lite.pth", "video2"),
    ],
)
def test_a_training_run_resumes_with_the_same_losses(stored, version, tmp_path, monkeypatch, name, ckpt, held_out):
    """A resumed run does not read `ckpt` again, but it inherits the starter's non-commercial terms."""
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)  # Train in FP32 even on a CPU with bfloat16.
    videos, ckpt = stored / "videos", Path(ckpt)
    shutil.copytree(stored / name, tmp_path, ignore=shutil.ignore_patterns("state.pt"), dirs_exist_ok=True)
    state = torch.load(stored / name / "state.pt", mmap=True)
    assert state["format"] == STATE_FORMATS[version]
    state["settings"] |= {"videos": str(videos.resolve()), "ckpt": str(ckpt.resolve())}  # These are absolute paths.
    torch.save(state, tmp_path / "state.pt")
    record = json.loads((stored / f"{name}.json").read_text())
    options = {"out": tmp_path, "videos": (videos,), "ckpt": ckpt, **record["options"]}

    with pytest.raises(InputError, match="--network unset, not paper"):
        train(Settings(**options, network="paper"))
    losses, lines = [], []
    best = train(Settings(**options), lambda step: losses.append(step.loss), lines.append)
    assert lines[0].endswith(f"Held out: {held_out}.")
    assert losses == pytest.approx(record["losses"], abs=1e-3)
    assert checkpoint.load(best).non_commercial == (ckpt.name == "starter")
