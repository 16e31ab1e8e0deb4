"""Turning a region of a frame into the network's input, and placing the network's logits back in the frame.

A `Region` has whole pixels and lies within the frame. A box is a float array of left, top, right and bottom that may
extend past the frame.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from ..views import FrameView, Region

MAX_LOGIT = 12.0  # Beyond this, a float32 map is rounded too coarsely for its logits to be recovered.

# The network misses the objects in a long region that is squeezed into a square. So a region that is at least this
# many times as long as the frame's shorter side is split in two, and each half fills half of the square.
SPLIT_RATIO = 3
SPLIT_OVERLAP = 1 / 4  # The fraction of each half that overlaps the other. The two results are cross-faded there.


def union(*boxes: np.ndarray | None) -> np.ndarray | None:
    """Return the box around all of `boxes` that are not None, or None if there are no such boxes."""
    present = np.array([box for box in boxes if box is not None])
    return np.concatenate([present[:, :2].min(0), present[:, 2:].max(0)]) if len(present) else None


def expand(box: np.ndarray, margin: np.ndarray) -> np.ndarray:
    """Add `margin[0]` to the left and right of a box, and `margin[1]` to its top and bottom."""
    return box + np.concatenate([-margin, margin])


@dataclass(frozen=True)
class RegionLogits:
    """The network's result for a region: small float32 `logits` that stretch over it. All else is background.

    Unlike probabilities, logits change evenly across an edge, so they can be enlarged without leaving steps.
    """

    region: Region
    logits: np.ndarray

    def resample(self, region: Region, shape: tuple[int, ...]) -> np.ndarray:
        """Return the logits of another region of the same frame, as an array of `shape`."""
        if region == self.region and shape == self.logits.shape:
            return self.logits
        scale = np.divide(region.shape, shape)[::-1] / self._stride
        shift = np.subtract(region[:2], self.region[:2]) / self._stride + (scale - 1) / 2
        matrix = np.column_stack([np.diag(scale), shift])
        size = shape[1], shape[0]
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        logits = cv2.warpAffine(self.logits, matrix, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
        columns, rows = (np.arange(count) * scale[axis] + shift[axis] + 0.5 for axis, count in enumerate(size))
        logits[(rows < 0) | (rows > self.logits.shape[0])] = -MAX_LOGIT
        logits[:, (columns < 0) | (columns > self.logits.shape[1])] = -MAX_LOGIT
        return logits

    def box_in_frame(self, left: int, top: int, width: int, height: int) -> np.ndarray:
        """Convert a rectangle of `logits` to a box in the frame's pixels."""
        return (np.array([[left, top], [left + width, top + height]]) * self._stride + self.region[:2]).ravel()

    @property
    def _stride(self) -> np.ndarray:
        """The width and height of one logit, in the frame's pixels."""
        return np.divide(self.region.shape, self.logits.shape)[::-1]


@dataclass(frozen=True)
class Crop:
    """A region of a frame as the network's input."""

    view: FrameView
    region: Region

    @staticmethod
    def whole(view: FrameView) -> "Crop":
        return Crop(view, Region.whole(view.shape))

    @property
    def is_whole(self) -> bool:
        return self.region.shape == self.view.shape

    def pixels(self, size: int) -> np.ndarray:
        """Return the region as the network's input, which is uint8 RGB (size, size, 3)."""
        region = self.region
        if not self._is_split:
            return self.view.rgb(region, (size, size))
        half = round(max(region.shape) / (2 - SPLIT_OVERLAP))
        if self._is_wide:
            halves = region._replace(right=region.left + half), region._replace(left=region.right - half)
            return np.vstack([self.view.rgb(part, (size // 2, size)) for part in halves])
        halves = region._replace(bottom=region.top + half), region._replace(top=region.bottom - half)
        return np.hstack([self.view.rgb(part, (size, size // 2)) for part in halves])

    def patch(self, saliency: np.ndarray) -> RegionLogits:
        """Convert the network's map of `pixels()` to logits that cover the region."""
        logits = to_logits(saliency)
        if self._is_split:
            logits = _join_halves(logits) if self._is_wide else _join_halves(logits.T).T.copy()
        return RegionLogits(self.region, logits)

    @property
    def _is_split(self) -> bool:
        return max(self.region.shape) >= SPLIT_RATIO * min(self.view.shape)

    @property
    def _is_wide(self) -> bool:
        return self.region.shape[1] > self.region.shape[0]


def _join_halves(logits: np.ndarray) -> np.ndarray:
    """Put the upper and lower half side by side, with a cross-fade where they overlap."""
    left, right = np.vsplit(logits, 2)
    shared = round(SPLIT_OVERLAP * len(logits))
    fade = np.linspace(0, 1, shared, dtype=np.float32)
    return np.hstack([left[:, :-shared], (1 - fade) * left[:, -shared:] + fade * right[:, :shared], right[:, shared:]])


def to_logits(saliency: np.ndarray) -> np.ndarray:
    floor = np.float32(np.exp(-MAX_LOGIT))
    return np.log(np.maximum(saliency, floor) / np.maximum(1 - saliency, floor))


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits))
