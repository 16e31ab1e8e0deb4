"""What docs/other-tools.md shows, as far as a CPU can run it."""

import json
import re
import shlex
import shutil

import cv2
import numpy as np
import pytest

from runtime import Engine
from runtime.backends.openvino import library as openvino
from runtime.spec import Spec

from .helpers import ROOT, python, write_toy_engine
from .videos import balls, write_video

PAGE = (ROOT / "docs/other-tools.md").read_text(encoding="utf-8")
OPENVINO, DATA_LOADER = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)

needs_openvino = pytest.mark.skipif(not openvino.installed(), reason="needs OpenVINO")


@pytest.fixture
def folder(tmp_path):
    write_video(tmp_path / "video.mp4", balls(4))
    return tmp_path


@needs_openvino
def test_openvino_gives_the_engines_maps_and_loads_no_telemetry(exported, folder):
    shutil.copy(exported(motion=True, max_batch=2) / "model.onnx", folder)
    (folder / "openvino_telemetry.py").write_text("import os; os._exit(9)")
    result = python(OPENVINO + "np.savez('out.npz', frames=frames, maps=maps)", cwd=folder)
    assert result.returncode == 0, result.stderr
    saved = np.load(folder / "out.npz")
    with Engine(folder / "model.onnx", "cpu", library="onnxruntime") as engine:
        np.testing.assert_allclose(saved["maps"], list(engine.stream(saved["frames"])), atol=1e-4)


@needs_openvino
def test_the_check_catches_an_overflow(folder):
    write_toy_engine(folder / "model.onnx", gain=3e36)
    assert "The network overflowed" in python(OPENVINO, cwd=folder).stderr.splitlines()[-1]


def test_polygraphy_runs_on_a_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("POLYGRAPHY_AUTOINSTALL_DEPS", "0")
    write_toy_engine(tmp_path / "model.onnx", size=288)
    np.array([cv2.resize(frame, (288, 288)) for frame in balls(4)]).tofile(tmp_path / "clips.bin")
    (tmp_path / "clips.py").write_text(DATA_LOADER)
    (command,) = re.findall(r"^polygraphy (.* --onnxrt .*)", PAGE, re.MULTILINE)
    result = python("from polygraphy.tools import main; sys.exit(main())", *shlex.split(command), cwd=tmp_path)
    assert result.returncode == 0, result.stdout
    assert "check is valid" in result.stdout


def test_tritons_configuration_has_the_engines_tensors():
    listed = re.findall(r'name: "(\w+)" data_type: TYPE_(\w+) dims: (\[.*\])', PAGE)
    assert {name: (kind, tuple(json.loads(dims))) for name, kind, dims in listed} == {
        name: ({"uint8": "UINT8", "float32": "FP32"}[tensor.dtype], tensor.at(1))
        for name, tensor in (Spec().inputs | Spec().outputs).items()
    }
