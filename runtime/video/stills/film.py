"""What Pillow lacks and FFmpeg has: DPX and OpenEXR frames, and tone mapping."""

from pathlib import Path
from typing import cast

import av
import numpy as np

from ...errors import InputError
from ..picture import RGB, convert
from ..reading.containers import open_container, reading, video_stream
from ..reading.display import Display
from .colour import from_linear


def size_of_film_frame(path: Path) -> tuple[int, int]:
    with open_container(str(path)) as container:
        decoder = video_stream(container, str(path)).codec_context
        return decoder.width, decoder.height


def read_film_frame(path: Path) -> np.ndarray:
    """uint8 RGB. OpenEXR holds linear light, already multiplied by its alpha. DPX's values are shown as they are."""
    with open_container(str(path)) as container, reading(str(path), "is truncated or damaged"):
        stream = video_stream(container, str(path))
        stream.codec_context.options = {**stream.codec_context.options, "err_detect": "explode"}
        frame = next(container.decode(stream), None)
        if frame is None:
            raise InputError(f"{path} is truncated or damaged. Replace or remove it.")
        if stream.codec_context.name != "exr":
            return _shown(frame)
    if frame.format.name.startswith(("gbr", "gray")):
        kind = {"16": "<f2", "32": "<f4"}.get(frame.format.name.partition("f")[2][:2])
        if kind:
            planes = [
                from_linear(np.frombuffer(cast(bytes, plane), kind).reshape(plane.height, -1)[:, : plane.width])
                for plane in frame.planes[:3]
            ]
            return np.dstack([planes[2], planes[0], planes[1]] if len(planes) == 3 else planes * 3)
    return _shown(frame)


def from_hdr(pixels: np.ndarray, primaries: int, transfer: int) -> np.ndarray:
    """uint8 RGB in PQ or HLG, tone mapped as a video is."""
    frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
    frame.colorspace, frame.color_primaries, frame.color_trc = RGB, primaries, transfer
    return _shown(frame)


def _shown(frame: av.VideoFrame) -> np.ndarray:
    display = Display()
    (shown,) = (*display.push(frame), *display.flush())
    return np.ascontiguousarray(convert(shown, "rgb24", RGB).to_ndarray())
