"""The order of an engine's runs, for a batch of clips and for a video."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice, pairwise
from typing import NamedTuple

import numpy as np

from .arrays import Array, Memory
from .clips import CLIP_FRAMES, Clip, cut_clips, cut_overlapping
from .session import Session, Wait


class Frame(NamedTuple):
    """A frame at the network's size, the height and width that it had, and whether a scene cut comes before it."""

    pixels: Array
    shape: tuple[int, ...] = ()
    after_cut: bool = False


@dataclass(frozen=True)
class Schedule:
    """`memory` holds the pixels and the maps. `output` is saliency or motion."""

    session: Session
    memory: Memory
    output: str

    def run_clips(self, clips: Array, maps: Array) -> None:
        """Fill `maps` (B, ., S, S) from `clips` (B, 4, S, S, 3)."""
        spec = self.session.spec
        if spec.stream:
            for clip, targets in zip(_items(clips), _items(maps), strict=True):
                deque(self._steps(_items(clip), _items(targets)), maxlen=0)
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
        if any(map(any, cuts)):
            self._run_shots_apart(clips, cuts, maps)

    def run_video(self, frames: Iterator[Frame]) -> Iterator[tuple[Frame, Array]]:
        """Each frame with its map at the network's size."""
        if self.session.spec.stream:
            return self._frame_by_frame(frames)
        return self._clip_by_clip(self._mark_cuts(frames) if self.session.spec.has_key_frames else frames)

    def _find_cuts(self, clips: Array) -> list[list[bool]]:
        """For each clip, whether there is a cut between each pair of neighbouring frames."""
        from .scenes import looks  # OpenCV takes longer to import than all the rest.

        with self.session.use():
            found = looks(clips.reshape((len(clips) * CLIP_FRAMES, *clips.shape[2:])), self.memory)
        by_clip = (found[start : start + CLIP_FRAMES] for start in range(0, len(found), CLIP_FRAMES))
        return [[before.differs_from(after) for before, after in pairwise(clip)] for clip in by_clip]

    def _mark_cuts(self, frames: Iterator[Frame]) -> Iterator[Frame]:
        from .scenes import looks

        previous = None
        for frame in frames:
            with self.session.use():
                (look,) = looks(frame.pixels.reshape((1, *frame.pixels.shape)), self.memory)
            yield frame._replace(after_cut=previous is not None and previous.differs_from(look))
            previous = look

    def _run_shots_apart(self, clips: Array, cuts: list[list[bool]], maps: Array) -> None:
        """Replace the maps of the clips that have a cut, by running those clips as one video with cuts between them."""
        chosen = [index for index, found in enumerate(cuts) if any(found)]
        frames = (
            Frame(pixels, after_cut=after_cut)
            for index in chosen
            for pixels, after_cut in zip(_items(_item(clips, index)), [True, *cuts[index]], strict=True)
        )
        results = (result for _, result in self._clip_by_clip(frames))
        for index in chosen:
            # A video's last frame has a motion map, and a clip's has none.
            parts = list(islice(results, CLIP_FRAMES))[: maps.shape[1]]
            with self.session.use():
                self.memory.concatenate(parts, _item(maps, index))

    def _clip_by_clip(self, frames: Iterable[Frame]) -> Iterator[tuple[Frame, Array]]:
        cut = cut_overlapping if self.output == "motion" else cut_clips
        clips = cut(frames, lambda _, frame: frame.after_cut)
        under_way: deque[tuple[Wait, list[Clip[Frame]], Array]] = deque()
        while (batch := list(islice(clips, self.session.spec.max_batch))) or under_way:
            if batch:
                wait, maps = self._submit(batch)
                under_way.append((wait, batch, maps))
            if not batch or len(under_way) == self.session.depth:
                wait, done, maps = under_way.popleft()
                wait()
                for clip, results in zip(done, _items(maps), strict=True):
                    yield from zip(clip.frames[clip.keep], _items(results[clip.keep]), strict=True)
                    if self.output == "motion" and clip.ends:
                        yield clip.frames[-1], self._no_motion()

    def _submit(self, batch: list[Clip[Frame]]) -> tuple[Wait, Array]:
        spec = self.session.spec
        with self.session.use():
            pixels = self.memory.empty(spec.inputs["clips"].at(len(batch)), np.uint8)
            self.memory.concatenate([frame.pixels for clip in batch for frame in clip.frames], pixels)
            maps = self.memory.empty(spec.outputs[self.output].at(len(batch)))
        return self.session.submit({"clips": pixels}, {self.output: maps}), maps

    def _frame_by_frame(self, frames: Iterator[Frame]) -> Iterator[tuple[Frame, Array]]:
        waiting: deque[Frame] = deque()

        def pixels() -> Iterator[Array]:
            for frame in frames:
                waiting.append(frame)
                yield frame.pixels

        for result in self._steps(pixels(), (self._new_map() for _ in count())):
            yield waiting.popleft(), result
        for frame in waiting:  # The last frame has no successor to move towards.
            yield frame, self._no_motion()

    def _steps(self, frames: Iterator[Array], targets: Iterator[Array]) -> Iterator[Array]:
        """Run a stream engine over frames (S, S, 3), and yield each of `targets` (S, S) once it holds its map."""
        with self.session.use() as backend:
            states = [backend.state() for _ in range(3)]
        delay = 2 if self.output == "motion" else 1
        for t, frame in enumerate(_repeat_last(frames)):
            inputs = {"frame": _as_batch(frame), "before": states[max(t - 2, 0) % 3], "current": states[(t - 1) % 3]}
            outputs = {"next": states[t % 3]}
            if t < delay:
                self.session.submit(inputs, outputs)
                continue
            target = next(targets)
            self.session.submit(inputs, outputs | {self.output: _as_batch(target)})()
            yield target

    def _new_map(self) -> Array:
        with self.session.use():
            return self.memory.empty((self.session.spec.size, self.session.spec.size))

    def _no_motion(self) -> Array:
        with self.session.use():
            self.memory.zero(result := self._new_map())
        return result


def _item(array: Array, index: int) -> Array:
    return array[index : index + 1].reshape(array.shape[1:])


def _items(array: Array) -> Iterator[Array]:
    return (_item(array, index) for index in range(len(array)))


def _as_batch(picture: Array) -> Array:
    """As a stream engine's tensors are: one clip of one frame."""
    return picture.reshape((1, 1, *picture.shape))


def _repeat_last(frames: Iterator[Array]) -> Iterator[Array]:
    """The last frame is its own successor."""
    frame = None
    for frame in frames:
        yield frame
    if frame is not None:
        yield frame
