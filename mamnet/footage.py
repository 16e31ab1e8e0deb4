"""Clips from all over a user's footage: video files, folders of frames and data sets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runtime.clips import CLIP_FRAMES
from runtime.images import resize
from runtime.video.reading.discovery import find_inputs
from runtime.video.stills.reader import read_still

from .datasets import Video, find_videos, is_data_set, is_set_of_videos, unlabelled_video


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
    sources = [source for path in dict.fromkeys(paths) for source in _sources_in(path)]
    return [sources[index] for index in spread(len(sources), most)]


def _sources_in(path: Path) -> list[Video | Path]:
    if not is_data_set(path):
        return _plain(find_inputs(path))
    sources: list[Video | Path] = [*find_videos(path, "train", need_labels=False)]
    if is_set_of_videos(path):
        taken = {path / source.name for source in sources}
        sources += _plain([found for found in find_inputs(path) if taken.isdisjoint(found.parents)])
    return sources


def _plain(inputs: list[Path]) -> list[Video | Path]:
    return [unlabelled_video(found) if found.is_dir() else found for found in inputs]


def sample_clips(source: Video | Path, count: int, size: int) -> Iterator[Sample]:
    """Up to `count` clips that do not overlap, in order, resized to `size`."""
    if isinstance(source, Path):
        from .video_clips import decode_clips  # Only video files need PyAV.

        yield from (Sample(str(source), clip) for clip in decode_clips(source, count, size))
        return
    last = len(source.frames) - 1
    runs = [[min(start + t, last) for t in range(CLIP_FRAMES)] for start in range(0, max(last - 2, 1), CLIP_FRAMES)]
    runs = [run for run in runs if any(source.labels[index] for index in run)] or runs
    for chosen in spread(len(runs), count):
        pixels = np.stack([resize(read_still(source.frames[index]), size, size) for index in runs[chosen]])
        yield Sample(str(source.frames[0]), pixels, [source.labels[index] for index in runs[chosen]])


def most_clips(source: Video | Path) -> int:
    """How many clips fit into the source without overlapping. A source that is too short for one is padded."""
    if isinstance(source, Video):
        return max(len(source.frames) // CLIP_FRAMES, 1)
    from .video_clips import read_index

    return read_index(source).clips
