"""Choosing the window of the second look. A box is a float array of left, top, right and bottom, in pixels."""

import cv2
import numpy as np

from .patch import Patch
from .views import Window

FAINTEST = -5.0  # The logit from which the first look's best guess is worth a second look.
SMALLEST = 0.01  # Of the largest object's area. A smaller speck does not widen the window.
MARGIN = 0.15  # Of the objects' box, on each side. Lite was trained on such crops.
LEAST_MARGIN = 0.015  # Of the frame. The first look cannot place an object more exactly.
LEAST_SIDE = 48  # Pixels. A smaller window holds too little to be recognised.
SHRINKING = 0.15  # For each frame: the share of its spare room that the window gives up.
PATIENCE = 32  # Frames for which the window stays on a tiny object that the first look has lost.
TINY = 0.02  # Of the frame's area, for the box of such an object.


def objects_box(patch: Patch) -> np.ndarray | None:
    """Around all that may be an object."""
    peak = float(patch.logits.max())
    if peak < FAINTEST:
        return None
    _, _, regions, _ = cv2.connectedComponentsWithStats((patch.logits > min(0, peak - 1)).view(np.uint8))
    areas = regions[1:, cv2.CC_STAT_AREA]
    return union(*(patch.in_frame(*region[:4]) for region in regions[1:][areas >= SMALLEST * areas.max()]))


def union(*boxes: np.ndarray | None) -> np.ndarray | None:
    found = np.array([box for box in boxes if box is not None])
    return np.concatenate([found[:, :2].min(0), found[:, 2:].max(0)]) if len(found) else None


def widened(box: np.ndarray, by: np.ndarray) -> np.ndarray:
    """`by` is for the left and right, and for the top and bottom."""
    return box + np.concatenate([-by, by])


class Follower:
    """The window through one shot. It grows at once, so that it cuts nothing off, and shrinks slowly."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self._shape, self._size = shape, np.array(shape[::-1])
        self._window: np.ndarray | None = None
        self._patience = 0

    def follow(self, box: np.ndarray | None, frames: int) -> Window:
        """The window for the next few `frames`, in which the objects stay within `box`."""
        if box is None:
            self._patience -= frames
            self._window = self._window if self._patience >= 0 else None
        else:
            extent = box[2:] - box[:2]
            self._patience = PATIENCE if extent.prod() < TINY * self._size.prod() else 0
            margin = np.maximum(MARGIN * extent, LEAST_MARGIN * self._size)
            needed = widened(box, np.maximum(margin, (LEAST_SIDE - extent) / 2))
            self._window = needed + (union(needed, self._window) - needed) * (1 - SHRINKING) ** frames
        return Window.whole(self._shape) if self._window is None else Window.covering(self._window, self._shape)
