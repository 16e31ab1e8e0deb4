"""Sampling clips from all over a user's footage: video files, folders of frames and data sets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runtime.clips import CLIP_FRAMES
from runtime.errors import InputError
from runtime.images import resize
from runtime.video import reading

from .datasets import Video, find_videos, is_data_set, is_set_of_videos, unlabelled_video
from .labels import read_label

# `mam-train --teacher` keeps copies of frames in a cache folder of this name. They never count as footage.
FOOTAGE_COPIES = "footage-copies-v1"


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
        return _unlabelled(_find_inputs(path))
    sources: list[Video | Path] = [*find_videos(path, "train", need_labels=False)]
    if is_set_of_videos(path):  # Other footage may lie beside the folders of the labelled videos.
        labelled_folders = {path / source.name for source in sources}
        sources += _unlabelled([found for found in _find_inputs(path) if labelled_folders.isdisjoint(found.parents)])
    return sources


def _find_inputs(root: Path) -> list[Path]:
    inputs = [path for path in reading.find_inputs(root) if FOOTAGE_COPIES not in path.relative_to(root).parts]
    if not inputs:
        raise InputError(f"{root} holds only a training run's copies of frames. Give the footage itself.")
    return inputs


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
    for number in spread(len(clips), count):
        frames = [reading.read_still(source.frames[index]) for index in clips[number]]
        labels = [source.labels[index] for index in clips[number]]
        for frame, label in zip(frames, labels, strict=True):
            if label:  # Resizing loses the frame's shape, so a label of another shape has to be refused here.
                read_label(label, frame.shape)
        yield Sample(str(source.frames[0]), np.stack([resize(frame, size, size) for frame in frames]), labels)


def most_clips(source: Video | Path) -> int:
    """Return how many clips fit into the source without overlapping. A source shorter than a clip counts as one."""
    if isinstance(source, Path):
        return reading.count_clips(source)
    return max(len(source.frames) // CLIP_FRAMES, 1)
