"""Carrying a frame's logits over to the next along the optical flow, so that objects do not blink."""

import cv2
import numpy as np

from ..images import resize
from .patch import SURE, Found, Patch

SIDE = 144  # Of the pictures between which the flow is found.
MEMORY = 0.7  # The most that the frame before may count for.
MISMATCH = 80.0  # Grey levels. Where the two frames differ by this much along the flow, it counts for nothing.
# Where the flow is wrong, a few pixels may match by chance, and would keep a ghost of the object. So a logit rises by
# more than a little only if everything around it matches closely.
LITTLE = 2.0
CLOSE = 20.0  # Grey levels.

_AROUND = np.ones((15, 15), np.uint8)


def steadied(found: Found, before: Found) -> Found:
    """The frame before counts only where its picture matches this one. So a moving object leaves no ghost."""
    window, logits = found.patch.window, found.patch.logits
    now, then = (frame.view.luma_chroma(window, (SIDE, SIDE)) for frame in (found, before))
    flow = _flow(cv2.extractChannel(now, 0), cv2.extractChannel(then, 0))
    difference = cv2.transform(cv2.absdiff(now, _moved(then, flow)), np.ones((1, 3)))
    mismatch = cv2.blur(difference, (3, 3))
    weight = resize(MEMORY * _match(mismatch, MISMATCH), *logits.shape)
    most = resize(LITTLE + 2 * SURE * _match(cv2.dilate(mismatch, _AROUND), CLOSE), *logits.shape)
    remembered = _moved(before.patch.over(window, logits.shape), flow)
    return Found(found.view, Patch(window, logits + np.minimum(weight * (remembered - logits), most)))


def _match(mismatch: np.ndarray, limit: float) -> np.ndarray:
    """From 1 for no mismatch, down to 0 at the `limit`."""
    return np.maximum(1 - mismatch / np.float32(limit), 0)


def _flow(now: np.ndarray, then: np.ndarray) -> np.ndarray:
    """(SIDE, SIDE, 2): for each pixel of `now`, how far across and down it lay in `then`."""
    finder = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    finder.setFinestScale(0)
    finder.setGradientDescentIterations(6)  # Half the preset's, which steadies nearly as well.
    return finder.calc(now, then, None)  # type: ignore[call-overload]


def _moved(picture: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """`picture` has any size."""
    height, width = picture.shape[:2]
    across, down = (resize(part, height, width) for part in cv2.split(flow))
    across = across * (width / SIDE) + np.arange(width, dtype=np.float32)
    down = down * (height / SIDE) + np.arange(height, dtype=np.float32)[:, None]
    return cv2.remap(picture, across, down, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
