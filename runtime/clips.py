"""How a shot is cut into clips."""

from dataclasses import dataclass
from typing import Generic, TypeVar

CLIP_FRAMES = 4

Item = TypeVar("Item")


@dataclass(frozen=True)
class Clip(Generic[Item]):
    """Four frames, of which the first `kept` take their maps from this clip. `ends` marks a shot's last clip."""

    frames: list[Item]
    kept: int
    ends: bool = False


class Cutter(Generic[Item]):
    """Cuts a shot as the authors cut a video: clips that do not overlap, and a last one on the final four frames.

    The last clip's maps replace earlier ones, so a clip is given out only once the four frames after it have arrived.
    With `for_pairs`, each clip starts on the last frame of the one before, so that every pair of neighbours lies within
    one clip. `kept` then counts pairs.
    """

    def __init__(self, for_pairs: bool = False) -> None:
        self._shared = int(for_pairs)
        self._step = CLIP_FRAMES - self._shared
        self._held: list[Item] = []

    def push(self, frame: Item) -> list[Clip[Item]]:
        self._held.append(frame)
        return [self._take(self._step)] if len(self._held) == CLIP_FRAMES + self._step else []

    def flush(self) -> list[Clip[Item]]:
        """End the shot."""
        extra = len(self._held) - CLIP_FRAMES
        clips = [self._take(self._step if self._shared else extra)] if extra > 0 else []
        last, self._held = self._held, []
        return [*clips, Clip(padded(last), len(last) - self._shared, ends=True)] if last else []

    def _take(self, kept: int) -> Clip[Item]:
        clip, self._held = Clip(self._held[:CLIP_FRAMES], kept), self._held[kept:]
        return clip


def padded(frames: list[Item]) -> list[Item]:
    """Filled up to a clip with the last frame. No map changes by it, as a clip's last frame is its own neighbour."""
    return frames + frames[-1:] * (CLIP_FRAMES - len(frames))
