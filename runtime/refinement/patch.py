"""What the network saw in a window of a frame."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from .views import FrameView, Window

SURE = 12.0  # The largest logit. Beyond it, a float32 map is rounded too coarsely to give its logits back.


@dataclass(frozen=True)
class Patch:
    """`logits` is a small float32 picture that is stretched over `window`. Outside of that there is no object.

    Unlike a map, logits change evenly across an edge. So they can be enlarged without leaving steps.
    """

    window: Window
    logits: np.ndarray

    def over(self, window: Window, shape: tuple[int, ...], outside: float = -SURE) -> np.ndarray:
        """The logits as a picture of this `shape` that is stretched over another window."""
        if (window, shape) == (self.window, self.logits.shape):
            return self.logits
        own_step = np.divide(self.window.shape, self.logits.shape)[::-1]
        scale = np.divide(window.shape, shape)[::-1] / own_step
        shift = np.subtract(window[:2], self.window[:2]) / own_step + (scale - 1) / 2
        matrix, size = np.column_stack([np.diag(scale), shift]), (shape[1], shape[0])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        logits = cv2.warpAffine(self.logits, matrix, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
        columns, rows = (np.arange(count) * scale[axis] + shift[axis] + 0.5 for axis, count in enumerate(size))
        logits[(rows < 0) | (rows > self.logits.shape[0])] = outside
        logits[:, (columns < 0) | (columns > self.logits.shape[1])] = outside
        return logits

    def in_frame(self, left: int, top: int, width: int, height: int) -> np.ndarray:
        """A rectangle of `logits`, as its left, top, right and bottom in the frame."""
        step = np.divide(self.window.shape, self.logits.shape)[::-1]
        return (np.array([[left, top], [left + width, top + height]]) * step + self.window[:2]).ravel()


class Found(NamedTuple):
    """A frame with its objects."""

    view: FrameView
    patch: Patch

    def small_map(self, size: int) -> np.ndarray:
        """float32 (size, size) in [0, 1], of the whole frame."""
        return to_map(self.patch.over(Window.whole(self.view.shape), (size, size)))


def to_logits(saliency: np.ndarray) -> np.ndarray:
    least = np.float32(np.exp(-SURE))
    return np.log(np.maximum(saliency, least) / np.maximum(1 - saliency, least))


def to_map(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits))
