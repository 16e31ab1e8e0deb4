"""Clips from all over a user's footage: video files, folders of frames and data sets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from runtime.clips import CLIP_FRAMES
from runtime.images import list_images, read_image, resize
from runtime.video.reading.discovery import find_inputs

from .datasets import Video, find_videos, holds_data_set

if TYPE_CHECKING:
    from runtime.video.reading.source import Source

SEEK_SECONDS = 5  # Between clips further apart than this, seeking is faster than decoding.


@dataclass(frozen=True)
class Sample:
    """A clip of square frames, with each frame's label file if it has one."""

    source: str
    pixels: np.ndarray
    labels: Sequence[Path | None] = (None,) * CLIP_FRAMES


def spread(length: int, count: int) -> list[int]:
    """Up to `count` evenly spaced numbers below `length`."""
    return np.linspace(0, length - 1, min(length, count)).round().astype(int).tolist()


def find_sources(paths: Sequence[Path], most: int) -> list[Video | Path]:
    """Folders of frames as a `Video`, and video files as their path. Of a DAVIS folder, the training videos."""
    sources: list[Video | Path] = []
    for path in dict.fromkeys(paths):
        if holds_data_set(path):
            sources += find_videos(path, "train")
        else:
            sources += [_unlabelled(found) if found.is_dir() else found for found in find_inputs(path)]
    return [sources[index] for index in spread(len(sources), most)]


def _unlabelled(folder: Path) -> Video:
    frames = tuple(list_images(folder))
    return Video(str(folder), frames, (None,) * len(frames))


def sample_clips(source: Video | Path, count: int, size: int) -> Iterator[Sample]:
    """Up to `count` clips that do not overlap, in order, resized to `size`."""
    if isinstance(source, Path):
        yield from (Sample(str(source), np.stack(clip)) for clip in _decode(source, count, size))
        return
    last = len(source.frames) - 1
    runs = [[min(start + t, last) for t in range(CLIP_FRAMES)] for start in range(0, max(last - 2, 1), CLIP_FRAMES)]
    runs = [run for run in runs if any(source.labels[index] for index in run)] or runs
    for chosen in spread(len(runs), count):
        pixels = np.stack([resize(read_image(source.frames[index]), size, size) for index in runs[chosen]])
        yield Sample(str(source.frames[0]), pixels, [source.labels[index] for index in runs[chosen]])


def most_clips(source: Video | Path) -> int:
    """How many clips there are, as far as a video file's header tells."""
    if isinstance(source, Video):
        return max(len(source.frames) // CLIP_FRAMES, 1)
    with _open(source) as video:
        return max((video.frames or sum(1 for _ in video.pictures())) // CLIP_FRAMES, 1)


def _open(path: Path) -> "Source":
    from runtime.video.reading.source import Source  # Only video files need PyAV.

    return Source(str(path))


def _decode(path: Path, count: int, size: int) -> Iterator[list[np.ndarray]]:
    with _open(path) as source:
        seconds = source.seconds or 0
    if seconds > SEEK_SECONDS * count:
        for index in range(count):
            yield from islice(_clips(path, size, seconds * (index + 0.5) / count), 1)
    else:
        wanted = set(spread(most_clips(path), count))
        yield from (clip for index, clip in enumerate(_clips(path, size, 0)) if index in wanted)


def _clips(path: Path, size: int, start: float) -> Iterator[list[np.ndarray]]:
    with _open(path) as source:
        frames = (picture.for_network(size) for picture in source.pictures(start=start))
        clip = list(islice(frames, CLIP_FRAMES))
        clip = (clip + clip[-1:] * CLIP_FRAMES)[:CLIP_FRAMES]
        while len(clip) == CLIP_FRAMES:
            yield clip
            clip = list(islice(frames, CLIP_FRAMES))
