"""The order of an engine's runs, for a batch of clips and for frames that come one by one."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from .arrays import Array, Memory
from .clips import CLIP_FRAMES, Clip, Cutter
from .session import Session, Wait

Tag = TypeVar("Tag")


class Mapper(Protocol[Tag]):
    """Turns the frames of a video into maps at the network's size, in order. Each comes back with its frame's tag.

    The work is done while a result is iterated, so read each to its end before the next call.
    """

    def push(self, pixels: Array, tag: Tag, after_cut: bool = False) -> Iterator[tuple[Tag, Any]]:
        """Take a frame (S, S, 3), and give the maps that are now complete. No frame sees across a cut."""

    def flush(self) -> Iterator[tuple[Tag, Any]]:
        """Give the remaining maps. The next frame starts a new video."""


@dataclass(frozen=True)
class Schedule:
    """`memory` holds the pixels and the maps. `output` is saliency or motion."""

    session: Session
    memory: Memory
    output: str = "saliency"

    def mapper(self) -> Mapper[Any]:
        return _StreamMapper(self) if self.session.spec.stream else _ClipMapper(self)

    def run_clips(self, clips: Array, maps: Array) -> None:
        """Fill `maps` (B, ., S, S) from `clips` (B, 4, S, S, 3)."""
        spec = self.session.spec
        if spec.stream:
            self._run_as_videos(clips, dict.fromkeys(range(len(clips)), [False] * (CLIP_FRAMES - 1)), maps)
            return
        waits: list[Wait] = []
        cuts: list[list[bool]] = []
        for start in range(0, len(clips), spec.max_batch):
            batch = slice(start, start + spec.max_batch)
            waits.append(self.session.submit({"clips": clips[batch]}, {self.output: maps[batch]}))
            if spec.has_key_frames:  # Few clips have a cut, so the search goes on while the GPU runs them all.
                cuts += self._find_cuts(clips[batch])
        for wait in waits:
            wait()
        self._run_as_videos(clips, {index: found for index, found in enumerate(cuts) if any(found)}, maps)

    def start(self, clips: Sequence[Sequence[Array]]) -> tuple[Wait, Array]:
        """Start one run on clips of four frames each. The maps (B, ., S, S) are complete after the wait."""
        spec = self.session.spec
        with self.session.use():
            pixels = self.memory.empty(spec.inputs["clips"].at(len(clips)), np.uint8)
            self.memory.concatenate([frame for clip in clips for frame in clip], pixels)
            maps = self.memory.empty(spec.outputs[self.output].at(len(clips)))
        return self.session.submit({"clips": pixels}, {self.output: maps}), maps

    def new_map(self) -> Array:
        with self.session.use():
            return self.memory.empty((self.session.spec.size, self.session.spec.size))

    def no_motion(self) -> Array:
        with self.session.use():
            self.memory.zero(result := self.new_map())
        return result

    def _find_cuts(self, clips: Array) -> list[list[bool]]:
        """For each clip, whether there is a cut between each pair of neighbouring frames."""
        from .scenes import cuts_in_clips  # OpenCV takes longer to import than all the rest.

        with self.session.use():
            return cuts_in_clips(clips, self.memory)

    def _run_as_videos(self, clips: Array, cuts: dict[int, list[bool]], maps: Array) -> None:
        """Fill the maps of the clips that `cuts` names, by running each as a video with those cuts."""
        mapper = self.mapper()

        def results() -> Iterator[tuple[int, Array]]:
            for index, found in cuts.items():
                for pixels, after_cut in zip(_items(_item(clips, index)), [True, *found], strict=True):
                    yield from mapper.push(pixels, index, after_cut)
            yield from mapper.flush()

        parts = []
        for index, result in results():
            parts.append(result)
            if len(parts) == CLIP_FRAMES:
                with self.session.use():  # A video's last frame has a motion map, and a clip's has none.
                    self.memory.concatenate(parts[: maps.shape[1]], _item(maps, index))
                parts = []


class ClipQueue(Generic[Tag]):
    """Gathers clips into batches, and keeps as many runs under way as the back end can overlap."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._batch: list[tuple[Sequence[Array], Tag]] = []
        self._under_way: deque[tuple[Wait, Array, list[Tag]]] = deque()

    def push(self, clip: Sequence[Array], tag: Tag) -> Iterator[tuple[Tag, Any]]:
        """Give the maps (., S, S) of the clips that are now complete, each with its tag."""
        self._batch.append((clip, tag))
        if len(self._batch) == self._schedule.session.spec.max_batch:
            yield from self._start_batch()

    def flush(self) -> Iterator[tuple[Tag, Any]]:
        if self._batch:
            yield from self._start_batch()
        while self._under_way:
            yield from self._finish_oldest()

    def _start_batch(self) -> Iterator[tuple[Tag, Array]]:
        batch, self._batch = self._batch, []
        self._under_way.append((*self._schedule.start([clip for clip, _ in batch]), [tag for _, tag in batch]))
        if len(self._under_way) == self._schedule.session.depth:
            yield from self._finish_oldest()

    def _finish_oldest(self) -> Iterator[tuple[Tag, Array]]:
        wait, maps, tags = self._under_way.popleft()
        wait()
        return zip(tags, _items(maps), strict=True)


class _ClipMapper(Generic[Tag]):
    """A clip engine's `Mapper`."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._is_motion = schedule, schedule.output == "motion"
        self._cutter = Cutter[tuple[Array, Tag]](for_pairs=self._is_motion)
        self._queue = ClipQueue[Clip[tuple[Array, Tag]]](schedule)

    def push(self, pixels: Array, tag: Tag, after_cut: bool = False) -> Iterator[tuple[Tag, Array]]:
        ended = self._cutter.flush() if after_cut else []
        return self._run(ended + self._cutter.push((pixels, tag)))

    def flush(self) -> Iterator[tuple[Tag, Array]]:
        yield from self._run(self._cutter.flush())
        yield from self._by_frame(self._queue.flush())

    def _run(self, clips: list[Clip[tuple[Array, Tag]]]) -> Iterator[tuple[Tag, Array]]:
        for clip in clips:
            yield from self._by_frame(self._queue.push([pixels for pixels, _ in clip.frames], clip))

    def _by_frame(self, done: Iterator[tuple[Clip[tuple[Array, Tag]], Array]]) -> Iterator[tuple[Tag, Array]]:
        for clip, maps in done:
            tags = [tag for _, tag in clip.frames]
            yield from zip(tags[: clip.kept], _items(maps), strict=False)
            if self._is_motion and clip.ends:
                yield tags[-1], self._schedule.no_motion()


class _StreamMapper(Generic[Tag]):
    """A stream engine's `Mapper`. A step encodes one frame, and decodes an earlier one from the states."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._delay = schedule, 2 if schedule.output == "motion" else 1
        with schedule.session.use() as backend:
            self._states = [backend.state() for _ in range(3)]
        self._waiting: deque[Tag] = deque()
        self._last: Array | None = None
        self._steps = 0

    def push(self, pixels: Array, tag: Tag, after_cut: bool = False) -> Iterator[tuple[Tag, Array]]:
        if after_cut:
            yield from self.flush()
        self._waiting.append(tag)
        self._last = pixels
        yield from self._step(pixels)

    def flush(self) -> Iterator[tuple[Tag, Array]]:
        if self._last is not None:
            yield from self._step(self._last)  # The last frame is its own successor.
        self._last, self._steps = None, 0
        if self._waiting:  # It has nothing to move towards.
            yield self._waiting.popleft(), self._schedule.no_motion()

    def _step(self, pixels: Array) -> Iterator[tuple[Tag, Array]]:
        t, states, schedule = self._steps, self._states, self._schedule
        self._steps += 1
        inputs = {"frame": _as_batch(pixels), "before": states[max(t - 2, 0) % 3], "current": states[(t - 1) % 3]}
        outputs = {"next": states[t % 3]}
        if t < self._delay:
            schedule.session.submit(inputs, outputs)
            return
        result = schedule.new_map()
        schedule.session.submit(inputs, outputs | {schedule.output: _as_batch(result)})()
        yield self._waiting.popleft(), result


def _item(array: Array, index: int) -> Array:
    return array[index : index + 1].reshape(array.shape[1:])


def _items(array: Array) -> Iterator[Array]:
    return (_item(array, index) for index in range(len(array)))


def _as_batch(picture: Array) -> Array:
    """As a stream engine's tensors are: one clip of one frame."""
    return picture.reshape((1, 1, *picture.shape))
