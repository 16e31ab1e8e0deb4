"""Real DAVIS frames, from a checkpoint to maps on the CPU's default path, with GPU plans built beside them."""

import json

import cv2
import numpy as np
import pytest

from runtime import Engine
from runtime.images import resize

from .helpers import SHARED, needs_shared, reference

pytest.importorskip("tensorrt_rtx")
pytestmark = needs_shared


def worst_error(folder, ckpt, videos):
    """The largest mean error of a frame's map against the reference network, over a clip of each video."""
    errors = []
    with Engine(folder / "model.onnx", "cpu") as engine:
        size = engine.spec.size
        for video in videos:
            paths = sorted((video / "Imgs").iterdir())[:4]
            frames = [cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2RGB) for path in paths]
            expected = reference(ckpt, np.stack([resize(frame, size, size) for frame in frames])[None])[0]
            for saliency, small in zip(engine.stream(frames), expected, strict=True):
                errors.append(np.abs(saliency - resize(small, 480, 854)).mean())
    return max(errors)


def convolutions_in_plan(folder):
    """How many the build log shows in each precision."""
    plan = json.loads((folder / "model.json").read_text())["files"]["model.plan"]
    assert (folder / "model.plan").stat().st_size == plan["bytes"]
    if not plan["built_by"].startswith("tensorrt_rtx"):
        pytest.skip("only TensorRT-RTX logs its layers")
    return plan["convolutions"]


def test_resnet101_in_fp16(exported, golden_ckpt):
    folder = exported(ckpt=golden_ckpt(1), size=288, fp16=True, backend="tensorrt")
    assert worst_error(folder, golden_ckpt(1), [SHARED / "davis-val/dog"]) < 1e-3
    assert convolutions_in_plan(folder) == {"fp16": 136}


def test_int8_calibrated_on_other_videos(exported, small_ckpt):
    calibration = sorted((SHARED / "davis-train").glob("*/Imgs"))[:4]
    folder = exported(ckpt=small_ckpt, int8=True, calib=calibration, tolerance=1, backend="tensorrt")
    assert 0 < worst_error(folder, small_ckpt, sorted((SHARED / "davis-val").iterdir())) < 0.03
    assert convolutions_in_plan(folder)["int8"] >= 20  # A ResNet-18 has 20.
