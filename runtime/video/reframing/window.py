"""The part of a frame that a crop shows, and cutting it out."""

from dataclasses import dataclass, replace
from fractions import Fraction

import av
import cv2
import numpy as np

from ..picture import Picture, planes

_LOBES = 3  # Of the Lanczos filter that shifts a picture by part of a pixel.
_UNSEEN_SHIFT = 0.01  # Pixels.


@dataclass(frozen=True)
class CropWindow:
    """The largest rectangle of an aspect in a frame, in stored pixels. It spans one side and slides along the other."""

    width: int
    height: int
    frame_width: int
    frame_height: int

    @staticmethod
    def in_picture(picture: Picture, aspect: Fraction, multiple: int) -> "CropWindow":
        """Its sides are a `multiple`, unless the picture has this aspect already and is kept whole."""
        width, height = picture.frame.width, picture.frame.height
        shape = aspect / picture.pixel_aspect
        if abs(height * shape - width) <= 1 or abs(width / shape - height) <= 1:
            return CropWindow(width, height, width, height)

        def fitted(wanted: Fraction | int, side: int) -> int:
            return max(min(round(wanted / multiple), side // multiple), 1) * multiple if side >= multiple else side

        if height * shape < width:
            rows = fitted(height, height)
            return CropWindow(fitted(rows * shape, width), rows, width, height)
        columns = fitted(width, width)
        return CropWindow(columns, fitted(columns / shape, height), width, height)

    @property
    def is_vertical(self) -> bool:
        """Whether it slides up and down."""
        return self.frame_height - self.height > self.frame_width - self.width

    @property
    def length(self) -> int:
        """Its side along the way that it slides."""
        return self.height if self.is_vertical else self.width

    @property
    def travel(self) -> int:
        """The largest offset from the frame's top or left edge."""
        return max(self.frame_height - self.height, self.frame_width - self.width)

    def cut_out(self, picture: Picture, offset: float) -> Picture:
        """At an even `offset` the pixels are copied. At others they are resampled, so that a slow pan is even."""
        source = picture.frame
        frame = av.VideoFrame(self.width, self.height, source.format.name)
        frame.colorspace, frame.color_range = source.colorspace, source.color_range
        frame.color_primaries, frame.color_trc = source.color_primaries, source.color_trc
        for plane, target in zip(planes(source), planes(frame), strict=True):
            is_halved = plane.shape != (source.height, source.width)
            _copy_shifted(plane, target, offset / 2 if is_halved else offset, self.is_vertical)
        return replace(picture, frame=frame)


def _copy_shifted(plane: np.ndarray, target: np.ndarray, offset: float, is_vertical: bool) -> None:
    rows, columns = target.shape

    def part(image: np.ndarray, start: int, margin: int = 0) -> np.ndarray:
        if is_vertical:
            return image[start : start + rows + margin, :columns]
        return image[:rows, start : start + columns + margin]

    nearest = round(offset)
    if abs(offset - nearest) < _UNSEEN_SHIFT:
        target[:] = part(plane, nearest)
        return
    distances = np.arange(-_LOBES, _LOBES + 1) - (offset - nearest)
    taps = np.sinc(distances) * np.sinc(distances / _LOBES) * (np.abs(distances) < _LOBES)
    taps = (taps / taps.sum()).astype(np.float32)
    start = max(nearest - _LOBES, 0)
    surroundings = part(plane, start, 2 * _LOBES)
    shifted = cv2.filter2D(
        surroundings, -1, taps[:, None] if is_vertical else taps[None], borderType=cv2.BORDER_REPLICATE
    )
    target[:] = part(shifted, nearest - start)
