"""How a video is cut into clips."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

CLIP_FRAMES = 4

Frame = TypeVar("Frame")


@dataclass(frozen=True)
class Clip(Generic[Frame]):
    """Four frames, of which `frames[keep]` take their maps from this clip."""

    frames: list[Frame]
    keep: slice


def cut_clips(
    frames: Iterable[Frame], is_cut: Callable[[Frame, Frame], bool] | None = None
) -> Iterator[Clip[Frame]]:
    """Cut as the authors do: clips that do not overlap, and a last one on the final four frames.

    The last clip's maps replace earlier ones, so a clip is yielded only once the four frames after it have
    arrived. Where `is_cut(previous, frame)` holds, the video ends and a new one starts.
    """
    waiting: deque[Frame] = deque()
    for frame in frames:
        if is_cut and waiting and is_cut(waiting[-1], frame):
            yield from _finish(list(waiting))
            waiting.clear()
        waiting.append(frame)
        if len(waiting) == 2 * CLIP_FRAMES:
            yield Clip([waiting.popleft() for _ in range(CLIP_FRAMES)], slice(0, CLIP_FRAMES))
    yield from _finish(list(waiting))


def _finish(frames: list[Frame]) -> Iterator[Clip[Frame]]:
    extra = len(frames) - CLIP_FRAMES
    if extra > 0:
        yield Clip(frames[:CLIP_FRAMES], slice(0, extra))
    if extra >= 0:
        yield Clip(frames[extra:], slice(0, CLIP_FRAMES))
    elif frames:
        # Exact, because the last frame of a clip is its own neighbour.
        yield Clip(frames + frames[-1:] * -extra, slice(0, len(frames)))
