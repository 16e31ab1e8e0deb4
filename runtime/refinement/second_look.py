"""Finding the objects in the whole frame, and then running the engine again on a window around them."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from ..clips import CLIP_FRAMES, padded
from ..schedule import ClipQueue, Mapper, Schedule
from .borders import contained
from .following import Follower, objects_box, union, widened
from .look import Look
from .patch import Found, Patch
from .views import FrameView, Window


class SecondLook(Protocol):
    """Frames come back in order. As with a `Mapper`, read each result to its end before the next call."""

    def push(self, view: FrameView) -> Iterator[Found]: ...

    def end_shot(self) -> Iterator[Found]: ...

    def flush(self) -> Iterator[Found]:
        """After `end_shot`: the frames that wait for a batch to fill, or for a run."""


def second_look(schedule: Schedule) -> SecondLook:
    return _FrameByFrame(schedule) if schedule.session.spec.stream else _ClipByClip(schedule)


def _trusted(look: Look, saliency: np.ndarray) -> Patch | None:
    """None if the window has lost its objects, or cuts through one."""
    patch = look.patch(saliency)
    if look.is_whole:
        return patch
    kept = contained(patch, look.view.shape)
    return kept if kept and kept.logits.max() > 0 else None


class _ClipByClip:
    """The first look sees only each clip's first frame, four of them in one run, and a shot's last frame.

    So it adds a quarter to the work. A clip's window holds the objects as they are at its start and at the next one's.
    No window depends on a second look, so those can run in any batches.
    """

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._size = schedule, schedule.session.spec.size
        self._queue = ClipQueue[list[Look]](schedule)
        self._held: list[FrameView] = []  # From the start of a clip.
        self._boxes: list[np.ndarray | None] = []  # Of the first frames of those clips, as far as they are known.
        self._follower: Follower | None = None

    def push(self, view: FrameView) -> Iterator[Found]:
        self._held.append(view)
        if len(unseen := self._unseen()) == CLIP_FRAMES:
            self._look_first(unseen)
            yield from self._look_closely()

    def end_shot(self) -> Iterator[Found]:
        if self._held:
            ends_on_a_first_frame = len(self._held) % CLIP_FRAMES == 1
            self._look_first(self._unseen() + ([] if ends_on_a_first_frame else self._held[-1:]))
            self._boxes += self._boxes[-1:] if ends_on_a_first_frame else []
            yield from self._look_closely()
        self._boxes, self._follower = [], None

    def flush(self) -> Iterator[Found]:
        return self._checked(self._queue.flush())

    def _unseen(self) -> list[FrameView]:
        return self._held[len(self._boxes) * CLIP_FRAMES :: CLIP_FRAMES]

    def _look_first(self, views: list[FrameView]) -> None:
        if looks := [Look.at_whole(view) for view in views]:
            self._boxes += map(objects_box, map(Look.patch, looks, self._run_now(looks)))

    def _look_closely(self) -> Iterator[Found]:
        while len(self._boxes) > 1:
            views, self._held = self._held[:CLIP_FRAMES], self._held[CLIP_FRAMES:]
            self._follower = self._follower or Follower(views[0].shape)
            window = self._follower.follow(union(self._boxes.pop(0), self._boxes[0]), CLIP_FRAMES)
            looks = [Look(view, window) for view in views]
            yield from self._checked(self._queue.push(self._clip(looks), looks))

    def _checked(self, done: Iterator[tuple[list[Look], np.ndarray]]) -> Iterator[Found]:
        for looks, maps in done:
            patches = list(map(_trusted, looks, maps))
            for window in _wider(looks[0]):
                if all(patches):
                    break
                looks = [Look(look.view, window) for look in looks]
                again = map(_trusted, looks, self._run_now(looks))
                patches = [patch or other for patch, other in zip(patches, again, strict=True)]
            yield from (Found(look.view, patch) for look, patch in zip(looks, patches, strict=True) if patch)

    def _clip(self, looks: list[Look]) -> list[np.ndarray]:
        return padded([look.pixels(self._size) for look in looks])

    def _run_now(self, looks: list[Look]) -> np.ndarray:
        wait, maps = self._schedule.start([self._clip(looks)])
        wait()
        return np.asarray(maps)[0]


def _wider(look: Look) -> list[Window]:
    """The windows to try if a look is not trusted: twice its own, and then the whole frame, which always is."""
    twice = widened(np.array(look.window), np.array(look.window.shape[::-1]) / 2)
    return [Window.covering(twice, look.view.shape), Window.whole(look.view.shape)]


class _FrameByFrame:
    """Both looks see every frame, as two streams side by side.

    A frame's window comes from the first look at the frame before, so the second look adds no delay.
    """

    def __init__(self, schedule: Schedule) -> None:
        self._size = schedule.session.spec.size
        self._first: Mapper[Look] = schedule.mapper()
        self._second: Mapper[Look] = schedule.mapper()
        self._follower: Follower | None = None

    def push(self, view: FrameView) -> Iterator[Found]:
        look = Look.at_whole(view)
        for before, saliency in self._first.push(look.pixels(self._size), look):
            whole = before.patch(saliency)
            window = self._follow(before.view, whole)
            yield from _choose(whole, self._look_closely(view, window))

    def end_shot(self) -> Iterator[Found]:
        for last, saliency in self._first.flush():
            whole = last.patch(saliency)
            self._follow(last.view, whole)
            yield from _choose(whole, list(self._second.flush()))
        self._follower = None

    def flush(self) -> Iterator[Found]:
        return iter(())

    def _follow(self, view: FrameView, whole: Patch) -> Window:
        """A shot's first frame had no window when it came, so the second look catches up with it here."""
        is_first, self._follower = not self._follower, self._follower or Follower(view.shape)
        window = self._follower.follow(objects_box(whole), 1)
        if is_first:
            self._look_closely(view, window)
        return window

    def _look_closely(self, view: FrameView, window: Window) -> list[tuple[Look, np.ndarray]]:
        look = Look(view, window)
        return list(self._second.push(look.pixels(self._size), look))


def _choose(whole: Patch, done: list[tuple[Look, np.ndarray]]) -> list[Found]:
    return [Found(look.view, _trusted(look, saliency) or whole) for look, saliency in done]
