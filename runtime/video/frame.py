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
from .transparency import is_opaque, over_backdrop, premultiply

# FFmpeg's numbers for colour matrices and colour ranges.
RGB, BT709, UNSPECIFIED, BT601 = 0, 1, 2, 5
SMPTE_170M = 6  # This is a second number for the BT.601 matrix.
LIMITED, FULL = 1, 2

# The swscale flags bicubic, accurate_rnd and full_chroma_int. PyAV 17 has a name only for the first.
_ACCURATE_SCALING = 0x4 | 0x40000 | 0x2000


@dataclass(frozen=True)
class Frame:
    """A frame as a player would show it. It implements the `FrameView` protocol of `runtime.refinement`.

    Attributes:
        av_frame: The pixels: upright, progressive, SDR, 8-bit and planar, with the colour matrix and range set.
            A frame with any transparency is gbrap, and its colours are premultiplied by alpha.
        pts: The presentation timestamp, in units of `time_base`.
        duration: How long the frame is shown, in units of `time_base`.
        time_base: The length of one timestamp unit, in seconds.
        pixel_aspect: The width of a pixel divided by its height.
        name: The stem of the image file, if the frame comes from a folder.
        stands_alone: Whether this is a photo, which is unrelated to the frame before it.
        dpi: An image's horizontal and vertical print resolution in dots per inch, if its file has one.
    """

    av_frame: av.VideoFrame
    pts: int
    duration: int
    time_base: Fraction
    pixel_aspect: Fraction
    name: str = ""
    stands_alone: bool = False
    dpi: tuple[float, float] | None = None

    @property
    def seconds(self) -> float:
        return float(self.pts * self.time_base)

    @property
    def shape(self) -> tuple[int, int]:
        return self.av_frame.height, self.av_frame.width

    @property
    def alpha(self) -> np.ndarray | None:
        """The uint8 alpha plane, or None if the frame is opaque."""
        return planes(self.av_frame)[3] if self.av_frame.format.name == "gbrap" else None

    def for_network(self, size: int) -> np.ndarray:
        """Return the whole frame as uint8 RGB of shape (size, size, 3)."""
        return self.rgb(Region.whole(self.shape), (size, size))

    def rgb(self, region: Region, shape: tuple[int, int]) -> np.ndarray:
        """Return a region of the frame as uint8 RGB, resized to `shape`. Transparent pixels are grey."""
        # Resizing and colour conversion are both linear, so we can resize first and convert far fewer pixels.
        resized = self._resized_planes(region, shape)
        if self.av_frame.format.is_rgb:
            green, blue, red, *alpha = resized
            return over_backdrop(cv2.merge([red, green, blue, *alpha]))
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


def planes(frame: av.VideoFrame, dtype: type = np.uint8) -> list[np.ndarray]:
    """Return views of a planar frame's planes: Y, U, V or G, B, R, and then alpha if it has one."""
    return [
        np.frombuffer(cast(bytes, plane), dtype).reshape(plane.height, -1)[:, : plane.width] for plane in frame.planes
    ]


def from_pixels(pixels: np.ndarray) -> av.VideoFrame:
    """Return the `Frame.av_frame` for uint8 RGB, or for uint8 RGBA whose colours are not premultiplied."""
    has_alpha = not is_opaque(pixels)
    frame = av.VideoFrame(pixels.shape[1], pixels.shape[0], "gbrap" if has_alpha else "gbrp")
    frame.colorspace, frame.color_range = RGB, FULL
    red, green, blue, *alpha = cv2.split(premultiply(pixels) if has_alpha else pixels)
    for plane, channel in zip(planes(frame), [green, blue, red, *alpha], strict=False):
        plane[:] = channel
    return frame


def unpremultiplied(frame: av.VideoFrame) -> av.VideoFrame:
    """Return a `Frame.av_frame` with its colours divided by alpha. An opaque frame is returned without a copy."""
    if frame.format.name != "gbrap":
        return frame
    result = av.VideoFrame(frame.width, frame.height, "gbrap")
    result.colorspace, result.color_range = RGB, FULL
    *colours, alpha = planes(frame)
    for plane, colour in zip(planes(result), colours, strict=False):
        cv2.divide(colour, alpha, plane, scale=255)  # Where alpha is zero, OpenCV writes zero.
    planes(result)[3][:] = alpha
    return result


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
