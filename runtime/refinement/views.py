"""Reading parts of a full-size frame, however its pixels are stored."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import cv2
import numpy as np

from ..images import resize


class Window(NamedTuple):
    """A rectangle of a frame's pixels. `right` and `bottom` lie just outside it."""

    left: int
    top: int
    right: int
    bottom: int

    @staticmethod
    def whole(shape: tuple[int, ...]) -> "Window":
        return Window(0, 0, shape[1], shape[0])

    @staticmethod
    def covering(box: np.ndarray, shape: tuple[int, ...]) -> "Window":
        """The part of `box` that is in the frame. Its corners are even, so it holds whole pixels of 4:2:0 chroma."""
        size = np.array(shape[1::-1])
        start = (box[:2].clip(0, size - 1) // 2 * 2).astype(int)
        end = (np.ceil(box[2:] / 2) * 2).clip(start + 1, size).astype(int)
        return Window(*start.tolist(), *end.tolist())

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def scaled(self, shape: tuple[int, ...], new_shape: tuple[int, ...]) -> "Window":
        """Where it lies once its frame is resized from `shape` to `new_shape`."""
        scale = np.divide(new_shape, shape)[::-1]
        return Window(*np.rint(np.tile(scale, 2) * self).astype(int).tolist())

    def of_plane(self, plane: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Its part of a plane of a frame of this `shape`. The plane may be subsampled."""
        down, across = (-(-full // own) for full, own in zip(shape, plane.shape, strict=True))
        return plane[self.top // down : -(-self.bottom // down), self.left // across : -(-self.right // across)]


class FrameView(Protocol):
    """A full-size frame. Each call gives a window of it as uint8 (height, width, 3), resized to `shape`."""

    @property
    def shape(self) -> tuple[int, int]: ...

    def rgb(self, window: Window, shape: tuple[int, int]) -> np.ndarray: ...

    def luma_chroma(self, window: Window, shape: tuple[int, int]) -> np.ndarray:
        """Y, Cr and Cb. The matrix and the range do not matter."""


@dataclass(frozen=True)
class RgbView:
    pixels: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return self.pixels.shape[0], self.pixels.shape[1]

    def rgb(self, window: Window, shape: tuple[int, int]) -> np.ndarray:
        return resize(self.pixels[window.slices], *shape)

    def luma_chroma(self, window: Window, shape: tuple[int, int]) -> np.ndarray:
        return cv2.cvtColor(self.rgb(window, shape), cv2.COLOR_RGB2YCrCb)
