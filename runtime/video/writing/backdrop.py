"""What `replace` puts behind the object: a colour, a picture, or a video that plays along and loops."""

from collections.abc import Generator
from contextlib import closing

import av
import cv2
import numpy as np

from ...errors import InputError
from ..picture import RGB, convert, planes
from ..reading.locations import display_name, is_file
from ..reading.source import Source

_ROUNDING = 0.001  # Seconds. Some containers keep times only to this.


class Backdrop:
    """`name` is a file or one of FFmpeg's colours. Its planes come in `layout`, with `matrix`."""

    def __init__(self, name: str, layout: str, matrix: int) -> None:
        self._layout, self._matrix = layout, matrix
        self.notes: list[str] = []
        self._frames = self._play(name)
        _, self._frame = next(self._frames)
        self._next = next(self._frames, None)
        self._start: float | None = None
        self._fitted: list[np.ndarray] = []

    def at(self, seconds: float, height: int, width: int) -> list[np.ndarray]:
        """Scaled and cropped to cover a frame. It starts to play at the first time that is asked for."""
        self._start = seconds if self._start is None else self._start
        while self._next and self._next[0] <= seconds - self._start + _ROUNDING:
            self._frame, self._next, self._fitted = self._next[1], next(self._frames, None), []
        if not self._fitted or self._fitted[0].shape != (height, width):
            image = _cover(convert(self._frame, "rgb24", RGB).to_ndarray(), height, width)
            self._fitted = planes(convert(av.VideoFrame.from_ndarray(image, "rgb24"), self._layout, self._matrix))
        return self._fitted

    def close(self) -> None:
        self._frames.close()

    def _play(self, name: str) -> Generator[tuple[float, av.VideoFrame], None, None]:
        """Each frame with the time at which it appears. Only a video has more than one, and it never ends."""
        if not is_file(name):
            yield 0, _colour(name)
            return
        loop_start = 0.0
        while True:
            count, first = 0, 0.0
            with Source(name) as source, closing(source.pictures()) as pictures:
                for picture in pictures:
                    first, count = first if count else picture.seconds, count + 1
                    self.notes = max(self.notes, source.notes(), key=len) if loop_start else source.notes()
                    yield loop_start + picture.seconds - first, picture.frame
            if count == 1:
                return
            loop_start += picture.seconds - first + float(picture.duration * picture.time_base)


def _cover(image: np.ndarray, height: int, width: int) -> np.ndarray:
    scale = min(image.shape[0] / height, image.shape[1] / width)
    rows, columns = max(round(height * scale), 1), max(round(width * scale), 1)
    top, left = (image.shape[0] - rows) // 2, (image.shape[1] - columns) // 2
    way = cv2.INTER_AREA if scale > 1 else cv2.INTER_CUBIC
    return cv2.resize(image[top : top + rows, left : left + columns], (width, height), interpolation=way)


def _colour(name: str) -> av.VideoFrame:
    graph = av.filter.Graph()
    try:
        graph.link_nodes(
            graph.add("color", color=name, size="2x2"), graph.add("format", "rgb24"), graph.add("buffersink")
        )
    except av.FFmpegError:
        raise InputError(
            f"--background {display_name(name)} is neither a file nor a colour. "
            "Give an image, a video, a name or #rrggbb."
        ) from None
    graph.configure()
    return graph.vpull()
