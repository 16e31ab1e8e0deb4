"""Splitting a shot, which is the frames between two scene cuts, into the four-frame clips that an engine takes."""

from dataclasses import dataclass
from typing import Generic, TypeVar

CLIP_FRAMES = 4

Item = TypeVar("Item")


@dataclass(frozen=True)
class Clip(Generic[Item]):
    """The four frames of one run of the engine.

    Only the first `kept` of the run's maps are used. The other frames are padding, or are in the next clip too.
    """

    frames: list[Item]
    kept: int
    ends_shot: bool = False


class ClipSplitter(Generic[Item]):
    """Splits a shot as the paper's authors do: into clips that do not overlap, and a last one on the final four frames.

    The last clip's maps replace earlier ones, so a clip is returned only once the four frames after it have arrived.

    Set `for_pairs` for motion maps, of which there is one for each pair of neighbouring frames. Each clip then starts
    on the last frame of the previous clip, so that every pair lies within one clip, and `kept` counts pairs.
    """

    def __init__(self, for_pairs: bool = False) -> None:
        self._overlap = int(for_pairs)
        self._stride = CLIP_FRAMES - self._overlap
        self._frames: list[Item] = []

    def push(self, frame: Item) -> list[Clip[Item]]:
        self._frames.append(frame)
        return [self._take(self._stride)] if len(self._frames) == CLIP_FRAMES + self._stride else []

    def flush(self) -> list[Clip[Item]]:
        """End the shot, and return its remaining clips."""
        clips = []
        extra = len(self._frames) - CLIP_FRAMES
        if extra > 0:
            clips.append(self._take(self._stride if self._overlap else extra))
        if self._frames:
            clips.append(Clip(padded(self._frames), len(self._frames) - self._overlap, ends_shot=True))
        self._frames = []
        return clips

    def _take(self, kept: int) -> Clip[Item]:
        clip = Clip(self._frames[:CLIP_FRAMES], kept)
        del self._frames[:kept]
        return clip


def padded(frames: list[Item]) -> list[Item]:
    """Repeat the last frame to fill a clip.

    This changes no map, because the network uses a clip's last frame in place of the missing next frame anyway.
    """
    return frames + frames[-1:] * (CLIP_FRAMES - len(frames))
