"""Real DAVIS frames, from a checkpoint to maps on the CPU, with the plans for a GPU built beside them."""

import json

import numpy as np
import pytest

from export.plan_check import reference_engine
from runtime.images import resize
from runtime.video.stills.reader import read_still

from .helpers import SHARED, needs_shared, reference

pytest.importorskip("tensorrt_rtx")
pytestmark = needs_shared


def worst_error(folder, ckpt, videos):
    """The largest mean error of a frame's map against the reference network, over a clip of each video."""
    errors = []
    with reference_engine(folder / "model.onnx") as engine:
        size = engine.spec.size
        for video in videos:
            frames = [read_still(path) for path in sorted((video / "Imgs").iterdir())[:4]]
            expected = reference(ckpt, np.stack([resize(frame, size, size) for frame in frames])[None])[0]
            for saliency, small in zip(engine.stream(frames), expected, strict=True):
                errors.append(np.abs(saliency - resize(small, 480, 854)).mean())
    return max(errors)


def assert_plan_has(folder, precision, convolutions):
    """At least so many in that precision, unless the builder logs none."""
    report = json.loads((folder / "model.json").read_text())
    assert (folder / "model.plan").stat().st_size > 1e6
    counts = report["files"]["model.plan"]["convolutions"]
    assert report["engine"]["precision"] == precision
    assert not counts or counts[precision] >= convolutions


def test_resnet101_in_fp16(exported, golden_ckpt):
    folder = exported(ckpt=golden_ckpt(1), size=288, fp16=True, backend="tensorrt")
    assert worst_error(folder, golden_ckpt(1), [SHARED / "davis-val/dog"]) < 1e-3
    assert_plan_has(folder, "fp16", 104)  # The encoder's.


def test_int8_calibrated_on_other_videos(exported, small_ckpt):
    calibration = sorted((SHARED / "davis-train").glob("*/Imgs"))[:4]
    folder = exported(ckpt=small_ckpt, int8=True, calib=calibration, tolerance=1, backend="tensorrt")
    assert 0 < worst_error(folder, small_ckpt, sorted((SHARED / "davis-val").iterdir())) < 0.03
    assert_plan_has(folder, "int8", 20)
