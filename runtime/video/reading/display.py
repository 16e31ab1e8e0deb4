"""From decoded frames to what a player shows, through FFmpeg's filters."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import av
import numpy as np

from ..colour_spaces import HDR_TRANSFERS, WIDE_PRIMARIES
from ..picture import BT601, BT709, FULL, LIMITED, RGB, UNSPECIFIED

_SMPTE_170M = 6  # Another name for BT.601's matrix.

Filters = tuple[tuple[str, str], ...]


class _Setup(NamedTuple):
    buffer: str
    filters: Filters


def _orientation(frame: av.VideoFrame) -> Filters:
    data = frame.side_data.get("DISPLAYMATRIX")
    if data is None:
        return ()
    # The matrix takes (x, y) to (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(data, np.int32)[:5].tolist()
    if min(abs(a), abs(b)) > 0.02 * max(abs(a), abs(b)):
        mirror = (("vflip", ""),) if a * d - b * c < 0 else ()
        return (*mirror, ("rotate", str(math.atan2(b, a))))
    if abs(b) > abs(a):
        way = {
            (True, True): "cclock_flip",
            (True, False): "clock",
            (False, True): "cclock",
            (False, False): "clock_flip",
        }
        return (("transpose", way[b > 0, c > 0]),)
    return tuple((name, "") for name, flipped in (("hflip", a < 0), ("vflip", d < 0)) if flipped)


class Display:
    """Gives one frame for each that it is given, in order. Deinterlacing holds one back until the next."""

    def __init__(self, codec: str = "") -> None:
        self._hides_colour = codec != "gif"  # FFmpeg shows a GIF's transparency as white, as a browser does.
        self._setup: _Setup | None = None
        self._graph: av.filter.Graph | None = None
        self._interlaced = False
        self._count = 0
        self.transposed = False

    def push(self, frame: av.VideoFrame) -> Iterator[av.VideoFrame]:
        setup = self._plan(frame)
        if setup != self._setup:
            yield from self.flush()
            self._setup, self._graph = setup, self._build(setup) if setup.filters else None
        if self._graph is None:
            yield frame
            return
        frame.pts, self._count = self._count, self._count + 1
        self._graph.push(frame)
        yield from self._pull()

    def flush(self) -> Iterator[av.VideoFrame]:
        if self._graph is not None:
            self._graph.push(None)
            yield from self._pull()

    def _pull(self) -> Iterator[av.VideoFrame]:
        with suppress(av.BlockingIOError, av.EOFError):
            while self._graph is not None:
                yield self._graph.vpull()

    def _plan(self, frame: av.VideoFrame) -> _Setup:
        pixels = frame.format
        is_rgb = pixels.is_rgb or pixels.has_palette or len(pixels.components) < 3
        if not is_rgb and frame.colorspace in (RGB, UNSPECIFIED):
            # Players take untagged HD as BT.709, and smaller sizes as BT.601.
            frame.colorspace = BT709 if frame.width >= 1280 or frame.height > 576 else BT601
        if frame.colorspace == _SMPTE_170M:
            frame.colorspace = BT601
        if not is_rgb and frame.color_range != FULL:
            frame.color_range = FULL if pixels.name.startswith("yuvj") else LIMITED
        self._interlaced |= bool(frame.interlaced_frame)
        turns = _orientation(frame)
        self.transposed = any(name == "transpose" for name, _ in turns)

        halved = not is_rgb and pixels.chroma_height(2) == 1
        layout = "gbrp" if is_rgb else "yuv420p" if halved else "yuv444p"
        filters: Filters = (("bwdif", "mode=send_frame:deint=interlaced"),) if self._interlaced else ()
        scale = "flags=bicubic+accurate_rnd+full_chroma_int"
        if self._hides_colour and (pixels.has_palette or any(part.is_alpha for part in pixels.components)):
            # What is transparent shows as black, whatever colour the file hides there.
            filters += (("scale", scale), ("format", "gbrap"), ("premultiply", "inplace=1"))
            layout = "gbrp"
        if frame.color_trc in HDR_TRANSFERS or frame.color_primaries in WIDE_PRIMARIES:
            intent = "perceptual" if frame.color_trc in HDR_TRANSFERS else "relative_colorimetric"
            scale += f":out_transfer=bt709:out_primaries=bt709:intent={intent}"
        if layout != "gbrp":
            matrix = "bt601" if frame.colorspace == BT601 else "bt709"
            scale += f":out_color_matrix={matrix}:out_range={'pc' if frame.color_range == FULL else 'tv'}"
        plain = pixels.name.replace("yuvj", "yuv") == layout and (is_rgb or frame.colorspace in (BT601, BT709))
        if not plain or "intent" in scale:
            filters += (("scale", scale), ("format", layout))
        # Flipping upside down only negates a stride, which NumPy cannot be given.
        filters += turns + ((("copy", ""),) if turns and turns[-1][0] == "vflip" else ())
        buffer = f"video_size={frame.width}x{frame.height}:pix_fmt={pixels.name}:time_base=1/25"
        return _Setup(f"{buffer}:colorspace={frame.colorspace}:range={frame.color_range}", filters)

    @staticmethod
    def _build(setup: _Setup) -> av.filter.Graph:
        graph = av.filter.Graph()
        chain = (("buffer", setup.buffer), *setup.filters, ("buffersink", ""))
        graph.link_nodes(*(graph.add(name, arguments or None) for name, arguments in chain)).configure()
        return graph
