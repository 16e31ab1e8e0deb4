"""Making decoded frames look as they do in a player: deinterlaced, upright, and in 8-bit SDR."""

import math
from collections.abc import Iterator
from contextlib import suppress

import av
import av.filter
import cv2
import numpy as np
from PIL import Image

from ...errors import InputError
from ..frame import (
    BT601,
    BT709,
    FULL,
    LIMITED,
    RGB,
    SMPTE_170M,
    UNSPECIFIED,
    convert,
    from_pixels,
    planes,
    unpremultiplied,
)
from .colours import HDR_TRANSFERS, WIDE_PRIMARIES, icc_transform, linear_to_bt1886, to_srgb, to_uint8, tone_map

_SRGB_TRANSFER = 13  # FFmpeg's number for sRGB's transfer function.
_ICC_COLOUR_SPACE = slice(16, 20)  # These bytes of an ICC profile name the channels that it is for.
_RIGHT_ANGLE_TOLERANCE = 0.02  # A rotation within this many radians of a right angle is treated as exact.
_SCALE_FLAGS = "flags=bicubic+accurate_rnd+full_chroma_int"

Filters = list[tuple[str, str]]  # The name and arguments of each FFmpeg filter.


class DisplayFilter:
    """Yields a `Frame.av_frame` for each decoded frame that is pushed, in order. Deinterlacing adds a frame of delay.

    Attributes:
        transposed: Whether the latest frame's width and height were swapped to make it upright.
    """

    def __init__(self) -> None:
        self._chain: Filters = []
        self._graph: av.filter.Graph | None = None
        self._has_seen_interlacing = False
        self._pushed = 0
        self.transposed = False

    def push(self, frame: av.VideoFrame) -> Iterator[av.VideoFrame]:
        _complete_colour_tags(frame)
        self._has_seen_interlacing |= bool(frame.interlaced_frame)
        orientation = _orientation_filters(frame)
        self.transposed = any(name == "transpose" for name, _ in orientation)
        filters = [("bwdif", "mode=send_frame:deint=interlaced")] if self._has_seen_interlacing else []
        colours = _colour_filters(frame)
        # The filter for an oblique angle may change the pixel format, so the format is set again after it.
        filters += colours + orientation + (colours[-1:] if orientation else [])

        chain = [("buffer", _buffer_arguments(frame)), *filters, ("buffersink", "")]
        if chain != self._chain:  # A video's size or format may change midway.
            yield from self.flush()
            self._chain = chain
            self._graph = _build_graph(chain) if filters else None
        if self._graph is None:
            yield frame
            return
        frame.pts = self._pushed
        self._pushed += 1
        self._graph.push(frame)
        yield from map(_finish_colours, _pull_all(self._graph))

    def flush(self) -> Iterator[av.VideoFrame]:
        if self._graph is not None:
            self._graph.push(None)
            yield from map(_finish_colours, _pull_all(self._graph))


def displayed_pixels(frame: av.VideoFrame) -> np.ndarray:
    """Filter a single image as a video's frame would be filtered, and return it as uint8 RGBA, not premultiplied."""
    display = DisplayFilter()
    (filtered,) = [*display.push(frame), *display.flush()]
    return np.ascontiguousarray(convert(unpremultiplied(filtered), "rgba", RGB).to_ndarray())


def _is_yuv(pixel_format: av.VideoFormat) -> bool:
    return not pixel_format.is_rgb and not pixel_format.has_palette and len(pixel_format.components) >= 3


def _complete_colour_tags(frame: av.VideoFrame) -> None:
    """Set the colour matrix and range that a player would assume where the video declares none."""
    if frame.colorspace == SMPTE_170M:
        frame.colorspace = BT601
    if not _is_yuv(frame.format):
        return
    if frame.colorspace in (RGB, UNSPECIFIED):
        is_hd = frame.width >= 1280 or frame.height > 576
        frame.colorspace = BT709 if is_hd else BT601
    if frame.color_range != FULL:
        frame.color_range = FULL if frame.format.name.startswith("yuvj") else LIMITED


def _colour_filters(frame: av.VideoFrame) -> Filters:
    """Return the filters that convert to 8-bit planar SDR, or to the RGB format that `_finish_colours` expects.

    Most videos need no filter.
    """
    source = frame.format
    has_alpha = source.has_palette or any(component.is_alpha for component in source.components)
    if frame.color_trc in HDR_TRANSFERS:
        return [("scale", _SCALE_FLAGS), ("format", "gbrap16le" if has_alpha else "gbrp16le")]
    is_yuv = _is_yuv(source)
    target = "gbrp"
    if has_alpha or _icc_profile(frame):
        target = "rgba"
    elif is_yuv:
        target = "yuv420p" if source.chroma_height(2) == 1 else "yuv444p"

    scale = _SCALE_FLAGS
    has_wide_gamut = frame.color_primaries in WIDE_PRIMARIES and not _icc_profile(frame)
    if has_wide_gamut:
        scale += ":out_transfer=bt709:out_primaries=bt709:intent=relative_colorimetric"
    if target.startswith("yuv"):
        matrix = "bt601" if frame.colorspace == BT601 else "bt709"
        scale += f":out_color_matrix={matrix}:out_range={'pc' if frame.color_range == FULL else 'tv'}"
    has_other_matrix = is_yuv and frame.colorspace not in (BT601, BT709)
    if has_wide_gamut or has_other_matrix or target == "rgba" or source.name.replace("yuvj", "yuv") != target:
        return [("scale", scale), ("format", target)]
    return []


def _finish_colours(frame: av.VideoFrame) -> av.VideoFrame:
    """Tone map a filtered frame, apply its ICC profile and premultiply its alpha, as far as it needs any of these."""
    primaries, transfer = frame.color_primaries, frame.color_trc
    if transfer in HDR_TRANSFERS:
        green, blue, red, *alpha = planes(frame, np.uint16)
        pixels = tone_map(cv2.merge([red, green, blue]), primaries, transfer, linear_to_bt1886)
        if alpha:
            pixels = np.dstack([pixels, to_uint8(alpha[0])])
        primaries = transfer = BT709
    elif frame.format.name == "rgba":
        pixels = frame.to_ndarray()
        if profile := _icc_profile(frame):
            is_grey = _mode_of(profile) == "L" and (pixels[..., :3] == pixels[..., :1]).all()
            pixels = to_srgb(Image.fromarray(pixels).convert("LA" if is_grey else "RGBA"), profile)
            primaries, transfer = BT709, _SRGB_TRANSFER
    else:
        return frame
    finished = from_pixels(pixels)
    finished.color_primaries, finished.color_trc = primaries, transfer
    return finished


def _icc_profile(frame: av.VideoFrame) -> bytes | None:
    """Return the frame's ICC profile, unless it has none or applying the profile would change nothing."""
    side_data = frame.side_data.get("ICC_PROFILE")
    if side_data is None:
        return None
    profile = bytes(side_data)
    if profile[_ICC_COLOUR_SPACE] == b"CMYK":  # FFmpeg has already converted the inks to RGB, without the profile.
        raise InputError("A CMYK image with a colour profile is read only from an image file. Save it as one.")
    return profile if icc_transform(profile, _mode_of(profile)) else None


def _mode_of(profile: bytes) -> str:
    """Return the Pillow mode of the images that an ICC profile is for."""
    return "L" if profile[_ICC_COLOUR_SPACE] == b"GRAY" else "RGB"


def _orientation_filters(frame: av.VideoFrame) -> Filters:
    """Return the filters that apply the rotation and mirroring in the frame's display matrix."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return []
    # The matrix maps (x, y) to (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if min(abs(a), abs(b)) > _RIGHT_ANGLE_TOLERANCE * max(abs(a), abs(b)):
        mirror = [("vflip", "")] if a * d - b * c < 0 else []
        return [*mirror, ("rotate", str(math.atan2(b, a)))]
    if abs(b) > abs(a):
        if b > 0:
            return [("transpose", "cclock_flip" if c > 0 else "clock")]
        return [("transpose", "cclock" if c > 0 else "clock_flip")]
    filters = [("hflip", "")] if a < 0 else []
    if d < 0:
        filters += [("vflip", ""), ("copy", "")]  # vflip only negates the stride, which our NumPy views cannot handle.
    return filters


def _buffer_arguments(frame: av.VideoFrame) -> str:
    return (
        f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/25"
        f":colorspace={frame.colorspace}:range={frame.color_range}"
    )


def _build_graph(chain: Filters) -> av.filter.Graph:
    graph = av.filter.Graph()
    graph.link_nodes(*(graph.add(name, arguments or None) for name, arguments in chain)).configure()
    return graph


def _pull_all(graph: av.filter.Graph) -> Iterator[av.VideoFrame]:
    with suppress(av.BlockingIOError, av.EOFError):
        while True:
            yield graph.vpull()
