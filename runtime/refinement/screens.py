"""A green or blue screen: keying it out of gaps that the network has filled, and its tint out of soft edges."""

import cv2
import numpy as np

from ..images import resize
from .views import FrameView, Window

VIVID = 60  # The least distance of a screen's chroma from grey. A deep blue sky or sea reaches it too.
EVEN = 0.9  # The share of the background that must have the screen's colour.
SAME, OTHER = 0.2, 0.5  # The distances from that colour, as shares of its vividness, at which the key starts and ends.
NARROW = 1.5  # In the network's pixels: the width below which it may not see a gap.
NEAR = 7  # In those widths: the side of the square around clothes of the screen's colour in which lines stay too.
CELLS = 480  # Along the frame's longer side, in the grid on which the tint is measured.
SPILL = 4  # Cells. The screen's tint is removed this far into the object.
AROUND = 27  # The side of the square of cells in which the object's own tint is measured.

_SAMPLES = (48, 48)
_WEIGHTS = np.array([[0.5, 1, 1]])  # Luma counts less, as a screen is never lit evenly.


def screen_colour(view: FrameView, window: Window, opacity: np.ndarray) -> np.ndarray | None:
    """The Y, Cr and Cb of the background in `window`, of which `opacity` is uint8. None if it is no screen."""
    background = view.luma_chroma(window, _SAMPLES)[resize(opacity, *_SAMPLES) < 128]
    if not len(background):
        return None
    colour = np.median(background, 0)
    is_green_or_blue = colour[1] < 128 and _vividness(colour) >= VIVID
    return colour if is_green_or_blue and (_key(background[None], colour) < 128).mean() >= EVEN else None


def keyed(colours: np.ndarray, screen: np.ndarray, certainty: np.ndarray, logit_size: float) -> np.ndarray:
    """The most opacity that each pixel's colour allows. One of the network's pixels is `logit_size` of these wide.

    Clothes may have the screen's colour too. So where the network has a `certainty` of 255, only lone lines of that
    colour are keyed out, which are gaps too narrow for it to see.
    """
    key, side = _key(colours, screen), 2 * round(NARROW * logit_size / 2) + 1
    worn = cv2.erode(certainty * (key < 255), np.ones((side, side), np.uint8))
    near_worn = cv2.dilate(worn, np.ones((NEAR * side, NEAR * side), np.uint8))
    return cv2.max(key, cv2.min(certainty, near_worn))


def _key(colours: np.ndarray, screen: np.ndarray) -> np.ndarray:
    """uint8 (H, W) for `colours` (H, W, 3): 0 where they are the screen's, and 255 where they are clearly not."""
    distances = np.abs(np.arange(256)[:, None] - screen) * _WEIGHTS
    distance = cv2.transform(cv2.LUT(colours, distances[:, None].astype(np.uint8)), np.ones((1, 3)))
    ramp = np.interp(np.arange(256) / _vividness(screen), (SAME, OTHER), (0, 255))
    return cv2.LUT(distance, ramp.astype(np.uint8))


def without_spill(planes: list[np.ndarray], opacity: np.ndarray, screen: np.ndarray, is_rgb: bool) -> list[np.ndarray]:
    """G, B and R, or Y, Cb and Cr, with no tint of the `screen` near the object's edge."""
    if is_rgb:
        colour = cv2.cvtColor(screen.astype(np.uint8)[None, None], cv2.COLOR_YCrCb2RGB)[0, 0, [1, 2, 0]]
        coloured, grey = cv2.merge(planes), colour.mean()
    else:
        colour, coloured, grey = screen[[2, 1]], cv2.merge(planes[1:]), 128
    tint = colour - grey
    per_level = tint / (tint @ tint)
    share = cv2.transform(coloured, np.append(per_level, -grey * per_level.sum())[None] * 255)
    share = _spilt(share, opacity)
    cleaned = [
        cv2.addWeighted(plane, 1, share, -part / 255, 0) for plane, part in zip(cv2.split(coloured), tint, strict=True)
    ]
    return cleaned if is_rgb else [planes[0], *cleaned]


def _spilt(share: np.ndarray, opacity: np.ndarray) -> np.ndarray:
    """Of each pixel's uint8 `share` of the screen's tint, what is near the edge and more than the object has within."""
    cell = max(max(opacity.shape) / CELLS, 2)
    grid = [max(round(side / cell), 1) for side in opacity.shape]
    within = cv2.erode(resize(opacity, *grid), np.ones((2 * SPILL + 1, 2 * SPILL + 1), np.uint8))
    weight, around = (within == 255).astype(np.float32), (AROUND, AROUND)
    own = cv2.blur(resize(share, *grid) * weight, around) / (cv2.blur(weight, around) + 1e-3)
    excess = cv2.subtract(share, resize(cv2.convertScaleAbs(own), *share.shape))
    return cv2.multiply(excess, resize(cv2.blur(255 - within, (3, 3)), *share.shape), scale=1 / 255)


def _vividness(colour: np.ndarray) -> float:
    return float(np.linalg.norm(colour[1:] - 128))
