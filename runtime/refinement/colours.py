"""Removing the old background's colour from an object: edge decontamination, and chroma keying for green screens.

A pixel at the edge is a mix of object and background. Decontamination moves it towards the object's colour nearby, by
no more than the background's share in it can explain. It works on one plane at a time, in any colour space.

An even, vivid green or blue background is called a screen. Its colour is keyed out of gaps that the network has filled,
and its spill, the tint that it casts on the object, is removed near the edge.
"""

from collections.abc import Mapping

import cv2
import numpy as np

from ..images import resize
from .regions import FrameView, Region

# Decontamination estimates the object's and the background's colour on a coarse grid of cells.
GRID_SIDE = 270  # The number of cells along a side of the plane.
WINDOW_CELLS = 7  # The side of the window in which colours are averaged.
BLEED = 2  # The lens and chroma subsampling carry the background's colour this many pixels past the edge.
MIXED_WEIGHT = 1e-3  # The weight of a mixed cell relative to a pure one. A thin strand has only mixed cells.

# Detecting and keying a screen. Saturation is the distance of a colour's chroma from grey.
MIN_SATURATION = 60  # A deep blue sky or sea reaches this too.
MIN_COVERAGE = 0.9  # The share of the background that must have the screen's colour.
# The key goes from transparent to opaque between these distances from that colour, as shares of its saturation.
KEY_START, KEY_END = 0.2, 0.5
GAP_WIDTH = 1.5  # In the network's pixels. It may not see a narrower gap.
CLOTHES_WINDOW = 7  # In gap widths. Within a window of this side around screen-coloured clothes, nothing is keyed out.
_SAMPLE_SHAPE = (48, 48)
_KEY_WEIGHTS = np.array([[0.5, 1, 1]])  # Luma counts less, because a screen is never lit evenly.

# Spill is measured on another grid.
SPILL_GRID_SIDE = 480  # The number of cells along the frame's longer side.
SPILL_DEPTH_CELLS = 4  # Spill is removed this far into the object.
SPILL_WINDOW_CELLS = 27  # The side of the window in which the object's own tint is measured.


def decontaminate(
    view: FrameView, planes: list[np.ndarray], alphas: Mapping[tuple[int, ...], np.ndarray], is_rgb: bool
) -> list[np.ndarray]:
    """Give the uint8 `planes` of `view` with the object's own colours at its edge.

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
        self._back_share = cv2.bitwise_not(cv2.erode(alpha, _square(2 * BLEED + 1)))
        self._grid = max(alpha.shape[0] // cell_size, 1), max(alpha.shape[1] // cell_size, 1)
        self._alpha = resize(alpha, *self._grid) / np.float32(255)
        self._front_weight = _purity(self._alpha)
        self._back_weight = _purity(1 - self._alpha)
        self._front_total = _local_mean(self._front_weight * self._alpha) + 1e-9
        self._back_total = _local_mean(self._back_weight) + 1e-9

    def clean(self, plane: np.ndarray) -> np.ndarray:
        """Give a uint8 plane with the object's own colour at its edge. `plane` is not changed."""
        if self._is_empty:
            return plane
        values = plane[self._box]
        front, back = (resize(colour, *values.shape) for colour in self._estimate_colours(resize(values, *self._grid)))
        darkest = cv2.subtract(values, cv2.multiply(cv2.subtract(back, front), self._back_share, scale=1 / 255))
        brightest = cv2.add(values, cv2.multiply(cv2.subtract(front, back), self._back_share, scale=1 / 255))
        result = plane.copy()
        cv2.min(cv2.max(front, darkest), brightest, result[self._box])
        return result

    def _estimate_colours(self, cells: np.ndarray) -> list[np.ndarray]:
        """Give the object's and the background's value around each cell."""
        back = _local_mean(self._back_weight * cells) / self._back_total
        front = _local_mean(self._front_weight * (cells - (1 - self._alpha) * back)) / self._front_total
        return [cv2.convertScaleAbs(np.maximum(colour, 0)) for colour in (front, back)]


def _purity(share: np.ndarray) -> np.ndarray:
    """Each cell's weight as a sample of the object or the background, from that side's `share` in it and around it."""
    return np.square(np.square(cv2.erode(share, _square(3)))) + MIXED_WEIGHT * np.square(share)


def _local_mean(values: np.ndarray) -> np.ndarray:
    return cv2.blur(values, (WINDOW_CELLS, WINDOW_CELLS))


def _square(side: int) -> np.ndarray:
    return np.ones((side, side), np.uint8)


def screen_colour(view: FrameView, region: Region, alpha: np.ndarray) -> np.ndarray | None:
    """The Y, Cr and Cb of the background in `region`, whose uint8 matte is `alpha`. None if it is not a screen."""
    background = view.luma_chroma(region, _SAMPLE_SHAPE)[resize(alpha, *_SAMPLE_SHAPE) < 128]
    if not len(background):
        return None
    colour = np.median(background, 0)
    is_green_or_blue = colour[1] < 128 and _saturation(colour) >= MIN_SATURATION
    return colour if is_green_or_blue and (_key(background[None], colour) < 128).mean() >= MIN_COVERAGE else None


def chroma_key(colours: np.ndarray, screen: np.ndarray, certainty: np.ndarray, stride: float) -> np.ndarray:
    """The highest alpha that each pixel's colour allows. `stride` is the size of a network pixel in these pixels.

    Clothes may have the screen's colour too. So where the network has a `certainty` of 255, only isolated lines of that
    colour are keyed out. Those are gaps that are too narrow for the network to see.
    """
    key = _key(colours, screen)
    gap_width = 2 * round(GAP_WIDTH * stride / 2) + 1
    clothes = cv2.erode(certainty * (key < 255), _square(gap_width))
    near_clothes = cv2.dilate(clothes, _square(CLOTHES_WINDOW * gap_width))
    return cv2.max(key, cv2.min(certainty, near_clothes))


def _key(colours: np.ndarray, screen: np.ndarray) -> np.ndarray:
    """uint8 (H, W) for `colours` (H, W, 3): 0 where they are the screen's, and 255 where they are clearly not."""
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
    share = cv2.transform(cv2.merge(tinted), np.append(projection, -grey * projection.sum())[None] * 255)
    spill = _spill(share, alpha)
    return luma + [cv2.addWeighted(plane, 1, spill, -part / 255, 0) for plane, part in zip(tinted, tint, strict=True)]


def _spill(share: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """The part of each pixel's uint8 `share` of the tint that is near the edge and exceeds the object's own tint."""
    cell_size = max(max(alpha.shape) / SPILL_GRID_SIDE, 2)
    grid = [max(round(side / cell_size), 1) for side in alpha.shape]
    interior = cv2.erode(resize(alpha, *grid), _square(2 * SPILL_DEPTH_CELLS + 1))
    weight = (interior == 255).astype(np.float32)
    window = (SPILL_WINDOW_CELLS, SPILL_WINDOW_CELLS)
    own_tint = cv2.blur(resize(share, *grid) * weight, window) / (cv2.blur(weight, window) + 1e-3)
    excess = cv2.subtract(share, resize(cv2.convertScaleAbs(own_tint), *share.shape))
    return cv2.multiply(excess, resize(cv2.blur(255 - interior, (3, 3)), *share.shape), scale=1 / 255)
