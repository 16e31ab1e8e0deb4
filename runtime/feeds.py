"""The way of a caller's frames through an engine, to maps of their own size: raw or refined."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from .arrays import Array, HostMemory, Memory
from .cuda.array import is_gpu_array
from .errors import InputError
from .images import resize
from .inputs import check_host_frame, memory_of
from .refinement import Found, Refiner, RgbView, fit_edges
from .resizing import resizer_for
from .scenes import CutFinder
from .schedule import Schedule
from .session import Session


class Feed(Protocol):
    def accept(self, given: Any) -> Any:
        """Check a caller's frame, and copy what `push` needs of it. This changes nothing in the feed."""

    def push(self, frame: Any) -> Iterator[Array]: ...

    def flush(self) -> Iterator[Array]: ...


def feed_for(first: Any, session: Session, output: str, refine: bool) -> Feed:
    """For a video whose first frame is `first`."""
    if refine:
        return _RefinedFeed(session)
    with session.use() as backend:
        return _RawFeed(session, memory_of(first, backend), output)


class _RawFeed:
    def __init__(self, session: Session, memory: Memory, output: str) -> None:
        self._session, self._on_gpu = session, not isinstance(memory, HostMemory)
        self._resizer, self._mapper = resizer_for(memory), Schedule(session, memory, output).mapper()
        self._cuts = CutFinder(memory) if session.spec.has_key_frames else None

    def accept(self, given: Any) -> tuple[Array, tuple[int, ...]]:
        if is_gpu_array(given) != self._on_gpu:
            raise InputError("Some frames are on a GPU and others in host memory. Keep a stream to one of them.")
        return self._resizer.to_network(given, self._session.spec.size)

    def push(self, frame: tuple[Array, tuple[int, ...]]) -> Iterator[Array]:
        pixels, shape = frame
        with self._session.use():
            after_cut = self._cuts is not None and self._cuts.comes_after_cut(pixels)
        return self._at_frame_size(self._mapper.push(pixels, shape, after_cut))

    def flush(self) -> Iterator[Array]:
        return self._at_frame_size(self._mapper.flush())

    def _at_frame_size(self, results: Iterator[tuple[tuple[int, ...], Array]]) -> Iterator[Array]:
        for shape, small in results:
            with self._session.use():
                resized = self._resizer.to_frame(small, shape)
            yield resized


class _RefinedFeed:
    def __init__(self, session: Session) -> None:
        self._size = session.spec.size
        self._refiner, self._cuts = Refiner(session), CutFinder(HostMemory())

    def accept(self, given: Any) -> np.ndarray:
        if is_gpu_array(given):
            raise InputError("Refinement takes frames in host memory. Copy them from the GPU, or leave refine off.")
        return check_host_frame(given).copy()

    def push(self, frame: np.ndarray) -> Iterator[Array]:
        after_cut = self._cuts.comes_after_cut(resize(frame, self._size, self._size))
        return map(_full_size, self._refiner.push(RgbView(frame), after_cut))

    def flush(self) -> Iterator[Array]:
        return map(_full_size, self._refiner.flush())


def _full_size(found: Found) -> np.ndarray:
    return np.divide(fit_edges(found), 255, dtype=np.float32)
