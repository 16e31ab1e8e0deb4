"""Scheduling an engine's runs, for a batch of clips and for frames that arrive one by one.

There are two kinds of engine. A clip engine takes four frames in each run, and returns their maps. A stream engine
takes one frame in each run, and keeps the features of earlier frames in state tensors.

In shapes, B is the number of clips, T is the number of maps for each clip, and S is the side of the network's input.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from .arrays import Array, Memory
from .clips import CLIP_FRAMES, Clip, ClipSplitter
from .session import Session, Wait

Tag = TypeVar("Tag")  # A label that the caller passes with a frame or clip, and gets back with its result.


class Mapper(Protocol[Tag]):
    """Turns the frames of one video into maps at the network's size, in order, with either kind of engine.

    The methods do their work only while their results are iterated, so exhaust each result before the next call.
    """

    def push(self, frame: Any, tag: Tag, after_cut: bool = False, /) -> Iterator[tuple[Tag, Any]]:
        """Take a frame (S, S, 3), and yield the maps that are now complete. No map depends on frames across a cut."""

    def flush(self) -> Iterator[tuple[Tag, Any]]:
        """Yield the remaining maps. The next frame starts a new video."""


@dataclass(frozen=True)
class Scheduler:
    """Runs an engine for one `output`, "saliency" or "motion", on pixels and maps that are in `memory`."""

    session: Session
    memory: Memory
    output: str = "saliency"

    def mapper(self) -> Mapper[Any]:
        return _StreamMapper(self) if self.session.spec.stream else _ClipMapper(self)

    def run_clips(self, clips: Array, maps: Array) -> None:
        """Fill `maps` (B, T, S, S) from `clips` (B, 4, S, S, 3). T is 4 for saliency and 3 for motion."""
        spec = self.session.spec
        if spec.stream:
            no_cuts = [False] * (CLIP_FRAMES - 1)
            self._run_as_videos(clips, dict.fromkeys(range(len(clips)), no_cuts), maps)
            return
        waits: list[Wait] = []
        cuts: list[list[bool]] = []
        for start in range(0, len(clips), spec.max_batch):
            batch = slice(start, start + spec.max_batch)
            waits.append(self.session.submit({"clips": clips[batch]}, {self.output: maps[batch]}))
            # With key frames, all frames of a clip use the deep features of one of them, so a cut gives wrong maps.
            # Few clips have a cut, so search while the GPU runs all clips, and afterwards run only those clips again.
            if spec.has_key_frames:
                cuts += self._find_cuts(clips[batch])
        for wait in waits:
            wait()
        self._run_as_videos(clips, {index: flags for index, flags in enumerate(cuts) if any(flags)}, maps)

    def start(self, clips: Sequence[Sequence[Array]]) -> tuple[Wait, Array]:
        """Start one run on clips of four frames each. Return a function that waits, and the maps that it fills."""
        spec = self.session.spec
        with self.session.use():
            pixels = self.memory.empty(spec.inputs["clips"].at(len(clips)), np.uint8)
            self.memory.concatenate([frame for clip in clips for frame in clip], pixels)
            maps = self.memory.empty(spec.outputs[self.output].at(len(clips)))
        return self.session.submit({"clips": pixels}, {self.output: maps}), maps

    def new_map(self) -> Array:
        with self.session.use():
            return self.memory.empty((self.session.spec.size, self.session.spec.size))

    def zero_map(self) -> Array:
        result = self.new_map()
        with self.session.use():
            self.memory.zero(result)
        return result

    def _find_cuts(self, clips: Array) -> list[list[bool]]:
        """For each clip, whether there is a cut between each pair of neighbouring frames."""
        from . import scenes  # It needs OpenCV, which is slow to import, so import it only when needed.

        frames = clips.reshape((len(clips) * CLIP_FRAMES, *clips.shape[2:]))
        with self.session.use():
            rows = self.memory.read_rows(frames, scenes.THUMBNAIL_SIDE)  # Only these rows are downloaded from a GPU.
        return [scenes.find_cuts(rows[start : start + CLIP_FRAMES]) for start in range(0, len(rows), CLIP_FRAMES)]

    def _run_as_videos(self, clips: Array, cuts: dict[int, list[bool]], maps: Array) -> None:
        """Fill the maps of some clips by running each as a video. `cuts` maps their indices to their cut flags."""
        parts = []
        for index, result in self._map_frames(clips, cuts):
            parts.append(result)
            if len(parts) == CLIP_FRAMES:
                with self.session.use():
                    # A mapper yields four motion maps for four frames, but a clip has three, so drop the last.
                    self.memory.concatenate(parts[: maps.shape[1]], _item(maps, index))
                parts = []

    def _map_frames(self, clips: Array, cuts: dict[int, list[bool]]) -> Iterator[tuple[int, Array]]:
        mapper = self.mapper()
        for index, flags in cuts.items():
            for pixels, after_cut in zip(_items(_item(clips, index)), [True, *flags], strict=True):
                yield from mapper.push(pixels, index, after_cut)
        yield from mapper.flush()


class ClipQueue(Generic[Tag]):
    """Gathers clips into batches, and keeps as many runs in flight as the back end can overlap."""

    def __init__(self, schedule: Scheduler) -> None:
        self._schedule = schedule
        self._batch: list[tuple[Sequence[Array], Tag]] = []
        self._in_flight: deque[tuple[Wait, Array, Sequence[Tag]]] = deque()

    def push(self, clip: Sequence[Array], tag: Tag) -> Iterator[tuple[Tag, Any]]:
        """Yield the maps (T, S, S) of the clips that are now complete, each with its tag."""
        self._batch.append((clip, tag))
        if len(self._batch) == self._schedule.session.spec.max_batch:
            yield from self._start_batch()

    def flush(self) -> Iterator[tuple[Tag, Any]]:
        if self._batch:
            yield from self._start_batch()
        while self._in_flight:
            yield from self._finish_oldest()

    def _start_batch(self) -> Iterator[tuple[Tag, Array]]:
        clips, tags = zip(*self._batch, strict=True)
        self._batch = []
        wait, maps = self._schedule.start(clips)
        self._in_flight.append((wait, maps, tags))
        if len(self._in_flight) == self._schedule.session.max_in_flight:
            yield from self._finish_oldest()

    def _finish_oldest(self) -> Iterator[tuple[Tag, Array]]:
        wait, maps, tags = self._in_flight.popleft()
        wait()
        return zip(tags, _items(maps), strict=True)


class _ClipMapper(Generic[Tag]):
    """The `Mapper` for a clip engine."""

    def __init__(self, schedule: Scheduler) -> None:
        self._schedule = schedule
        self._is_motion = schedule.output == "motion"
        self._splitter = ClipSplitter[tuple[Array, Tag]](for_pairs=self._is_motion)
        self._queue = ClipQueue[Clip[tuple[Array, Tag]]](schedule)

    def push(self, pixels: Array, tag: Tag, after_cut: bool = False) -> Iterator[tuple[Tag, Array]]:
        ended = self._splitter.flush() if after_cut else []
        return self._run(ended + self._splitter.push((pixels, tag)))

    def flush(self) -> Iterator[tuple[Tag, Array]]:
        yield from self._run(self._splitter.flush())
        yield from self._by_frame(self._queue.flush())

    def _run(self, clips: list[Clip[tuple[Array, Tag]]]) -> Iterator[tuple[Tag, Array]]:
        for clip in clips:
            yield from self._by_frame(self._queue.push([pixels for pixels, _ in clip.frames], clip))

    def _by_frame(self, done: Iterator[tuple[Clip[tuple[Array, Tag]], Array]]) -> Iterator[tuple[Tag, Array]]:
        for clip, maps in done:
            tags = [tag for _, tag in clip.frames]
            yield from zip(tags[: clip.kept], _items(maps), strict=False)
            if self._is_motion and clip.ends_shot:  # A shot's last frame has no next frame, so its motion is zero.
                yield tags[-1], self._schedule.zero_map()


class _StreamMapper(Generic[Tag]):
    """The `Mapper` for a stream engine. Each step encodes one frame, and decodes an earlier one from saved features.

    When the input `frame` is frame t+1, the state tensors `before` and `current` hold the features of frames t-1 and t,
    and `next` receives those of frame t+1. That step outputs the saliency of frame t and the motion from t-1 to t.
    """

    def __init__(self, schedule: Scheduler) -> None:
        self._schedule = schedule
        self._delay = 2 if schedule.output == "motion" else 1  # A frame's map is decoded this many steps later.
        with schedule.session.use() as backend:
            # This ring buffer holds the features of the last three frames.
            self._states = [backend.new_state() for _ in range(3)]
        self._waiting: deque[Tag] = deque()
        self._last_frame: Array | None = None
        self._steps = 0

    def push(self, pixels: Array, tag: Tag, after_cut: bool = False) -> Iterator[tuple[Tag, Array]]:
        if after_cut:
            yield from self.flush()
        self._waiting.append(tag)
        self._last_frame = pixels
        yield from self._step(pixels)

    def flush(self) -> Iterator[tuple[Tag, Array]]:
        if self._last_frame is not None:
            # A frame's map needs the next frame. The last frame has none, so it is run again to stand in for one.
            yield from self._step(self._last_frame)
        self._last_frame = None
        self._steps = 0
        if self._waiting:  # Only the last frame's motion map is left. It is zero, as there is no next frame.
            yield self._waiting.popleft(), self._schedule.zero_map()

    def _step(self, pixels: Array) -> Iterator[tuple[Tag, Array]]:
        schedule, states = self._schedule, self._states
        step = self._steps
        self._steps += 1
        inputs = {"frame": _as_batch(pixels), "before": states[max(step - 2, 0) % 3], "current": states[(step - 1) % 3]}
        outputs = {"next": states[step % 3]}
        if step < self._delay:
            schedule.session.submit(inputs, outputs)
            return
        result = schedule.new_map()
        wait = schedule.session.submit(inputs, outputs | {schedule.output: _as_batch(result)})
        wait()
        yield self._waiting.popleft(), result


def _item(array: Array, index: int) -> Array:
    """`array[index]`, for a `DeviceArray` too, which supports only slices."""
    return array[index : index + 1].reshape(array.shape[1:])


def _items(array: Array) -> Iterator[Array]:
    return (_item(array, index) for index in range(len(array)))


def _as_batch(image: Array) -> Array:
    """Add the batch and time axes, both of length 1, that a stream engine's tensors have."""
    return image.reshape((1, 1, *image.shape))
