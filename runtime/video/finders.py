"""How each mode gets its maps from an engine: raw or refined."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from ..arrays import HostMemory
from ..engine import Engine
from ..refinement import Found, Refiner, fit_edges
from ..schedule import Schedule
from .settings import Settings
from .shots import ShotFrame


class Finder(Protocol):
    """`push` and `flush` run the engine, and give a result for each frame, in order."""

    def push(self, frame: ShotFrame) -> Iterator[Any]: ...

    def flush(self) -> Iterator[Any]: ...

    def finish(self, found: Any) -> np.ndarray:
        """A result's map. This needs no engine and keeps no state, so another thread may do it."""


def finder_for(engine: Engine, settings: Settings) -> Finder:
    if settings.raw or settings.mode in ("boxes", "motion"):
        return _RawFinder(engine, "motion" if settings.mode == "motion" else "saliency")
    return _RefinedFinder(engine, full_size=settings.mode != "crop")


class _RawFinder:
    def __init__(self, engine: Engine, output: str) -> None:
        self._mapper = Schedule(engine.session, HostMemory(), output).mapper()

    def push(self, frame: ShotFrame) -> Iterator[np.ndarray]:
        return (saliency for _, saliency in self._mapper.push(frame.pixels, None, frame.after_cut))

    def flush(self) -> Iterator[np.ndarray]:
        return (saliency for _, saliency in self._mapper.flush())

    def finish(self, found: np.ndarray) -> np.ndarray:
        return found


class _RefinedFinder:
    def __init__(self, engine: Engine, full_size: bool) -> None:
        self._refiner, self._size, self._full_size = Refiner(engine.session), engine.spec.size, full_size

    def push(self, frame: ShotFrame) -> Iterator[Found]:
        return self._refiner.push(frame.picture, frame.after_cut)

    def flush(self) -> Iterator[Found]:
        return self._refiner.flush()

    def finish(self, found: Found) -> np.ndarray:
        return fit_edges(found) if self._full_size else found.small_map(self._size)
