"""Making decoded frames look as they do in a player: deinterlaced, upright, opaque, and in 8-bit SDR."""

import math
from collections.abc import Iterator
from contextlib import suppress

import av
import numpy as np

from ..frame import BT601, BT709, FULL, LIMITED, RGB, UNSPECIFIED, convert
from .colours import HDR_TRANSFERS, WIDE_PRIMARIES

_SMPTE_170M = 6  # FFmpeg's second number for the BT.601 matrix.
_RIGHT_ANGLE_TOLERANCE = 0.02  # In radians. A rotation this close to a multiple of 90 degrees is treated as exact.
_SCALE_FLAGS = "flags=bicubic+accurate_rnd+full_chroma_int"

Filters = list[tuple[str, str]]  # The name and arguments of each FFmpeg filter.


class DisplayFilter:
    """Yields one frame for each frame that is pushed, in order. Deinterlacing delays each by one frame.

    Attributes:
        transposed: Whether the latest frame's width and height were swapped to make it upright.
    """

    def __init__(self, codec: str = "") -> None:
        # FFmpeg decodes a GIF's transparent pixels as white, which is also how a browser shows them.
        self._blackens_transparency = codec != "gif"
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
        filters += _colour_filters(frame, self._blackens_transparency) + orientation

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
        yield from _pull_all(self._graph)

    def flush(self) -> Iterator[av.VideoFrame]:
        if self._graph is not None:
            self._graph.push(None)
            yield from _pull_all(self._graph)


def displayed_rgb(frame: av.VideoFrame) -> np.ndarray:
    """Filter a single image as a video's frame would be filtered, and return it as uint8 RGB."""
    display = DisplayFilter()
    (filtered,) = [*display.push(frame), *display.flush()]
    return np.ascontiguousarray(convert(filtered, "rgb24", RGB).to_ndarray())


def tone_map(pixels: np.ndarray, primaries: int, transfer: int) -> np.ndarray:
    """Convert a uint8 RGB image in PQ or HLG to SDR, in the same way as an HDR video."""
    frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
    frame.colorspace, frame.color_primaries, frame.color_trc = RGB, primaries, transfer
    return displayed_rgb(frame)


def _is_yuv(pixel_format: av.VideoFormat) -> bool:
    return not pixel_format.is_rgb and not pixel_format.has_palette and len(pixel_format.components) >= 3


def _complete_colour_tags(frame: av.VideoFrame) -> None:
    """Set the colour matrix and range that a player would assume where the video declares none."""
    if frame.colorspace == _SMPTE_170M:
        frame.colorspace = BT601
    if not _is_yuv(frame.format):
        return
    if frame.colorspace in (RGB, UNSPECIFIED):
        is_hd = frame.width >= 1280 or frame.height > 576
        frame.colorspace = BT709 if is_hd else BT601
    if frame.color_range != FULL:
        frame.color_range = FULL if frame.format.name.startswith("yuvj") else LIMITED


def _colour_filters(frame: av.VideoFrame, blacken_transparency: bool) -> Filters:
    """Return the filters that convert to 8-bit planar SDR. Most videos need none."""
    source = frame.format
    is_yuv = _is_yuv(source)
    target = "gbrp"
    if is_yuv:
        target = "yuv420p" if source.chroma_height(2) == 1 else "yuv444p"
    filters = []
    if blacken_transparency and (source.has_palette or any(component.is_alpha for component in source.components)):
        # Multiplying by alpha removes whatever colours the file hides in its transparent pixels.
        filters += [("scale", _SCALE_FLAGS), ("format", "gbrap"), ("premultiply", "inplace=1")]
        target = "gbrp"

    scale = _SCALE_FLAGS
    is_hdr = frame.color_trc in HDR_TRANSFERS
    needs_mapping = is_hdr or frame.color_primaries in WIDE_PRIMARIES
    if needs_mapping:
        scale += f":out_transfer=bt709:out_primaries=bt709:intent={'perceptual' if is_hdr else 'relative_colorimetric'}"
    if target != "gbrp":
        matrix = "bt601" if frame.colorspace == BT601 else "bt709"
        scale += f":out_color_matrix={matrix}:out_range={'pc' if frame.color_range == FULL else 'tv'}"
    has_other_matrix = is_yuv and frame.colorspace not in (BT601, BT709)
    if needs_mapping or has_other_matrix or source.name.replace("yuvj", "yuv") != target:
        filters += [("scale", scale), ("format", target)]
    return filters


def _orientation_filters(frame: av.VideoFrame) -> Filters:
    """Return the filters that apply the rotation and mirroring in the frame's display matrix."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return []
    # The matrix maps (x, y) to (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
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
