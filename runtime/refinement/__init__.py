"""Refinement: from a video's frames to steady maps whose edges follow the image, with any engine.

1. `crop_pass` finds the objects in the whole frame, and runs the engine again on the region of interest around them.
2. `smoothing` blends each result with the previous frame's result, along the optical flow.
3. `edges` enlarges the result to the frame's size, and fits its edges to the frame's colours.
4. For a cut-out, `colours` removes the old background from the colours at those edges.

`Refiner` does the first two steps, which need the frames in order. `regions` has the types that all steps share.
"""

from collections import deque
from collections.abc import Iterator
from typing import Generic

from ..schedule import Scheduler, Tag
from ..views import FrameView, Region, RgbView
from .crop_pass import ClipPasses, StreamPasses
from .edges import fit_edges
from .regions import RegionLogits
from .smoothing import smooth

__all__ = ["FrameView", "Refiner", "Region", "RegionLogits", "RgbView", "fit_edges"]


class Refiner(Generic[Tag]):
    """Takes a `FrameView` of each frame of one video, and yields its `RegionLogits`, as a `schedule.Mapper` does."""

    def __init__(self, schedule: Scheduler) -> None:
        self._passes = StreamPasses(schedule) if schedule.session.spec.stream else ClipPasses(schedule)
        self._shape: tuple[int, int] | None = None
        # For each frame that has no result yet: its view, its tag, and whether it starts a shot.
        self._waiting: deque[tuple[FrameView, Tag, bool]] = deque()
        self._previous: tuple[FrameView, RegionLogits] | None = None

    def push(self, view: FrameView, tag: Tag, after_cut: bool = False) -> Iterator[tuple[Tag, RegionLogits]]:
        """Yield the results that are now complete, in order. A change of the frame's size counts as a cut."""
        starts_shot = after_cut or view.shape != self._shape
        self._shape = view.shape
        self._waiting.append((view, tag, starts_shot))
        if starts_shot:
            yield from map(self._smooth, self._passes.end_shot())
        yield from map(self._smooth, self._passes.push(view))

    def flush(self) -> Iterator[tuple[Tag, RegionLogits]]:
        self._shape = None
        yield from map(self._smooth, self._passes.flush())

    def _smooth(self, patch: RegionLogits) -> tuple[Tag, RegionLogits]:
        view, tag, starts_shot = self._waiting.popleft()
        if self._previous and not starts_shot:
            patch = smooth(view, patch, *self._previous)
        self._previous = view, patch
        return tag, patch
