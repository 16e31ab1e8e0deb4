"""S-measure, MAE and max F-measure as the paper's authors compute them, and our boundary F and temporal change."""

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
_MIN_FLOW_SIDE = 64  # OpenCV's optical flow fails on very small images, so they are padded to this size.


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
    """Convert a map in [0, 1] to uint8 by truncating, as the authors do when they save it."""
    return (saliency * 255).astype(np.uint8)


def as_scored(prediction: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize a map to a label's height and width, and convert it to uint8 if it holds floats in [0, 1]."""
    prediction = to_frame_size(prediction, shape)
    return prediction if prediction.dtype == np.uint8 else to_grey(prediction)


def s_measure(prediction: np.ndarray, label: np.ndarray) -> float:
    """Return only the S-measure of `score_frame`, which is faster."""
    return float(_s_measure_metric().cal_sm(*_normalise(prediction, label)))


def score_frame(prediction: np.ndarray, label: np.ndarray) -> Score:
    """Score a float map in [0, 1], or a uint8 one, against a uint8 label. The map is resized to the label."""
    sod = require("py_sod_metrics")
    saliency, truth = _normalise(prediction, label)
    f_measure = sod.FmeasureV2({"f": sod.FmeasureHandler(with_dynamic=True, with_adaptive=False, beta=0.3)})
    f_measure.step(saliency, truth, normalize=False)
    return Score(
        float(_s_measure_metric().cal_sm(saliency, truth)),
        float(sod.MAE().cal_mae(saliency, truth)),
        f_measure.get_results()["f"]["dynamic"],
    )


def _normalise(prediction: np.ndarray, label: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the map stretched to the range from 0 to 1, and the label as booleans."""
    return require("py_sod_metrics").utils.prepare_data(as_scored(prediction, label.shape), label)


@functools.cache
def _s_measure_metric() -> Any:
    class SMeasure(require("py_sod_metrics").Smeasure):  # type: ignore[misc]
        def ssim(self, pred: np.ndarray, gt: np.ndarray) -> float:
            """Avoid a NaN for the empty quadrant of an object centred on the last row or column. Its weight is zero."""
            return super().ssim(pred, gt) if pred.size else 0.0

    return SMeasure()


def average(scores: Sequence[Score]) -> Score:
    """The authors' protocol averages the frames of each video first, and then the videos."""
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


def boundary_f(mask: np.ndarray, label: np.ndarray) -> float:
    """Return the harmonic mean of the precision and recall of the mask's boundary. Both arrays are boolean."""
    predicted, true = _boundary(mask), _boundary(label)
    if not (predicted.any() and true.any()):
        return float(predicted.any() == true.any())
    precision, recall = _fraction_near(predicted, true), _fraction_near(true, predicted)
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0


def _boundary(mask: np.ndarray) -> np.ndarray:
    pixels = mask.astype(np.uint8)
    return pixels > cv2.erode(pixels, cv2.getStructuringElement(cv2.MORPH_RECT, (3, 3)))


def _fraction_near(boundary: np.ndarray, other: np.ndarray) -> float:
    offsets = np.arange(-BOUNDARY_TOLERANCE, BOUNDARY_TOLERANCE + 1)
    disc = np.hypot(offsets, offsets[:, None]) <= BOUNDARY_TOLERANCE
    return float(cv2.dilate(other.view(np.uint8), disc.view(np.uint8))[boundary].mean())


def temporal_change(saliency: np.ndarray, previous: np.ndarray, frame: np.ndarray, previous_frame: np.ndarray) -> float:
    """Return the mean absolute difference, from 0 to 1, between a map and the previous map warped by optical flow.

    The maps and the greyscale frames are all uint8 (H, W).
    """
    height, width = frame.shape
    padding = (0, max(_MIN_FLOW_SIDE - height, 0)), (0, max(_MIN_FLOW_SIDE - width, 0))
    padded = [np.pad(image, padding, "edge") for image in (frame, previous_frame)]
    flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM).calc(*padded, None)[:height, :width]  # type: ignore[call-overload]
    rows, columns = np.indices((height, width), np.float32)
    source_x, source_y = columns + flow[..., 0], rows + flow[..., 1]
    warped = cv2.remap(previous, source_x, source_y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return cv2.norm(saliency, warped, cv2.NORM_L1) / 255 / warped.size
