"""`Refiner`: the steps of refinement that need a video's frames in order."""

from collections import deque
from collections.abc import Iterator

from ..arrays import HostMemory
from ..schedule import Schedule
from ..session import Session
from .patch import Found
from .second_look import second_look
from .steadying import steadied
from .views import FrameView


class Refiner:
    """Finds the objects of one video. The work is done while a result is iterated, so read each to its end."""

    def __init__(self, session: Session) -> None:
        self._looks = second_look(Schedule(session, HostMemory()))
        self._shape: tuple[int, int] | None = None
        self._starts_shot: deque[bool] = deque()  # For each frame that is on its way.
        self._before: Found | None = None

    def push(self, view: FrameView, after_cut: bool) -> Iterator[Found]:
        """Give the frames that are now complete, in order. A change of size counts as a cut."""
        starts_shot, self._shape = after_cut or view.shape != self._shape, view.shape
        self._starts_shot.append(starts_shot)
        if starts_shot:
            yield from map(self._steady, self._looks.end_shot())
        yield from map(self._steady, self._looks.push(view))

    def flush(self) -> Iterator[Found]:
        self._shape = None
        yield from map(self._steady, self._looks.end_shot())
        yield from map(self._steady, self._looks.flush())

    def _steady(self, found: Found) -> Found:
        before = None if self._starts_shot.popleft() else self._before
        self._before = steadied(found, before) if before else found
        return self._before
