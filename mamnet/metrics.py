"""S-measure, MAE and max F-measure by the authors' protocol."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from runtime.errors import InputError, require
from runtime.resizing import to_frame_size

from .datasets import Video


@dataclass(frozen=True)
class Score:
    """Of a frame, or averaged. `f_curve` holds the F-measure (beta squared 0.3) at 256 thresholds."""

    s_measure: float
    mae: float
    f_curve: np.ndarray

    @property
    def max_f(self) -> float:
        return float(self.f_curve.max())

    def figures(self) -> dict[str, float]:
        return {"s_measure": self.s_measure, "mae": self.mae, "max_f": self.max_f}


def to_grey(saliency: np.ndarray) -> np.ndarray:
    """A map as the authors save it. The conversion truncates."""
    return (saliency * 255).astype(np.uint8)


def as_scored(prediction: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A float map in [0, 1], or a uint8 one, as uint8 at a label's height and width."""
    prediction = to_frame_size(prediction, shape)
    return prediction if prediction.dtype == np.uint8 else to_grey(prediction)


def _prepare(prediction: np.ndarray, label: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return require("py_sod_metrics").utils.prepare_data(as_scored(prediction, label.shape), label)


def s_measure(prediction: np.ndarray, label: np.ndarray) -> float:
    return _s_measure(*_prepare(prediction, label))


def _s_measure(scaled: np.ndarray, truth: np.ndarray) -> float:
    return float(_structure_measure().cal_sm(scaled, truth))


@functools.cache
def _structure_measure() -> Any:
    class Structure(require("py_sod_metrics").Smeasure):  # type: ignore[misc]
        def ssim(self, pred: np.ndarray, gt: np.ndarray) -> float:
            """An object centred on the last row or column leaves a quadrant empty. It weighs nothing, but gives NaN."""
            return super().ssim(pred, gt) if pred.size else 0.0

    return Structure()


def score_frame(prediction: np.ndarray, label: np.ndarray) -> Score:
    """Score a float map in [0, 1], or a uint8 one, against a uint8 label. It is resized to the label."""
    sod = require("py_sod_metrics")
    scaled, truth = _prepare(prediction, label)
    f_measure = sod.FmeasureV2({"f": sod.FmeasureHandler(with_dynamic=True, with_adaptive=False, beta=0.3)})
    f_measure.step(scaled, truth, normalize=False)
    return Score(
        _s_measure(scaled, truth),
        float(sod.MAE().cal_mae(scaled, truth)),
        f_measure.get_results()["f"]["dynamic"],
    )


def average(scores: Sequence[Score]) -> Score:
    """Use it on each video's frames, then on the videos."""
    return Score(
        float(np.mean([score.s_measure for score in scores])),
        float(np.mean([score.mae for score in scores])),
        np.mean([score.f_curve for score in scores], axis=0),
    )


def scored_frames(video: Video) -> list[int]:
    """The labelled frames, without a video's first and last."""
    frames = video.labelled if video.still else video.labelled[1:-1]
    if not frames:
        raise InputError(
            f"The video {video.name} has {len(video.labelled)} labelled frames, and the first and last are not "
            "scored. Label at least three, or leave it out."
        )
    return frames
