"""Taking the old background out of the colours at an object's edge.

A pixel there is a mix of both. It is moved towards the object's colour nearby, away from the background's, and by no
more than the background's share in it can explain. This works on one plane at a time, in any colour space.
"""

from collections.abc import Mapping

import cv2
import numpy as np

from ..images import resize
from .screens import screen_colour, without_spill
from .views import FrameView, Window

CELLS = 270  # Along a side of the plane, in the coarse grid on which the two colours are estimated.
REACH = 7  # The side of the square of cells whose colours are averaged.
BLEED = 2  # Pixels by which the lens and subsampled chroma carry the background's colour past the edge.
LAST_RESORT = 1e-3  # The weight of a mixed cell beside a pure one. A thin strand has no pure ones.


def own_colours(
    view: FrameView, planes: list[np.ndarray], alphas: Mapping[tuple[int, ...], np.ndarray], is_rgb: bool
) -> list[np.ndarray]:
    """The uint8 `planes` of `view`, with the object's own colours at its edge. `alphas` go by shape."""
    rims = {shape: _Rim(alpha) for shape, alpha in alphas.items()}
    planes, alpha = [rims[plane.shape].cleaned(plane) for plane in planes], alphas[view.shape]
    screen = screen_colour(view, Window.whole(view.shape), alpha)
    return planes if screen is None else without_spill(planes, alpha, screen, is_rgb)


class _Rim:
    """The edge of a uint8 `alpha`, ready to clean the planes of that size."""

    def __init__(self, alpha: np.ndarray) -> None:
        cell = max(round(np.sqrt(alpha.size) / CELLS), 1)
        left, top, width, height = cv2.boundingRect(alpha)
        around = cell * REACH
        self._is_empty = not width
        self._box = np.s_[max(top - around, 0) : top + height + around, max(left - around, 0) : left + width + around]
        alpha = alpha[self._box]
        self._share = cv2.bitwise_not(cv2.erode(alpha, np.ones((2 * BLEED + 1, 2 * BLEED + 1), np.uint8)))
        self._grid = max(alpha.shape[0] // cell, 1), max(alpha.shape[1] // cell, 1)
        self._alpha = resize(alpha, *self._grid) / np.float32(255)
        self._front_weight, self._back_weight = _purity(self._alpha), _purity(1 - self._alpha)
        self._front_total = _sum(self._front_weight * self._alpha) + 1e-9
        self._back_total = _sum(self._back_weight) + 1e-9

    def cleaned(self, plane: np.ndarray) -> np.ndarray:
        """A copy of a uint8 plane, with the object's own colour at its edge."""
        if self._is_empty:
            return plane
        result, values = plane.copy(), plane[self._box]
        front, back = (resize(colour, *values.shape) for colour in self._colours(resize(values, *self._grid)))
        darkest = cv2.subtract(values, cv2.multiply(cv2.subtract(back, front), self._share, scale=1 / 255))
        brightest = cv2.add(values, cv2.multiply(cv2.subtract(front, back), self._share, scale=1 / 255))
        cv2.min(cv2.max(front, darkest), brightest, result[self._box])
        return result

    def _colours(self, cells: np.ndarray) -> list[np.ndarray]:
        """The object's and the background's, around each cell."""
        back = _sum(self._back_weight * cells) / self._back_total
        front = _sum(self._front_weight * (cells - (1 - self._alpha) * back)) / self._front_total
        return [cv2.convertScaleAbs(np.maximum(colour, 0)) for colour in (front, back)]


def _purity(share: np.ndarray) -> np.ndarray:
    """A cell's weight as a sample of one side, from that side's `share` in it and in its neighbours."""
    return np.square(np.square(cv2.erode(share, np.ones((3, 3), np.uint8)))) + LAST_RESORT * np.square(share)


def _sum(values: np.ndarray) -> np.ndarray:
    return cv2.blur(values, (REACH, REACH))
