"""From a patch to a full-size map whose edges follow the picture.

The network places an edge to within a few of its own pixels. On either side of that band lie colours that are surely
the object's and surely the background's. Where those two differ clearly, a pixel of the band is as opaque as its
colour is near the object's. Elsewhere the network's edge stands.
"""

from typing import NamedTuple

import cv2
import numpy as np

from ..images import resize
from .following import widened
from .patch import Found, Patch, to_map
from .screens import keyed, screen_colour
from .views import Window

SMOOTHING = 0.6  # Of the logits, in their own pixels. It takes out the pattern of the network's last layer.
RANGE = 8.0  # Logits from minus this to plus this are stored in 8 bits. The map is 0 or 255 beyond them.
CERTAIN = 7.5  # The logit from which a pixel is the object's, though it has a screen's colour.
FAINTEST = -6.0  # The logit of an opacity of 1 in 255.
CELLS = 192  # Along a side of the window, in the coarse grid on which colours are compared.
SMALLEST_CELL = 1.5  # Pixels.
BAND = 1.0  # Cells on either side of the network's edge in which colours may overrule it fully.
REACH = 9  # The side of the square of cells whose colours are compared.
FEWEST = 4  # Sure cells of each side in that square, for full trust.
NOISE = (6.0, 2.0, 2.0)  # Grey levels that luma and chroma vary by in any case.
DOUBTFUL, CLEAR = 8.0, 40.0  # The squared distance of the two colours in standard deviations, from no trust to full.
TOLERANCE = 0.15  # A colour that is this near to one of the two, as a share of their distance, counts as pure.

_LOGITS = np.linspace(-RANGE, RANGE, 256)
_OPACITY = np.rint(255 * to_map(_LOGITS)).astype(np.uint8)
_CERTAINTY = np.interp(_LOGITS, (CERTAIN - 1, CERTAIN), (0, 255)).astype(np.uint8)
# The first table drops faint opacities, which make no edge. The second picks the greys that a blurred edge has.
_STEEP = np.interp(range(256), (64, 191), (0, 255)).astype(np.uint8)
_NEAR_HALF = np.interp(range(256), (16, 56, 199, 239), (0, 255, 255, 0)).astype(np.uint8)
_NEIGHBOURS = np.ones((3, 3), np.uint8)
_ROW = 1024  # cv2.remap takes fewer than 32,768 places a row, so the band's pixels are laid out in rows of this many.


def fit_edges(found: Found) -> np.ndarray:
    """uint8 (H, W), where 255 is the object."""
    view, patch = found
    result = np.zeros(view.shape, np.uint8)
    patch = Patch(patch.window, cv2.GaussianBlur(patch.logits, (0, 0), SMOOTHING))
    cell = max(np.sqrt(np.prod(patch.window.shape)) / CELLS, SMALLEST_CELL)
    occupied = cv2.boundingRect((patch.logits > FAINTEST).view(np.uint8))
    if not any(occupied):
        return result
    box = widened(patch.in_frame(*occupied), np.full(2, cell * (REACH / 2 + BAND)))
    window = Window.covering(box, view.shape)
    grid = max(round(window.shape[0] / cell), 1), max(round(window.shape[1] / cell), 1)
    levels, colours = _enlarged(patch, window), view.luma_chroma(window, window.shape)
    opacity = cv2.LUT(levels, _OPACITY)
    if (screen := screen_colour(view, window, opacity)) is not None:
        logit_size = np.sqrt(np.prod(patch.window.shape) / patch.logits.size)
        cv2.min(opacity, keyed(colours, screen, cv2.LUT(levels, _CERTAINTY), logit_size), opacity)
    if rules := _colour_rules(resize(colours, *grid), resize(opacity, *grid)):
        _apply(rules, colours, opacity)
    result[window.slices] = opacity
    return result


def _enlarged(patch: Patch, window: Window) -> np.ndarray:
    """The logit of each pixel of `window`, as a uint8 index into `_LOGITS`."""
    levels = cv2.convertScaleAbs(np.maximum(patch.logits + RANGE, 0), alpha=255 / 2 / RANGE)
    whole = np.zeros(np.maximum(patch.window[2:], window[2:])[::-1], np.uint8)
    whole[patch.window.slices] = cv2.resize(levels, patch.window.shape[::-1], interpolation=cv2.INTER_CUBIC)
    return whole[window.slices]


class _Rules(NamedTuple):
    """For each cell: a pixel's opacity is its colour times `linear[:3]`, plus `linear[3]`. `trust` is uint8."""

    linear: np.ndarray
    trust: np.ndarray


class _Colours(NamedTuple):
    """Of one side of the edge, around each of some cells."""

    mean: np.ndarray
    variance: np.ndarray
    samples: np.ndarray


def _colour_rules(colours: np.ndarray, opacity: np.ndarray) -> _Rules | None:
    """From the cells' colours and the network's opacity of them. None if there is no edge."""
    inside, outside = (cv2.erode(side.view(np.uint8), _NEIGHBOURS) for side in (opacity > 127, opacity <= 127))
    # The band fades with the distance from the edge, since whole cells would show as steps.
    band = cv2.LUT(cv2.GaussianBlur(cv2.LUT(opacity, _STEEP), (0, 0), BAND), _NEAR_HALF)
    cells = np.flatnonzero(cv2.dilate(band, _NEIGHBOURS))  # Rules are interpolated, so the neighbours need one too.
    if not len(cells):
        return None
    front, back = _colours_around(cells, colours, inside), _colours_around(cells, colours, outside)
    gap = front.mean - back.mean
    weights = gap / ((front.variance + back.variance) / 2 + np.square(NOISE, dtype=np.float32))
    distance = np.einsum("ij,ij->i", weights, gap)
    weights /= np.maximum(distance, DOUBTFUL)[:, None] * (1 - 2 * TOLERANCE)
    rules = _Rules(np.zeros((*band.shape, 4), np.float32), np.zeros_like(band))
    offsets = 0.5 - np.einsum("ij,ij->i", weights, front.mean + back.mean) / 2
    rules.linear.reshape(-1, 4)[cells] = np.column_stack([weights, offsets])
    enough = np.minimum(np.minimum(front.samples, back.samples) / FEWEST, 1)
    rules.trust.ravel()[cells] = np.interp(distance, (DOUBTFUL, CLEAR), (0, 1)) * enough * band.ravel()[cells]
    return rules


def _colours_around(cells: np.ndarray, colours: np.ndarray, sure: np.ndarray) -> _Colours:
    chosen = cv2.copyTo(cv2.cvtColor(colours, cv2.COLOR_RGB2RGBA), sure)  # Its alpha, of 255, counts the cells.
    sums, squares = (
        box(chosen, cv2.CV_32F, (REACH, REACH), normalize=False).reshape(-1, 4).take(cells, 0)
        for box in (cv2.boxFilter, cv2.sqrBoxFilter)
    )
    count = sums[:, 3] / 255
    mean, mean_square = (values[:, :3] / np.maximum(count, 1)[:, None] for values in (sums, squares))
    return _Colours(mean, mean_square - mean * mean, count)


def _apply(rules: _Rules, colours: np.ndarray, opacity: np.ndarray) -> None:
    """Only the pixels of the band are visited. They are a few in a hundred."""
    trust = resize(rules.trust, *opacity.shape)
    if not len(pixels := np.flatnonzero(trust > 0)):
        return
    pixels = np.pad(pixels, (0, -len(pixels) % _ROW), "edge").reshape(-1, _ROW)
    rows = pixels // opacity.shape[1]
    columns = pixels - rows * opacity.shape[1]
    down, across = (
        (places.astype(np.float32) + 0.5) * (cells / full) - 0.5
        for places, cells, full in zip((rows, columns), rules.trust.shape, opacity.shape, strict=True)
    )
    linear = cv2.remap(rules.linear, across, down, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    values = colours.reshape(-1, 3).take(pixels, 0)
    by_colour = (linear[..., 3] + sum(linear[..., n] * values[..., n] for n in range(3))).clip(0, 1) * 255
    before = opacity[rows, columns]
    opacity[rows, columns] = before + (by_colour - before) * trust.take(pixels) / 255 + 0.5
