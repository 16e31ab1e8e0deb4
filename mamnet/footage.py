"""Sampling clips from all over a user's footage: video files, folders of frames and data sets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runtime.clips import CLIP_FRAMES
from runtime.images import resize
from runtime.video import reading

from .datasets import Video, find_videos, is_data_set, is_set_of_videos, unlabelled_video


@dataclass(frozen=True)
class Sample:
    """A clip of square frames, with each frame's label file if it has one."""

    source: str
    pixels: np.ndarray
    labels: Sequence[Path | None] = (None,) * CLIP_FRAMES


def spread(length: int, count: int) -> list[int]:
    """Return up to `count` evenly spaced indices into a sequence of this length."""
    return np.linspace(0, length - 1, min(length, count)).round().astype(int).tolist()


def find_sources(paths: Sequence[Path], most: int) -> list[Video | Path]:
    """Return up to `most` of the videos under these paths: a `Video` for a folder of frames, and a path for a file.

    Of a data set with splits, such as DAVIS, only the training videos are taken.
    """
    sources = [source for path in dict.fromkeys(paths) for source in _sources_in(path)]
    return [sources[index] for index in spread(len(sources), most)]


def _sources_in(path: Path) -> list[Video | Path]:
    if not is_data_set(path):
        return _unlabelled(reading.find_inputs(path))
    sources: list[Video | Path] = [*find_videos(path, "train", need_labels=False)]
    if is_set_of_videos(path):  # Other footage may lie beside the data set's own folders.
        taken = {path / source.name for source in sources}
        sources += _unlabelled([found for found in reading.find_inputs(path) if taken.isdisjoint(found.parents)])
    return sources


def _unlabelled(inputs: list[Path]) -> list[Video | Path]:
    return [unlabelled_video(path) if path.is_dir() else path for path in inputs]


def sample_clips(source: Video | Path, count: int, size: int) -> Iterator[Sample]:
    """Yield up to `count` clips that do not overlap, in order, resized to `size`. Clips with labels are preferred."""
    if isinstance(source, Path):
        for pixels in reading.decode_clips(source, count, size):
            yield Sample(str(source), pixels)
        return
    last = len(source.frames) - 1
    # A video that is shorter than a clip repeats its last frame.
    starts = range(0, most_clips(source) * CLIP_FRAMES, CLIP_FRAMES)
    clips = [[min(start + offset, last) for offset in range(CLIP_FRAMES)] for start in starts]
    labelled_clips = [clip for clip in clips if any(source.labels[index] for index in clip)]
    clips = labelled_clips or clips
    for chosen in spread(len(clips), count):
        pixels = np.stack([resize(reading.read_still(source.frames[index]), size, size) for index in clips[chosen]])
        yield Sample(str(source.frames[0]), pixels, [source.labels[index] for index in clips[chosen]])


def most_clips(source: Video | Path) -> int:
    """Return how many clips fit into the source without overlapping. A source that is shorter than a clip gives one."""
    if isinstance(source, Path):
        return reading.count_clips(source)
    return max(len(source.frames) // CLIP_FRAMES, 1)
