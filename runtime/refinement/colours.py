"""Removing the old background's colour from a cut-out: edge decontamination, chroma keying and spill suppression.

A pixel at the edge of a matte mixes the foreground's colour with the background's, which shows as a fringe on a new
background. Decontamination moves such a pixel towards the nearby foreground colour, but no further than the fraction of
background in the pixel can explain. It works on one plane at a time, in any colour space.

An even, vivid green or blue background is called a screen, and gets two more steps. The network's matte covers narrow
gaps, such as those between fingers, so chroma keying makes the screen's colour transparent there. The screen also casts
a tint on the foreground, called spill, which is subtracted near the edge.
"""

from collections.abc import Mapping

import cv2
import numpy as np

from ..images import resize
from ..views import FrameView, Region

# Decontamination estimates the object's and the background's colour on a coarse grid of cells.
GRID_SIDE = 270  # A plane is divided into about GRID_SIDE x GRID_SIDE square cells.
WINDOW_CELLS = 7  # The side of the window in which colours are averaged.
BLEED = 2  # The lens and chroma subsampling carry the background's colour this many pixels past the edge.
MIXED_WEIGHT = 1e-3  # The weight of a half-transparent cell as a colour sample. A thin strand has no other cells.

# Detecting and keying a screen. Saturation is the distance of a colour's chroma from grey.
MIN_SATURATION = 60  # A deep blue sky or sea reaches this too.
MIN_COVERAGE = 0.9  # The fraction of the background that must have the screen's colour.
# The key goes from transparent to opaque between these distances from the screen's colour, as fractions of
# the screen's saturation.
KEY_START, KEY_END = 0.2, 0.5
GAP_WIDTH = 1.5  # The network may not see a gap that is narrower than this many of its pixels.
# A screen-coloured patch of the foreground that is wider than a gap is taken for clothing. Nothing is keyed out in a
# square around it whose side is this many gap widths, so that the clothing gets no holes.
CLOTHES_WINDOW = 7
_SAMPLE_SHAPE = (48, 48)
_KEY_WEIGHTS = np.array([[0.5, 1, 1]])  # Luma counts less, because a screen is never lit evenly.

# Spill is measured on another grid.
SPILL_GRID_SIDE = 480  # The number of cells along the frame's longer side.
SPILL_DEPTH_CELLS = 4  # Spill is removed this far into the object.
SPILL_WINDOW_CELLS = 27  # The side of the window in which the foreground's natural tint is measured.


def decontaminate(
    view: FrameView, planes: list[np.ndarray], alphas: Mapping[tuple[int, ...], np.ndarray], is_rgb: bool
) -> list[np.ndarray]:
    """Return the uint8 `planes` of `view`, with the background's colour removed from the foreground's edge.

    The planes are G, B and R if `is_rgb`, and otherwise Y, Cb and Cr. `alphas` has a uint8 matte for each plane shape.
    """
    cleaners = {shape: _EdgeCleaner(alpha) for shape, alpha in alphas.items()}
    planes = [cleaners[plane.shape].clean(plane) for plane in planes]
    alpha = alphas[view.shape]
    screen = screen_colour(view, Region.whole(view.shape), alpha)
    return planes if screen is None else _remove_spill(planes, alpha, screen, is_rgb)


class _EdgeCleaner:
    """Decontaminates planes of one size. It computes once whatever depends only on their uint8 `alpha`."""

    def __init__(self, alpha: np.ndarray) -> None:
        cell_size = max(round(np.sqrt(alpha.size) / GRID_SIDE), 1)
        left, top, width, height = cv2.boundingRect(alpha)
        margin = cell_size * WINDOW_CELLS
        self._is_empty = not width
        self._box = np.s_[max(top - margin, 0) : top + height + margin, max(left - margin, 0) : left + width + margin]
        alpha = alpha[self._box]
        self._background_fraction = cv2.bitwise_not(cv2.erode(alpha, _square(2 * BLEED + 1)))
        self._grid = max(alpha.shape[0] // cell_size, 1), max(alpha.shape[1] // cell_size, 1)
        self._alpha = resize(alpha, *self._grid) / np.float32(255)
        self._foreground_weight = _sample_weights(self._alpha)
        self._background_weight = _sample_weights(1 - self._alpha)
        self._foreground_total = _local_mean(self._foreground_weight * self._alpha) + 1e-9
        self._background_total = _local_mean(self._background_weight) + 1e-9

    def clean(self, plane: np.ndarray) -> np.ndarray:
        """Return a uint8 plane with the background's colour removed from the edge. `plane` is not changed."""
        if self._is_empty:
            return plane
        values = plane[self._box]
        estimates = self._estimate_colours(resize(values, *self._grid))
        foreground, background = (resize(colour, *values.shape) for colour in estimates)
        fraction = self._background_fraction
        darkest = cv2.subtract(values, cv2.multiply(cv2.subtract(background, foreground), fraction, scale=1 / 255))
        brightest = cv2.add(values, cv2.multiply(cv2.subtract(foreground, background), fraction, scale=1 / 255))
        result = plane.copy()
        cv2.min(cv2.max(foreground, darkest), brightest, result[self._box])
        return result

    def _estimate_colours(self, cells: np.ndarray) -> list[np.ndarray]:
        """Return the foreground's and the background's mean value around each cell."""
        background = _local_mean(self._background_weight * cells) / self._background_total
        unmixed = cells - (1 - self._alpha) * background
        foreground = _local_mean(self._foreground_weight * unmixed) / self._foreground_total
        return [cv2.convertScaleAbs(np.maximum(colour, 0)) for colour in (foreground, background)]


def _sample_weights(coverage: np.ndarray) -> np.ndarray:
    """Weigh each cell as a colour sample of one layer, given how much of each cell that layer covers.

    The layer is the foreground or the background. A cell counts fully only if it and its neighbours are fully covered.
    """
    return np.square(np.square(cv2.erode(coverage, _square(3)))) + MIXED_WEIGHT * np.square(coverage)


def _local_mean(values: np.ndarray) -> np.ndarray:
    return cv2.blur(values, (WINDOW_CELLS, WINDOW_CELLS))


def _square(side: int) -> np.ndarray:
    return np.ones((side, side), np.uint8)


def screen_colour(view: FrameView, region: Region, alpha: np.ndarray) -> np.ndarray | None:
    """Return the background's Y, Cr and Cb in `region`, whose uint8 matte is `alpha`, or None if it is no screen."""
    background = view.luma_chroma(region, _SAMPLE_SHAPE)[resize(alpha, *_SAMPLE_SHAPE) < 128]
    if not len(background):
        return None
    colour = np.median(background, 0)
    is_green_or_blue = colour[1] < 128 and _saturation(colour) >= MIN_SATURATION
    return colour if is_green_or_blue and (_key(background[None], colour) < 128).mean() >= MIN_COVERAGE else None


def chroma_key(colours: np.ndarray, screen: np.ndarray, certainty: np.ndarray, stride: float) -> np.ndarray:
    """Return the highest alpha that each pixel's colour allows. `stride` is a network pixel's size in these pixels.

    `certainty` is 255 where the network's logit is so high that the pixel is foreground whatever its colour. Clothes
    may have the screen's colour too, so there only isolated thin lines of that colour are keyed out, as gaps.
    """
    key = _key(colours, screen)
    gap_width = 2 * round(GAP_WIDTH * stride / 2) + 1
    clothes = cv2.erode(certainty * (key < 255), _square(gap_width))
    near_clothes = cv2.dilate(clothes, _square(CLOTHES_WINDOW * gap_width))
    return cv2.max(key, cv2.min(certainty, near_clothes))


def _key(colours: np.ndarray, screen: np.ndarray) -> np.ndarray:
    """Return a uint8 mask that is 0 where `colours` match the screen, and 255 where they clearly do not."""
    distances = np.abs(np.arange(256)[:, None] - screen) * _KEY_WEIGHTS
    distance = cv2.transform(cv2.LUT(colours, distances[:, None].astype(np.uint8)), np.ones((1, 3)))
    ramp = np.interp(np.arange(256) / _saturation(screen), (KEY_START, KEY_END), (0, 255))
    return cv2.LUT(distance, ramp.astype(np.uint8))


def _saturation(colour: np.ndarray) -> float:
    return float(np.linalg.norm(colour[1:] - 128))


def _remove_spill(planes: list[np.ndarray], alpha: np.ndarray, screen: np.ndarray, is_rgb: bool) -> list[np.ndarray]:
    """Subtract the screen's tint near the object's edge. A luma plane is left as it is."""
    if is_rgb:
        colour = cv2.cvtColor(screen.astype(np.uint8)[None, None], cv2.COLOR_YCrCb2RGB)[0, 0, [1, 2, 0]]  # G, B, R
        grey = colour.mean()
        luma, tinted = [], planes
    else:
        colour = screen[[2, 1]]  # Cb, Cr
        grey = 128
        luma, tinted = planes[:1], planes[1:]
    tint = colour - grey
    # Project each pixel's offset from grey onto the tint, scaled so that the screen itself gives 255.
    projection = tint / (tint @ tint)
    tint_amount = cv2.transform(cv2.merge(tinted), np.append(projection, -grey * projection.sum())[None] * 255)
    spill = _spill(tint_amount, alpha)
    return luma + [cv2.addWeighted(plane, 1, spill, -part / 255, 0) for plane, part in zip(tinted, tint, strict=True)]


def _spill(tint_amount: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Return how much of each pixel's uint8 `tint_amount` is spill.

    That is the excess over the tint that the foreground has further in, and it counts only near the edge.
    """
    cell_size = max(max(alpha.shape) / SPILL_GRID_SIDE, 2)
    grid = [max(round(side / cell_size), 1) for side in alpha.shape]
    interior = cv2.erode(resize(alpha, *grid), _square(2 * SPILL_DEPTH_CELLS + 1))
    weight = (interior == 255).astype(np.float32)
    window = (SPILL_WINDOW_CELLS, SPILL_WINDOW_CELLS)
    natural_tint = cv2.blur(resize(tint_amount, *grid) * weight, window) / (cv2.blur(weight, window) + 1e-3)
    excess = cv2.subtract(tint_amount, resize(cv2.convertScaleAbs(natural_tint), *tint_amount.shape))
    return cv2.multiply(excess, resize(cv2.blur(255 - interior, (3, 3)), *tint_amount.shape), scale=1 / 255)
