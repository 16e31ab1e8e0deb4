"""How a video is cut into clips."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby, islice
from typing import Generic, TypeVar

CLIP_FRAMES = 4

Frame = TypeVar("Frame")
IsCut = Callable[[Frame, Frame], bool] | None


@dataclass(frozen=True)
class Clip(Generic[Frame]):
    """Four frames, of which `frames[keep]` take their maps from this clip. `ends` marks a scene's last clip."""

    frames: list[Frame]
    keep: slice
    ends: bool = False


def cut_clips(frames: Iterable[Frame], is_cut: IsCut[Frame] = None) -> Iterator[Clip[Frame]]:
    """Cut each scene as the authors cut a video: clips that do not overlap, and a last one on the final four frames.

    The last clip's maps replace earlier ones, so a clip is yielded only once the four frames after it have arrived.
    """
    for scene in _scenes(frames, is_cut):
        clip = list(islice(scene, CLIP_FRAMES))
        while following := list(islice(scene, CLIP_FRAMES)):
            yield Clip(clip, slice(0, len(following)))
            clip = (clip + following)[-CLIP_FRAMES:]
        yield Clip(_padded(clip), slice(0, len(clip)), ends=True)


def cut_overlapping(frames: Iterable[Frame], is_cut: IsCut[Frame] = None) -> Iterator[Clip[Frame]]:
    """Clips that share a frame, so that every pair of neighbours lies within one. `keep` counts pairs."""
    for scene in _scenes(frames, is_cut):
        clip = list(islice(scene, CLIP_FRAMES))
        while following := list(islice(scene, CLIP_FRAMES - 1)):
            yield Clip(clip, slice(0, CLIP_FRAMES - 1))
            clip = clip[-1:] + following
        yield Clip(_padded(clip), slice(0, len(clip) - 1), ends=True)


def _padded(clip: list[Frame]) -> list[Frame]:
    """Exact, because the last frame of a clip is its own neighbour."""
    return list(islice(chain(clip, clip[-1:] * CLIP_FRAMES), CLIP_FRAMES))


def _scenes(frames: Iterable[Frame], is_cut: IsCut[Frame]) -> Iterator[Iterator[Frame]]:
    previous: list[Frame] = []
    number = 0

    def scene_number(frame: Frame) -> int:
        nonlocal number
        number += bool(is_cut and previous and is_cut(previous[0], frame))
        previous[:] = [frame]
        return number

    return (scene for _, scene in groupby(frames, scene_number))
