"""The colour, image or looping video that the modes replace and overlay blend with each frame."""

import math
from collections.abc import Generator
from contextlib import closing
from fractions import Fraction

import av
import av.filter
import cv2
import numpy as np

from ...errors import InputError
from ..frame import RGB, Frame, convert, planes
from ..reading.locations import display_name, is_file
from ..reading.source import Source
from ..threads import StopCheck

TIMESTAMP_TOLERANCE = 0.001  # Times this many seconds apart are equal, since some containers round to milliseconds.


class Background:
    """A background in the pixel format `layout` with the colour `matrix`.

    `name` is a file's path, or a colour in FFmpeg's syntax. Once `stopped`, a video stays at the frame it has reached.
    """

    def __init__(self, name: str, layout: str, matrix: int, stopped: StopCheck) -> None:
        self._name, self._layout, self._matrix, self._stopped = name, layout, matrix, stopped
        self.notes: list[str] = []
        self._loop_start: float | None = None  # The input's time, in seconds, at which the current loop began.
        self._loop_seconds = math.inf  # The length of a loop is known only once a video has played to its end.
        self._cached_planes: list[np.ndarray] = []
        self._cache_key: tuple[int, tuple[int, int], Fraction] | None = None
        self._rewind()

    def _rewind(self) -> None:
        self._frames = self._read()
        self._current = next(self._frames)
        self._first_seconds = self._current.seconds
        self._upcoming = next(self._frames, None)

    def planes_behind(self, frame: Frame) -> list[np.ndarray]:
        """Return the background at the time of `frame`, resized to cover it. A video starts at the first call."""
        self._advance_to(frame.seconds)
        key = self._current.pts, frame.shape, frame.pixel_aspect
        if key != self._cache_key:
            resized = av.VideoFrame.from_ndarray(_resize_to_cover(self._current, frame), "rgb24")
            self._cached_planes, self._cache_key = planes(convert(resized, self._layout, self._matrix)), key
        return self._cached_planes

    def close(self) -> None:
        self._frames.close()

    def _advance_to(self, seconds: float) -> None:
        """Decode up to the frame that shows at this time of the input. Whole loops are skipped without decoding."""
        if self._loop_start is None:
            self._loop_start = seconds
        while not self._stopped():
            position = seconds - self._loop_start + TIMESTAMP_TOLERANCE
            if position >= self._loop_seconds:
                self._loop_start += position // self._loop_seconds * self._loop_seconds
                self.close()
                self._rewind()
            elif self._upcoming and self._upcoming.seconds - self._first_seconds <= position:
                current = self._current = self._upcoming
                self._upcoming = next(self._frames, None)
                if self._upcoming is None:
                    self._loop_seconds = (
                        float((current.pts + current.duration) * current.time_base) - self._first_seconds
                    )
            else:
                return

    def _read(self) -> Generator[Frame, None, None]:
        """Yield the frames of one loop. A colour or an image has a single frame."""
        if not is_file(self._name):
            yield Frame(_colour_frame(self._name), 0, 1, time_base=Fraction(1), pixel_aspect=Fraction(1))
            return
        with Source(self._name) as source, closing(source.frames()) as frames:
            for frame in frames:
                if self._loop_seconds == math.inf:  # Later loops would only find the same damage again.
                    self.notes = source.notes()
                yield frame


def _resize_to_cover(background: Frame, frame: Frame) -> np.ndarray:
    """Crop the centre of `background` to the shape in which `frame` is displayed, and return RGB of its size."""
    image = convert(background.av_frame, "rgb24", RGB).to_ndarray()
    height, width = frame.shape
    # The frame is displayed as wide as this many of the background's pixels, if the rows of both are equally high.
    shown_width = float(width * frame.pixel_aspect / background.pixel_aspect)
    scale = min(image.shape[0] / height, image.shape[1] / shown_width)
    rows, columns = max(round(height * scale), 1), max(round(shown_width * scale), 1)
    top, left = (image.shape[0] - rows) // 2, (image.shape[1] - columns) // 2
    interpolation = cv2.INTER_AREA if rows > height or columns > width else cv2.INTER_CUBIC
    return cv2.resize(image[top : top + rows, left : left + columns], (width, height), interpolation=interpolation)


def _colour_frame(name: str) -> av.VideoFrame:
    """Let FFmpeg parse a colour, by drawing a tiny frame of it."""
    graph = av.filter.Graph()
    try:
        colour = graph.add("color", color=name, size="2x2")
    except av.FFmpegError:
        raise InputError(
            f"--background {display_name(name)} is neither a file nor a colour. "
            "Give an image, a video, a colour name or #rrggbb."
        ) from None
    graph.link_nodes(colour, graph.add("format", "rgb24"), graph.add("buffersink")).configure()
    return graph.vpull()
