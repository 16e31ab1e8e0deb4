"""Noticing, without the network, that something may have come into the picture outside the second look's window."""

import cv2
import numpy as np

from ..flow import flow_between, moved
from .views import FrameView, Window

SIDE = 64  # Of a square frame's thumbnail. Other frames' have about the same area.
SPOT = 5  # The side of the squares of a thumbnail's pixels in which the change is averaged.
# In DAVIS train, a pasted object of 100 pixels a side changes a spot by more grey levels than this in 97 cases of 100.
CHANGE = 40

_WEIGHTS = np.array([[1.0, 2, 2]])  # Chroma varies less than luma.


def thumbnail_of(view: FrameView) -> np.ndarray:
    shape = np.multiply(view.shape, SIDE / np.sqrt(np.prod(view.shape)))
    height, width = shape.clip(SIDE / 2, SIDE * 2).astype(int).tolist()
    # Reading every pixel would be slow, and reading one for each of the thumbnail's would be noisy.
    samples = view.luma_chroma(Window.whole(view.shape), (4 * height, 4 * width))
    return cv2.resize(samples, (width, height), interpolation=cv2.INTER_AREA)


def has_news(view: FrameView, known: np.ndarray, window: Window) -> bool:
    """Whether `view` shows something outside `window` that no motion of the `known` thumbnail explains."""
    now = thumbnail_of(view)
    change = cv2.transform(cv2.absdiff(now, moved(known, flow_between(now, known))), _WEIGHTS)
    change[window.scaled(view.shape, change.shape).slices] = 0
    return bool(cv2.blur(change, (SPOT, SPOT), borderType=cv2.BORDER_CONSTANT).max() > CHANGE)
