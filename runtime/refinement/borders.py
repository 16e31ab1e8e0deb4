"""Making sure that the window of a second look cuts through no object."""

import cv2
import numpy as np

from .patch import SURE, Patch
from .views import Window

CORE = 0.12  # Of the window, on each side. The objects that were followed reach further in than this.
FADE = 0.04  # Of the window, on each side. What is faint fades out over this distance.


def contained(patch: Patch, shape: tuple[int, ...]) -> Patch | None:
    """The patch, falling to nothing wherever its border lies within the frame. None if its objects cross that border.

    What only peeks in from outside was not chosen by the first look, and is removed.
    """
    depth = _depth(patch, shape)
    logits, solid = patch.logits, patch.logits > 0
    at_border = solid & (depth < FADE / 2)
    if at_border.any():
        _, regions = cv2.connectedComponents(solid.view(np.uint8))
        cut_off = np.isin(regions, regions[at_border])
        if (cut_off & (depth > CORE)).any():
            return None
        logits = np.where(cv2.dilate(cut_off.view(np.uint8), np.ones((7, 7), np.uint8)), np.float32(-SURE), logits)
    return Patch(patch.window, np.minimum(logits, (depth * (2 / FADE) - 1) * SURE))


def _depth(patch: Patch, shape: tuple[int, ...]) -> np.ndarray:
    """Each logit's distance from the nearest side that is not the frame's own, as a share of the window."""
    left, top, right, bottom = np.equal(patch.window, Window.whole(shape)).tolist()
    down, across = (np.linspace(0, 1, count, dtype=np.float32) for count in patch.logits.shape)
    return np.minimum.outer(np.minimum(down + top, 1 - down + bottom), np.minimum(across + left, 1 - across + right))
