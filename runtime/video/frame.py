"""One frame of a video with its timing, and access to its pixels as arrays."""

from dataclasses import dataclass
from fractions import Fraction
from typing import cast

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from ..images import resize
from ..refinement import Region

# FFmpeg's numbers for colour matrices and colour ranges.
RGB, BT709, UNSPECIFIED, BT601 = 0, 1, 2, 5
LIMITED, FULL = 1, 2

# The swscale flags bicubic, accurate_rnd and full_chroma_int. PyAV 17 has a name only for the first.
_ACCURATE_SCALING = 0x4 | 0x40000 | 0x2000


@dataclass(frozen=True)
class Frame:
    """A frame as a player would show it. It implements refinement's `FrameView`.

    Attributes:
        av_frame: The pixels: upright, progressive, SDR, 8-bit and planar, with the colour matrix and range set.
        pts: The presentation timestamp, in units of `time_base`.
        duration: How long the frame is shown, in units of `time_base`.
        time_base: The length of one timestamp unit, in seconds.
        pixel_aspect: The width of a pixel divided by its height.
        name: The stem of the image file, if the frame comes from a folder.
        stands_alone: Whether this is a photo, which is unrelated to the frame before it.
    """

    av_frame: av.VideoFrame
    pts: int
    duration: int
    time_base: Fraction
    pixel_aspect: Fraction
    name: str = ""
    stands_alone: bool = False

    @property
    def seconds(self) -> float:
        return float(self.pts * self.time_base)

    @property
    def shape(self) -> tuple[int, int]:
        return self.av_frame.height, self.av_frame.width

    def for_network(self, size: int) -> np.ndarray:
        """Return the whole frame as uint8 RGB of shape (size, size, 3)."""
        return self.rgb(Region.whole(self.shape), (size, size))

    def rgb(self, region: Region, shape: tuple[int, int]) -> np.ndarray:
        """Return a region of the frame as uint8 RGB, resized to `shape`."""
        # Resizing and colour conversion are both linear, so we can resize first and convert far fewer pixels.
        resized = self._resized_planes(region, shape)
        if self.av_frame.format.is_rgb:
            green, blue, red = resized[:3]
            return cv2.merge([red, green, blue])
        yuv = av.VideoFrame.from_ndarray(np.stack(resized), "yuv444p")
        yuv.colorspace, yuv.color_range = self.av_frame.colorspace, self.av_frame.color_range
        return convert(yuv, "rgb24", RGB).to_ndarray()

    def luma_chroma(self, region: Region, shape: tuple[int, int]) -> np.ndarray:
        """Return a region of the frame as uint8 YCrCb, resized to `shape`."""
        if self.av_frame.format.is_rgb:
            return cv2.cvtColor(self.rgb(region, shape), cv2.COLOR_RGB2YCrCb)
        y, cb, cr = self._resized_planes(region, shape)
        return cv2.merge([y, cr, cb])

    def _resized_planes(self, region: Region, shape: tuple[int, int]) -> list[np.ndarray]:
        return [resize(region.of_plane(plane, self.shape), *shape) for plane in planes(self.av_frame)]


def planes(frame: av.VideoFrame) -> list[np.ndarray]:
    """Return views of an 8-bit planar frame's planes: Y, U, V or G, B, R, and then alpha if it has one."""
    return [
        np.frombuffer(cast(bytes, plane), np.uint8).reshape(plane.height, -1)[:, : plane.width]
        for plane in frame.planes
    ]


def convert(frame: av.VideoFrame, layout: str, matrix: int) -> av.VideoFrame:
    """Convert to the pixel format `layout`, as RGB or as limited-range YUV with the colour matrix `matrix`.

    A frame that needs no conversion is returned without a copy.
    """
    to_rgb = matrix == RGB
    if frame.format.name == layout and (to_rgb or (frame.colorspace, frame.color_range) == (matrix, LIMITED)):
        return frame
    source_matrix = BT709 if frame.colorspace in (BT709, RGB) else BT601
    return VideoReformatter().reformat(
        frame,
        format=layout,
        src_colorspace=source_matrix,
        dst_colorspace=source_matrix if to_rgb else matrix,
        src_color_range=FULL if frame.format.is_rgb else frame.color_range,
        dst_color_range=FULL if to_rgb else LIMITED,
        interpolation=_ACCURATE_SCALING,
        threads=1,
    )
