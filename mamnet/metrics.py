"""S-measure, MAE and max F-measure as the paper's authors compute them, and our boundary F and temporal change.

Each function takes an optional boolean array `ignored` in the label's shape. Pixels where it is True count in no score.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from runtime.errors import InputError, require
from runtime.images import to_frame_size

from .datasets import Video

BOUNDARY_TOLERANCE = 2  # A predicted boundary pixel is correct if it lies within this many pixels of the label's.
_MIN_FLOW_SIZE = 64  # OpenCV's optical flow fails on very small images, so they are padded to this size.


@dataclass(frozen=True)
class Score:
    """The scores of one frame, or their average. `f_curve` is the F-measure (beta squared 0.3) at 256 thresholds."""

    s_measure: float
    mae: float
    f_curve: np.ndarray

    @property
    def max_f(self) -> float:
        return float(self.f_curve.max())

    def figures(self) -> dict[str, float]:
        return {"s_measure": self.s_measure, "mae": self.mae, "max_f": self.max_f}


def to_grey(saliency: np.ndarray) -> np.ndarray:
    """Convert a map in [0, 1] to uint8 by truncating, as the paper's authors do when they save a map."""
    return (saliency * 255).astype(np.uint8)


def as_scored(prediction: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize a map to a label's height and width, and convert it to uint8 if it holds floats in [0, 1]."""
    prediction = to_frame_size(prediction, shape)
    return prediction if prediction.dtype == np.uint8 else to_grey(prediction)


def s_measure(prediction: np.ndarray, label: np.ndarray, ignored: np.ndarray | None = None) -> float:
    """Return the S-measure as `score_frame` does, but faster. It is 1 if every pixel is ignored."""
    if ignored is not None and ignored.all():
        return 1.0
    return _s_measure(*_normalise(prediction, label, ignored), ignored)


def score_frame(prediction: np.ndarray, label: np.ndarray, ignored: np.ndarray | None = None) -> Score:
    """Score a float map in [0, 1], or a uint8 map, against a uint8 label that has a pixel which is not ignored."""
    sod = require("py_sod_metrics")
    saliency, truth = _normalise(prediction, label, ignored)
    f_measure = sod.FmeasureV2({"f": sod.FmeasureHandler(with_dynamic=True, with_adaptive=False, beta=0.3)})
    f_measure.step(saliency, truth, normalize=False)
    return Score(
        _s_measure(saliency, truth, ignored),
        float(sod.MAE().cal_mae(saliency, truth)),
        f_measure.get_results()["f"]["dynamic"],
    )


def _normalise(prediction: np.ndarray, label: np.ndarray, ignored: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the map, resized to the label and scaled to the range from 0 to 1, and the label as booleans.

    With `ignored`, each result is a single row of the pixels that are not ignored.
    """
    prediction = as_scored(prediction, label.shape)
    if ignored is not None:
        prediction, label = prediction[~ignored][None], label[~ignored][None]
    return require("py_sod_metrics").utils.prepare_data(prediction, label)


def _s_measure(saliency: np.ndarray, truth: np.ndarray, ignored: np.ndarray | None) -> float:
    """Return the S-measure of the results of `_normalise`."""
    metric = _s_measure_metric()
    if ignored is None or truth.all() or not truth.any():  # With a uniform label, the pixels' positions do not matter.
        return float(metric.cal_sm(saliency, truth))
    # The region term splits the frame at the objects' centroid, and weights each quadrant's SSIM by its pixel count.
    # PySODMetrics cannot leave pixels out of a quadrant, so the quadrants are formed here.
    rows, columns = np.nonzero(~ignored)
    is_below, is_right = (positions > positions[truth[0]].mean().round() for positions in (rows, columns))
    quadrants = [2 * is_below + is_right == number for number in range(4)]
    region = sum(metric.ssim(saliency[:, part], truth[:, part]) * part.mean() for part in quadrants)
    return max(float(metric.object(saliency, truth) + region) / 2, 0.0)


@functools.cache
def _s_measure_metric() -> Any:
    class SMeasure(require("py_sod_metrics").Smeasure):  # type: ignore[misc]
        def ssim(self, pred: np.ndarray, gt: np.ndarray) -> float:
            """Return 0 and not NaN for an empty quadrant, as an object centred on the last row or column has."""
            return super().ssim(pred, gt) if pred.size else 0.0

    return SMeasure()


def average(scores: Sequence[Score]) -> Score:
    """Return the mean of the scores. The authors' protocol averages each video's frames, and then the videos."""
    return Score(
        float(np.mean([score.s_measure for score in scores])),
        float(np.mean([score.mae for score in scores])),
        np.mean([score.f_curve for score in scores], axis=0),
    )


def scored_frames(video: Video) -> list[int]:
    """Return the indices of the labelled frames. As in the authors' protocol, a video's first and last are left out."""
    frames = video.labelled if video.still else video.labelled[1:-1]
    if not frames:
        raise InputError(
            f"The video {video.name} has {len(video.labelled)} labelled frames, and the first and last are not "
            "scored. Label at least three, or leave it out."
        )
    return frames


def boundary_f(mask: np.ndarray, label: np.ndarray, ignored: np.ndarray | None = None) -> float:
    """Return the harmonic mean of the precision and recall of the mask's boundary. All arrays are boolean."""
    predicted, true = _boundary(mask, ignored), _boundary(label, ignored)
    if not (predicted.any() and true.any()):
        return float(predicted.any() == true.any())
    precision, recall = _fraction_near(predicted, true), _fraction_near(true, predicted)
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0


def _boundary(mask: np.ndarray, ignored: np.ndarray | None) -> np.ndarray:
    """Return the foreground pixels that touch the background. An ignored pixel is neither of the two."""
    foreground, background = (mask, ~mask) if ignored is None else (mask & ~ignored, ~mask & ~ignored)
    return foreground & cv2.dilate(background.view(np.uint8), np.ones((3, 3), np.uint8)).view(bool)


def _fraction_near(boundary: np.ndarray, other: np.ndarray) -> float:
    """Return the fraction of the pixels of `boundary` that lie within the tolerance of the `other` boundary."""
    offsets = np.arange(-BOUNDARY_TOLERANCE, BOUNDARY_TOLERANCE + 1)
    disc = np.hypot(offsets, offsets[:, None]) <= BOUNDARY_TOLERANCE
    return float(cv2.dilate(other.view(np.uint8), disc.view(np.uint8))[boundary].mean())


def temporal_change(
    saliency: np.ndarray,
    previous: np.ndarray,
    frame: np.ndarray,
    previous_frame: np.ndarray,
    ignored: np.ndarray | None = None,
    previous_ignored: np.ndarray | None = None,
) -> float:
    """Return the mean absolute difference, from 0 to 1, between a map and the previous map warped by optical flow.

    The maps and the greyscale frames are all uint8 (height, width). Pixels that either frame ignores are left out.
    """
    height, width = frame.shape
    padding = (0, max(_MIN_FLOW_SIZE - height, 0)), (0, max(_MIN_FLOW_SIZE - width, 0))
    padded = [np.pad(image, padding, "edge") for image in (frame, previous_frame)]
    flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM).calc(*padded, None)[:height, :width]  # type: ignore[call-overload]
    rows, columns = np.indices((height, width), np.float32)
    source_x, source_y = columns + flow[..., 0], rows + flow[..., 1]

    def warp(image: np.ndarray) -> np.ndarray:
        return cv2.remap(image, source_x, source_y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)

    counted = np.ones(frame.shape, bool) if ignored is None else ~ignored
    if previous_ignored is not None:
        counted &= warp(previous_ignored * np.uint8(255)) == 0
    return cv2.mean(cv2.absdiff(saliency, warp(previous)), counted.view(np.uint8))[0] / 255
