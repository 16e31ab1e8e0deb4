"""`Live`: a video whose frames are pushed one by one."""

import threading
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from .arrays import CudaArray, Map, Pixels
from .cuda.array import DeviceArray
from .session import Session

if TYPE_CHECKING:
    from .feeds import Feed


class Live:
    """One video on an engine, from `Engine.live`. Many can share the engine, and each may be used from any thread."""

    def __init__(self, session: Session, output: str, refine: bool) -> None:
        self._session, self._output, self._refine = session, output, refine
        self._feed: Feed | None = None
        self._lock = threading.Lock()

    @overload
    def push(self, frame: np.ndarray) -> list[Map]: ...
    @overload
    def push(self, frame: CudaArray) -> list[DeviceArray]: ...
    @overload
    def push(self, frame: Pixels) -> list[Any]: ...
    def push(self, frame: Any) -> list[Any]:
        """Take a uint8 RGB frame (H, W, 3), and give the maps that are now complete, in order. There may be none.

        The frame's memory may be reused at once. A frame that is refused with an InputError changes nothing.
        After any other error, the frames that were waiting get no maps, and the next frame starts a new video.
        """
        with self._lock:
            return list(self._push(frame))

    def flush(self) -> list[Any]:
        """End the video, and give the maps of the frames that were still waiting. The next frame starts a new one."""
        with self._lock:
            return list(self._flush())

    def run(self, frames: Iterable[Any]) -> Iterator[Any]:
        """Push each frame and then flush, while the result is iterated. It holds one full-size map at a time."""
        for maps in map(self._push, frames):
            yield from maps
        yield from self._flush()

    def _push(self, given: Any) -> Iterator[Any]:
        from .feeds import feed_for  # OpenCV takes longer to import than all the rest.

        feed = self._feed or feed_for(given, self._session, self._output, self._refine)
        with self._session.use():
            frame = feed.accept(given)
        return self._advance(feed, frame)

    def _advance(self, feed: "Feed", frame: Any) -> Iterator[Any]:
        self._feed = None  # A feed that fails on the way is in no state to go on.
        yield from feed.push(frame)
        self._feed = feed

    def _flush(self) -> Iterator[Any]:
        feed, self._feed = self._feed, None
        return feed.flush() if feed else iter(())
