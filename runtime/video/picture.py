"""A frame as a player shows it, and its pixels as arrays."""

from dataclasses import dataclass
from fractions import Fraction
from typing import cast

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from ..images import resize
from ..refinement import Window

# FFmpeg's numbers for colour matrices and ranges.
RGB, BT709, UNSPECIFIED, BT601 = 0, 1, 2, 5
LIMITED, FULL = 1, 2

_PRECISE = 0x4 | 0x40000 | 0x2000  # swscale's bicubic, accurate_rnd and full_chroma_int. PyAV 17 names only the first.


@dataclass(frozen=True)
class Picture:
    """`frame` is upright, progressive, SDR, 8-bit and planar, with its matrix and range stated.

    It is a `FrameView` for refinement.
    """

    frame: av.VideoFrame
    pts: int
    duration: int
    time_base: Fraction
    pixel_aspect: Fraction
    name: str = ""  # The file's stem, for a frame from a folder.
    stands_alone: bool = False  # A photo, which has nothing to do with the one before it.

    @property
    def seconds(self) -> float:
        return float(self.pts * self.time_base)

    @property
    def shape(self) -> tuple[int, int]:
        return self.frame.height, self.frame.width

    def for_network(self, size: int) -> np.ndarray:
        """uint8 RGB (size, size, 3)."""
        return self.rgb(Window.whole(self.shape), (size, size))

    def rgb(self, window: Window, shape: tuple[int, int]) -> np.ndarray:
        """A window, resized to `shape`. Resizing commutes with the colour matrix, so only the result is converted."""
        parts = self._resized_planes(window, shape)
        if self.frame.format.is_rgb:
            return cv2.merge([parts[2], parts[0], parts[1]])
        frame = av.VideoFrame.from_ndarray(np.stack(parts), "yuv444p")
        frame.colorspace, frame.color_range = self.frame.colorspace, self.frame.color_range
        return convert(frame, "rgb24", RGB).to_ndarray()

    def luma_chroma(self, window: Window, shape: tuple[int, int]) -> np.ndarray:
        if self.frame.format.is_rgb:
            return cv2.cvtColor(self.rgb(window, shape), cv2.COLOR_RGB2YCrCb)
        luma, blueness, redness = self._resized_planes(window, shape)
        return cv2.merge([luma, redness, blueness])

    def _resized_planes(self, window: Window, shape: tuple[int, int]) -> list[np.ndarray]:
        return [resize(window.of_plane(plane, self.shape), *shape) for plane in planes(self.frame)]


def planes(frame: av.VideoFrame) -> list[np.ndarray]:
    """Views of an 8-bit planar frame: Y, U, V or G, B, R, then perhaps alpha."""
    return [
        np.frombuffer(cast(bytes, plane), np.uint8).reshape(plane.height, -1)[:, : plane.width]
        for plane in frame.planes
    ]


def convert(frame: av.VideoFrame, layout: str, matrix: int) -> av.VideoFrame:
    """To RGB, or to limited-range YUV with `matrix`. A frame that is so already is returned as it is."""
    to_rgb = matrix == RGB
    if frame.format.name == layout and (to_rgb or (frame.colorspace, frame.color_range) == (matrix, LIMITED)):
        return frame
    source = BT709 if frame.colorspace in (BT709, RGB) else BT601
    return VideoReformatter().reformat(
        frame,
        format=layout,
        src_colorspace=source,
        dst_colorspace=source if to_rgb else matrix,
        src_color_range=FULL if frame.format.is_rgb else frame.color_range,
        dst_color_range=FULL if to_rgb else LIMITED,
        interpolation=_PRECISE,
        threads=1,
    )
