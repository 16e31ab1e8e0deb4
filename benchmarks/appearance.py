"""How a video's masks look: whether the outline is the label's, and whether it keeps still."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

TOLERANCE = 2  # Pixels between an outline and the label's.
_LEAST_SIDE = 64  # Of the pictures that the flow is found in. OpenCV fails on very small ones.


class Appearance(NamedTuple):
    """Of one frame. `area` is the label's share of it, and `change` is None without a map of the frame before."""

    boundary_f: float
    area: float
    change: float | None


def boundary_f(mask: np.ndarray, label: np.ndarray) -> float:
    """The harmonic mean of the precision and recall of the outline. Both arrays are boolean."""
    drawn, true = _outline(mask), _outline(label)
    if not (drawn.any() and true.any()):
        return float(drawn.any() == true.any())
    precision, recall = _share_near(drawn, true), _share_near(true, drawn)
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0


def _outline(mask: np.ndarray) -> np.ndarray:
    pixels = mask.astype(np.uint8)
    return pixels > cv2.erode(pixels, cv2.getStructuringElement(cv2.MORPH_RECT, (3, 3)))


def _share_near(outline: np.ndarray, other: np.ndarray) -> float:
    steps = np.arange(-TOLERANCE, TOLERANCE + 1)
    disc = np.hypot(steps, steps[:, None]) <= TOLERANCE
    return float(cv2.dilate(other.view(np.uint8), disc.view(np.uint8))[outline].mean())


def change(grey_map: np.ndarray, map_before: np.ndarray, frame: np.ndarray, frame_before: np.ndarray) -> float:
    """A map's mean distance from the one before, once that is moved along the optical flow. All are uint8 (H, W)."""
    height, width = frame.shape
    padding = (0, max(_LEAST_SIDE - height, 0)), (0, max(_LEAST_SIDE - width, 0))
    now, then = (np.pad(picture, padding, "edge") for picture in (frame, frame_before))
    finder = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    flow = finder.calc(now, then, None)[:height, :width]  # type: ignore[call-overload]
    rows, columns = np.indices((height, width), np.float32)
    moved = cv2.remap(
        map_before, columns + flow[..., 0], rows + flow[..., 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
    )
    return cv2.norm(grey_map, moved, cv2.NORM_L1) / 255 / moved.size


def video_figures(frames: Sequence[Appearance]) -> dict[str, float | None]:
    """Flicker is the mean change as a share of the object's mean area. Without either, it is None."""
    changes = [frame.change for frame in frames if frame.change is not None]
    area = np.mean([frame.area for frame in frames])
    return {
        "boundary_f": float(np.mean([frame.boundary_f for frame in frames])),
        "flicker": float(np.mean(changes) / area) if changes and area else None,
    }


def mean_figures(videos: Sequence[dict[str, float | None]]) -> dict[str, float | None]:
    """Each over the videos that have it."""
    known = {key: [value for video in videos if (value := video[key]) is not None] for key in videos[0]}
    return {key: float(np.mean(values)) if values else None for key, values in known.items()}
