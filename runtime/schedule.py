"""The order of an engine's runs, for a batch of clips and for a video. `output` is saliency or motion."""

from collections import deque
from collections.abc import Iterator
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from .arrays import Array
from .clips import Clip, cut_clips, cut_overlapping
from .session import Session, Wait


class Frame(NamedTuple):
    """A frame at the network's size, and the height and width that it had."""

    pixels: np.ndarray
    shape: tuple[int, ...]


def run_clips(session: Session, clips: Array, output: str, maps: Array) -> None:
    """Fill `maps` (B, ., S, S) from `clips` (B, 4, S, S, 3)."""
    if session.spec.stream:
        for clip, targets in zip(_parts(clips), _parts(maps), strict=True):
            deque(_steps(session, _frames_of(clip), output, _frames_of(targets)), maxlen=0)
    else:
        batches = zip(_parts(clips, session.spec.max_batch), _parts(maps, session.spec.max_batch), strict=True)
        for wait in [session.submit({"clips": batch}, {output: targets}) for batch, targets in batches]:
            wait()


def run_video(session: Session, frames: Iterator[Frame], output: str) -> Iterator[tuple[Frame, np.ndarray]]:
    """Each frame with its map at the network's size."""
    return (_frame_by_frame if session.spec.stream else _clip_by_clip)(session, frames, output)


def _parts(array: Array, length: int = 1) -> Iterator[Array]:
    return (array[start : start + length] for start in range(0, len(array), length))


def _frames_of(clip: Array) -> Iterator[Array]:
    return _parts(clip.reshape((clip.shape[1], 1, *clip.shape[2:])))


def _clip_by_clip(session: Session, frames: Iterator[Frame], output: str) -> Iterator[tuple[Frame, np.ndarray]]:
    from .scenes import is_cut

    spec, cut = session.spec, cut_overlapping if output == "motion" else cut_clips
    clips = cut(frames, (lambda a, b: is_cut(a.pixels, b.pixels)) if spec.share_deep > 1 else None)
    under_way: deque[tuple[Wait, list[Clip[Frame]], np.ndarray]] = deque()
    while (batch := list(islice(clips, spec.max_batch))) or under_way:
        if batch:
            pixels = np.array([[frame.pixels for frame in clip.frames] for clip in batch])
            maps = np.empty(spec.outputs[output].at(len(batch)), np.float32)
            under_way.append((session.submit({"clips": pixels}, {output: maps}), batch, maps))
        if not batch or len(under_way) == session.depth:
            wait, done, maps = under_way.popleft()
            wait()
            for clip, results in zip(done, maps, strict=True):
                yield from zip(clip.frames[clip.keep], results[clip.keep], strict=True)
                if output == "motion" and clip.ends:
                    yield clip.frames[-1], np.zeros_like(results[0])


def _frame_by_frame(session: Session, frames: Iterator[Frame], output: str) -> Iterator[tuple[Frame, np.ndarray]]:
    waiting: deque[Frame] = deque()

    def pixels() -> Iterator[np.ndarray]:
        for frame in frames:
            waiting.append(frame)
            yield frame.pixels[None, None]

    targets = (np.empty(session.spec.outputs[output].shape, np.float32) for _ in count())
    for result in _steps(session, pixels(), output, targets):
        yield waiting.popleft(), np.asarray(result)[0, 0]
    for frame in waiting:  # The last frame has no motion.
        yield frame, np.zeros(frame.pixels.shape[:2], np.float32)


def _steps(session: Session, frames: Iterator[Array], output: str, targets: Iterator[Array]) -> Iterator[Array]:
    """Run a stream engine over a video, and yield each of `targets` once it holds its map."""
    with session.use() as backend:
        states = [backend.state() for _ in range(3)]
    delay = 2 if output == "motion" else 1
    for t, frame in enumerate(_repeat_last(frames)):
        inputs = {"frame": frame, "before": states[max(t - 2, 0) % 3], "current": states[(t - 1) % 3]}
        outputs = {"next": states[t % 3], **({output: next(targets)} if t >= delay else {})}
        wait = session.submit(inputs, outputs)
        if t >= delay:
            wait()
            yield outputs[output]


def _repeat_last(frames: Iterator[Array]) -> Iterator[Array]:
    """The last frame is its own successor."""
    frame = None
    for frame in frames:
        yield frame
    if frame is not None:
        yield frame
