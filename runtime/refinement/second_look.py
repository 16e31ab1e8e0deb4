"""Finding the objects in the whole frame, and then running the engine again on a window around them."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from ..clips import CLIP_FRAMES, padded
from ..schedule import ClipQueue, Mapper, Schedule
from .borders import contained
from .following import Follower, objects_box, union, widened
from .look import Look
from .newcomers import has_news, thumbnail_of
from .patch import Found, Patch
from .views import FrameView, Window

KEY_FRAME = 1  # An engine with key frames finds in a clip only what this frame of it shows.
MOST_OUTSIDE = 0.1  # The share of the objects' area that may lie outside a stream engine's window.


class SecondLook(Protocol):
    """Frames come back in order. As with a `Mapper`, read each result to its end before the next call."""

    def push(self, view: FrameView) -> Iterator[Found]: ...

    def end_shot(self) -> Iterator[Found]: ...

    def flush(self) -> Iterator[Found]:
        """After `end_shot`: the frames that wait for a batch to fill, or for a run."""


def second_look(schedule: Schedule) -> SecondLook:
    return _FrameByFrame(schedule) if schedule.session.spec.stream else _ClipByClip(schedule)


def _trusted(look: Look, saliency: np.ndarray) -> Patch | None:
    """The patch of a second look. None if its window has lost its objects, or cuts through one."""
    patch = look.patch(saliency)
    if look.is_whole:
        return patch
    kept = contained(patch, look.view.shape)
    return kept if kept and kept.logits.max() > 0 else None


class _Glimpse(NamedTuple):
    """What the first look found in a frame, and the thumbnail of the frame whose objects it could find."""

    box: np.ndarray | None
    known: np.ndarray


class _ClipByClip:
    """The first look sees only each clip's first frame, four of them in one run, and a shot's last frame.

    So it adds a quarter to the work. A clip's window holds the objects as they are at its start and at the next one's.
    Only a clip in which something new shows outside that window gets a first look of its own.
    No window depends on a second look, so those can run in any batches.
    """

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._size = schedule, schedule.session.spec.size
        self._has_key_frames = schedule.session.spec.has_key_frames
        self._queue = ClipQueue[list[Look]](schedule)
        self._held: list[FrameView] = []  # From the start of a clip.
        self._glimpses: list[_Glimpse] = []  # Of the first frames of those clips, as far as they were looked at.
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
            # Every clip needs a glimpse at its end too. For a clip of one frame, that is the one at its start.
            self._glimpses += self._glimpses[-1:] if ends_on_a_first_frame else []
            yield from self._look_closely()
        self._glimpses, self._follower = [], None

    def flush(self) -> Iterator[Found]:
        return self._checked(self._queue.flush())

    def _unseen(self) -> list[FrameView]:
        return self._held[len(self._glimpses) * CLIP_FRAMES :: CLIP_FRAMES]

    def _look_first(self, views: list[FrameView]) -> None:
        if not views:
            return
        if self._has_key_frames:
            known = [thumbnail_of(padded(views)[KEY_FRAME])] * len(views)
        else:
            known = list(map(thumbnail_of, views))
        self._glimpses += map(_Glimpse, self._boxes_in(views), known)

    def _boxes_in(self, views: list[FrameView]) -> list[np.ndarray | None]:
        looks = [Look.at_whole(view) for view in views]
        return list(map(objects_box, map(Look.patch, looks, self._run_now(looks))))

    def _look_closely(self) -> Iterator[Found]:
        while len(self._glimpses) > 1:
            views, self._held = self._held[:CLIP_FRAMES], self._held[CLIP_FRAMES:]
            window = self._follow(views, self._glimpses.pop(0), self._glimpses[0])
            looks = [Look(view, window) for view in views]
            yield from self._checked(self._queue.push(self._clip(looks), looks))

    def _follow(self, views: list[FrameView], start: _Glimpse, end: _Glimpse) -> Window:
        """The window for one clip."""
        self._follower = self._follower or Follower(views[0].shape)
        window = self._follower.follow(box := union(start.box, end.box), CLIP_FRAMES)
        unseen = [padded(views)[KEY_FRAME]] if self._has_key_frames else views[1:]
        if any(has_news(view, start.known, window) for view in unseen):
            return self._follower.follow(union(box, *self._boxes_in(views)), 0)
        return window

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
    """The windows to try if a look is not trusted: twice its own, and then the whole frame, which is always trusted."""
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
    """The first look stands in for a second that is not trusted, or whose window lacks an object that has just come."""
    return [
        Found(look.view, (_holds_the_objects(look.window, whole) and _trusted(look, saliency)) or whole)
        for look, saliency in done
    ]


def _holds_the_objects(window: Window, whole: Patch) -> bool:
    solid = whole.logits > 0
    inside = solid[window.scaled(whole.window.shape, solid.shape).slices]
    return bool(inside.sum() >= (1 - MOST_OUTSIDE) * solid.sum())
