"""Carrying a frame's logits over to the next along the optical flow, so that objects do not blink."""

import cv2
import numpy as np

from ..flow import flow_between, moved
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
    flow = flow_between(now, then)
    difference = cv2.transform(cv2.absdiff(now, moved(then, flow)), np.ones((1, 3)))
    mismatch = cv2.blur(difference, (3, 3))
    weight = resize(MEMORY * _match(mismatch, MISMATCH), *logits.shape)
    most = resize(LITTLE + 2 * SURE * _match(cv2.dilate(mismatch, _AROUND), CLOSE), *logits.shape)
    remembered = moved(before.patch.over(window, logits.shape), flow)
    return Found(found.view, Patch(window, logits + np.minimum(weight * (remembered - logits), most)))


def _match(mismatch: np.ndarray, limit: float) -> np.ndarray:
    """From 1 for no mismatch, down to 0 at the `limit`."""
    return np.maximum(1 - mismatch / np.float32(limit), 0)
