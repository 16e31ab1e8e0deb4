"""Enlarging the network's logits to a full-size alpha matte whose edges follow the frame's colours.

The network places an edge only to within a few of its pixels. The strip of that width along the edge is called the
band. Just inside the band the colours belong to the foreground, and just outside it they belong to the background.
Where these two colours differ clearly, a local linear model computes the opacity of each pixel of the band from its
colour. Elsewhere the network's edge is kept. One model is fitted for each cell of a coarse grid.
"""

from typing import NamedTuple

import cv2
import numpy as np

from ..images import resize
from ..views import FrameView, Region
from .colours import chroma_key, screen_colour
from .regions import RegionLogits, expand, sigmoid

LOGIT_BLUR = 0.6  # The sigma, in the network's pixels, of a blur that removes the pattern of its last layer.
LOGIT_RANGE = 8.0  # Logits within plus and minus this are quantised to 8 bits. Beyond it, the alpha is 0 or 255.
CERTAIN_LOGIT = 7.5  # From this logit on, a pixel belongs to the object even if it has a green screen's colour.
MIN_VISIBLE_LOGIT = -6.0  # This logit gives an alpha of 1 in 255.

GRID_SIDE = 192  # The region that the logits cover is divided into about GRID_SIDE x GRID_SIDE square cells.
MIN_CELL_SIZE = 1.5  # A cell's side is at least this many of the frame's pixels.
BAND_CELLS = 1.0  # Colours may fully overrule the network within this many cells of its edge.
WINDOW_CELLS = 9  # The side of the window from which a cell's model takes its sample colours.
MIN_SAMPLES = 4  # A model is fully trusted only if its window has this many unmixed cells on each side of the edge.
# Sensor noise is assumed to have this standard deviation in Y, Cr and Cb, so that a tiny difference between two flat
# colours does not count as a clear one.
NOISE = (6.0, 2.0, 2.0)
# The separation is the squared distance between the mean foreground and background colours, in standard deviations.
# A model's confidence, which is its weight against the network, rises from none to full between these separations.
MIN_SEPARATION, FULL_SEPARATION = 8.0, 40.0
# A pixel is fully opaque if its colour is within this fraction of the way from the foreground's colour to the
# background's, and fully transparent if it is as close to the background's.
TOLERANCE = 0.15

# These lookup tables turn a logit that is quantised to uint8 into an alpha, and into a mask for `chroma_key` that is
# 255 where the logit reaches CERTAIN_LOGIT.
_LOGITS = np.linspace(-LOGIT_RANGE, LOGIT_RANGE, 256)
_TO_ALPHA = np.rint(255 * sigmoid(_LOGITS)).astype(np.uint8)
_TO_CERTAINTY = np.interp(_LOGITS, (CERTAIN_LOGIT - 1, CERTAIN_LOGIT), (0, 255)).astype(np.uint8)
# This table raises the contrast of an alpha matte, so that a faint haze in it does not count as an edge.
_STEEPEN = np.interp(range(256), (64, 191), (0, 255)).astype(np.uint8)
# In a blurred matte, the pixels near an edge are grey. This table turns them into 255, and all others into 0.
_SELECT_GREYS = np.interp(range(256), (16, 56, 199, 239), (0, 255, 255, 0)).astype(np.uint8)

_NEIGHBOURHOOD = np.ones((3, 3), np.uint8)
_REMAP_ROW = 1024  # cv2.remap takes fewer than 32,768 points a row, so the band's pixels are put in rows of this many.


def fit_edges(view: FrameView, patch: RegionLogits) -> np.ndarray:
    """Return a uint8 alpha matte at the frame's size, in which 255 is the object."""
    result = np.zeros(view.shape, np.uint8)
    patch = RegionLogits(patch.region, cv2.GaussianBlur(patch.logits, (0, 0), LOGIT_BLUR))
    visible = cv2.boundingRect((patch.logits > MIN_VISIBLE_LOGIT).view(np.uint8))
    if not any(visible):
        return result
    cell_size = max(np.sqrt(np.prod(patch.region.shape)) / GRID_SIDE, MIN_CELL_SIZE)
    box = expand(patch.box_in_frame(*visible), np.full(2, cell_size * (WINDOW_CELLS / 2 + BAND_CELLS)))
    region = Region.covering(box, view.shape)
    quantised_logits = _enlarge(patch, region)
    colours = view.luma_chroma(region, region.shape)
    alpha = cv2.LUT(quantised_logits, _TO_ALPHA)

    screen = screen_colour(view, region, alpha)
    if screen is not None:
        stride = np.sqrt(np.prod(patch.region.shape) / patch.logits.size)
        cv2.min(alpha, chroma_key(colours, screen, cv2.LUT(quantised_logits, _TO_CERTAINTY), stride), alpha)

    grid = [max(round(side / cell_size), 1) for side in region.shape]
    if models := _fit_models(resize(colours, *grid), resize(alpha, *grid)):
        _apply_models(models, colours, alpha)
    result[region.slices] = alpha
    return result


def _enlarge(patch: RegionLogits, region: Region) -> np.ndarray:
    """Return the logit of each pixel of `region`, as a uint8 index into `_LOGITS`."""
    quantised_logits = cv2.convertScaleAbs(np.maximum(patch.logits + LOGIT_RANGE, 0), alpha=255 / 2 / LOGIT_RANGE)
    canvas = np.zeros((max(patch.region.bottom, region.bottom), max(patch.region.right, region.right)), np.uint8)
    canvas[patch.region.slices] = cv2.resize(quantised_logits, patch.region.shape[::-1], interpolation=cv2.INTER_CUBIC)
    return canvas[region.slices]


class _Models(NamedTuple):
    """For each cell, a pixel's opacity is `colour @ coefficients[:3] + coefficients[3]`. `confidence` is uint8."""

    coefficients: np.ndarray
    confidence: np.ndarray


class _ColourStatistics(NamedTuple):
    """The colours of the foreground or the background, with a row for the window around each cell."""

    mean: np.ndarray
    variance: np.ndarray
    sample_count: np.ndarray


def _fit_models(colours: np.ndarray, alpha: np.ndarray) -> _Models | None:
    """Fit a linear discriminant for each cell near the edge. Return None if `alpha` has no edge."""
    # The band fades with the distance from the edge, since whole cells would show as steps.
    band = cv2.LUT(cv2.GaussianBlur(cv2.LUT(alpha, _STEEPEN), (0, 0), BAND_CELLS), _SELECT_GREYS)
    # The models are interpolated, so the cells next to the band need a model too.
    cells = np.flatnonzero(cv2.dilate(band, _NEIGHBOURHOOD))
    if not len(cells):
        return None
    foreground = _colour_statistics(cells, colours, alpha > 127)
    background = _colour_statistics(cells, colours, alpha <= 127)
    gap = foreground.mean - background.mean
    weights = gap / ((foreground.variance + background.variance) / 2 + np.square(NOISE, dtype=np.float32))
    separation = np.einsum("ij,ij->i", weights, gap)
    weights /= np.maximum(separation, MIN_SEPARATION)[:, None] * (1 - 2 * TOLERANCE)
    offsets = 0.5 - np.einsum("ij,ij->i", weights, foreground.mean + background.mean) / 2
    support = np.minimum(np.minimum(foreground.sample_count, background.sample_count) / MIN_SAMPLES, 1)
    confidence = np.interp(separation, (MIN_SEPARATION, FULL_SEPARATION), (0, 1)) * support * band.ravel()[cells]

    models = _Models(np.zeros((*band.shape, 4), np.float32), np.zeros_like(band))
    models.coefficients.reshape(-1, 4)[cells] = np.column_stack([weights, offsets])
    models.confidence.ravel()[cells] = confidence
    return models


def _colour_statistics(cells: np.ndarray, colours: np.ndarray, mask: np.ndarray) -> _ColourStatistics:
    """Measure the colours within `mask`, which is the foreground or the background, around each of `cells`.

    The mask's outermost cells mix both colours, and are left out.
    """
    unmixed = cv2.erode(mask.view(np.uint8), _NEIGHBOURHOOD)
    samples = cv2.copyTo(cv2.cvtColor(colours, cv2.COLOR_RGB2RGBA), unmixed)  # Channel 4, all 255, counts the cells.
    sums, squares = (
        box_filter(samples, cv2.CV_32F, (WINDOW_CELLS, WINDOW_CELLS), normalize=False).reshape(-1, 4).take(cells, 0)
        for box_filter in (cv2.boxFilter, cv2.sqrBoxFilter)
    )
    count = sums[:, 3] / 255
    mean, mean_square = (values[:, :3] / np.maximum(count, 1)[:, None] for values in (sums, squares))
    return _ColourStatistics(mean, mean_square - mean * mean, count)


def _apply_models(models: _Models, colours: np.ndarray, alpha: np.ndarray) -> None:
    """Change `alpha` in place. Only the band's pixels are visited, which are a few percent of all."""
    confidence = resize(models.confidence, *alpha.shape)
    pixels = np.flatnonzero(confidence > 0)
    if not len(pixels):
        return
    pixels = np.pad(pixels, (0, -len(pixels) % _REMAP_ROW), "edge").reshape(-1, _REMAP_ROW)
    rows = pixels // alpha.shape[1]
    columns = pixels - rows * alpha.shape[1]
    grid_y = (rows.astype(np.float32) + 0.5) * (models.confidence.shape[0] / alpha.shape[0]) - 0.5
    grid_x = (columns.astype(np.float32) + 0.5) * (models.confidence.shape[1] / alpha.shape[1]) - 0.5
    linear = cv2.remap(models.coefficients, grid_x, grid_y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    values = colours.reshape(-1, 3).take(pixels, 0)
    from_colour = (linear[..., 3] + sum(linear[..., n] * values[..., n] for n in range(3))).clip(0, 1) * 255
    from_network = alpha[rows, columns]
    alpha[rows, columns] = from_network + (from_colour - from_network) * confidence.take(pixels) / 255 + 0.5
