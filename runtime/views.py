"""Rectangles of a frame, and views that read a rectangle's pixels without converting the whole frame."""

from dataclasses import dataclass
from math import ceil
from typing import NamedTuple, Protocol

import cv2
import numpy as np

from .images import resize


class Region(NamedTuple):
    """A rectangle of a frame's pixels. `right` and `bottom` are exclusive."""

    left: int
    top: int
    right: int
    bottom: int

    @staticmethod
    def whole(shape: tuple[int, ...]) -> "Region":
        return Region(0, 0, shape[1], shape[0])

    @staticmethod
    def covering(box: np.ndarray, shape: tuple[int, ...]) -> "Region":
        """Return the part of `box` (left, top, right, bottom) that lies in a frame of `shape`.

        The corners are rounded outwards to even numbers, so that the region splits no 4:2:0 chroma sample.
        """
        size = np.array([shape[1], shape[0]])
        start = (box[:2].clip(0, size - 1) // 2 * 2).astype(int)
        end = (np.ceil(box[2:] / 2) * 2).clip(start + 1, size).astype(int)
        return Region(*start.tolist(), *end.tolist())

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def shifted(self, right: int, down: int) -> "Region":
        return Region(self.left + right, self.top + down, self.right + right, self.bottom + down)

    def scaled(self, shape: tuple[int, ...], new_shape: tuple[int, ...]) -> "Region":
        """The same region after its frame is resized from `shape` to `new_shape`."""
        scale = np.divide(new_shape, shape)[::-1]
        return Region(*np.rint(np.tile(scale, 2) * self).astype(int).tolist())

    def of_plane(self, plane: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """This region's part of one plane of a frame of `shape`. The plane may be subsampled."""
        step_y, step_x = ceil(shape[0] / plane.shape[0]), ceil(shape[1] / plane.shape[1])
        return plane[self.top // step_y : ceil(self.bottom / step_y), self.left // step_x : ceil(self.right / step_x)]


class PixelSource(Protocol):
    """A full-size frame in any pixel format and any memory. `shape` is its height and width."""

    @property
    def shape(self) -> tuple[int, int]: ...

    def rgb(self, region: Region, shape: tuple[int, int], /) -> np.ndarray:
        """Return a region as uint8 RGB in host memory, resized to `shape`."""


class FrameView(PixelSource, Protocol):
    """A full-size frame in host memory, as refinement needs it."""

    def luma_chroma(self, region: Region, shape: tuple[int, int], /) -> np.ndarray:
        """Return a region as uint8 Y, Cr and Cb, with any colour matrix and range, resized to `shape`."""


@dataclass(frozen=True)
class RgbView:
    """The `FrameView` of a uint8 RGB array."""

    pixels: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return self.pixels.shape[0], self.pixels.shape[1]

    def rgb(self, region: Region, shape: tuple[int, int]) -> np.ndarray:
        return resize(self.pixels[region.slices], *shape)

    def luma_chroma(self, region: Region, shape: tuple[int, int]) -> np.ndarray:
        return cv2.cvtColor(self.rgb(region, shape), cv2.COLOR_RGB2YCrCb)


@dataclass(frozen=True)
class CroppedView:
    """The `FrameView` of one `part` of another view, as if that part were a whole frame."""

    view: FrameView
    part: Region

    @property
    def shape(self) -> tuple[int, int]:
        return self.part.shape

    def rgb(self, region: Region, shape: tuple[int, int]) -> np.ndarray:
        return self.view.rgb(region.shifted(self.part.left, self.part.top), shape)

    def luma_chroma(self, region: Region, shape: tuple[int, int]) -> np.ndarray:
        return self.view.luma_chroma(region.shifted(self.part.left, self.part.top), shape)


def pad_to_frame(values: np.ndarray, region: Region, shape: tuple[int, ...]) -> np.ndarray:
    """Return a map of `shape` that has `values` in `region` and zeros elsewhere. A whole map is not copied."""
    if values.shape == shape:
        return values
    padded = np.zeros(shape, values.dtype)
    padded[region.slices] = values
    return padded
