"""The training data, read once in full so that a bad file stops the run at its start."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import cv2
import numpy as np
from rich.progress import Progress

from runtime.errors import InputError
from runtime.progress import counted
from runtime.video.stills.reader import read_still

from ..datasets import Video, find_videos
from ..labels import read_mask
from .recipe import Settings

MOST_HELD_OUT = 200

Item = TypeVar("Item")
Window = tuple[Video, list[int]]  # A video, and the numbers of some consecutive frames of it.
Box = tuple[float, float, float, float]  # Left, top, right and bottom, as shares of the frame.


class Extent(NamedTuple):
    """The share of a label that is object, and the box around all of that."""

    area: float
    box: Box | None


@dataclass(frozen=True)
class Corpus:
    stills: list[Video]
    videos: list[Video]
    held_out: list[Video]
    extent: dict[Path, Extent]  # For each label file, where its objects are.

    def summary(self) -> str:
        frames = sum(len(video.frames) for video in self.videos)
        unlabelled = frames - sum(len(video.labelled) for video in self.videos)
        names = {video.name for video in self.videos}
        held = dict.fromkeys(
            f"{'the end of ' * (video.name in names)}{video.name}" for video in self.held_out if not video.still
        )
        return (
            f"Training on {len(self.stills)} images and {len(names)} videos of {frames} frames "
            f"({unlabelled} without a label, used as neighbours only). "
            f"{sum(not extent.area for extent in self.extent.values())} empty masks count as all background. "
            f"Held out: {', '.join(held) or f'{len(self.held_out)} images'}."
        )


def load_corpus(
    settings: Settings, bar: Progress, taught: list[Video] | None = None, round_down: bool = False
) -> Corpus:
    """`taught` are the clips that a teacher labelled. They stand in for `settings.videos`.

    A fine-tuning holds something out however small its data is, unless `round_down`.
    """
    stills = [still for root in settings.images for video in find_videos(root, "train") for still in as_stills(video)]
    videos = [video for root in settings.videos for video in find_videos(root, "train")] if taught is None else taught
    if any(video.still for video in videos):
        raise InputError("A folder given as --videos is a flat image set. Give it as --images.")
    extent = _inspect_all(stills + videos, bar)
    if not any(value.area for value in extent.values()):
        raise InputError(
            "The teacher finds nothing salient in this footage, so there is nothing to learn. Give other --videos."
            if taught is not None
            else "Every mask is empty, so there is nothing to learn. Objects must be bright on black."
        )
    least = int(settings.fine_tunes and settings.holdout > 0 and not round_down)
    with_objects = {video.name for video in videos for label in video.labels if label and extent[label].area}
    return Corpus(*_hold_out(stills, videos, settings, least, with_objects), extent)


def _hold_out(
    stills: list[Video], videos: list[Video], settings: Settings, least: int, with_objects: set[str]
) -> tuple[list[Video], list[Video], list[Video]]:
    """The stills and the videos to train on, and what is held out: `least` videos or stills, or more."""

    def chosen(items: list[Item], least: int) -> list[Item]:
        count = min(max(int(len(items) * settings.holdout), least), MOST_HELD_OUT)
        return [items[index] for index in sorted(np.random.default_rng(settings.seed).permutation(len(items))[:count])]

    # Whole videos are held out, because neighbouring frames look nearly the same.
    names = list(dict.fromkeys(video.name for video in videos))
    if least and len(with_objects) > 1:  # A video without objects would say little about the result.
        names = [name for name in names if name in with_objects]
    if held_names := chosen(names, least if len(names) > 1 else 0):
        held_out = [video for video in videos if video.name in held_names]
    elif videos and least:
        videos, held_out = _cut_off_end(videos, settings.holdout)
    else:
        held_out = chosen(stills, least if len(stills) > 1 else 0)
    held = {frame for video in held_out for frame in video.frames}
    stills, videos = ([video for video in group if video.frames[0] not in held] for group in (stills, videos))
    if least and not (held_out and (videos or stills)):
        raise InputError("There is too little data to hold some out and score the result. Give more, or --holdout 0.")
    return stills, videos, held_out


def _cut_off_end(parts: list[Video], share: float) -> tuple[list[Video], list[Video]]:
    """Split the only video into a start to train on and an end to hold out. From a teacher, it comes in `parts`."""
    if len(parts) > 1:
        cut = len(parts) - max(int(len(parts) * share), 1)
        return parts[:cut], parts[cut:]
    (video,) = parts
    cut = video.labelled[-max(int(len(video.labelled) * share), 1)]
    start, end = (
        replace(video, frames=video.frames[p], labels=video.labels[p]) for p in (slice(cut), slice(cut, None))
    )
    return [start] if start.labelled else [], [end]


def windows(video: Video, frames: int) -> list[Window]:
    """Every run of `frames` frames that has a label. A shorter video is one window."""
    starts = range(max(len(video.frames) - frames, 0) + 1)
    runs = (list(range(start, min(start + frames, len(video.frames)))) for start in starts)
    return [(video, run) for run in runs if any(video.labels[index] for index in run)]


def read_window(video: Video, run: list[int]) -> tuple[list[np.ndarray], list[np.ndarray], list[bool]]:
    """The frames, their masks, and whether each has a label. One that has none gets an empty mask."""
    labels = [video.labels[index] for index in run]
    masks = [read_mask(label) if label else np.zeros((1, 1), np.uint8) for label in labels]
    return [read_still(video.frames[index]) for index in run], masks, [label is not None for label in labels]


def as_stills(video: Video) -> list[Video]:
    return [Video(video.name, (video.frames[index],), (video.labels[index],), still=True) for index in video.labelled]


def _inspect_all(videos: list[Video], bar: Progress) -> dict[Path, Extent]:
    """Read every frame and label, and return the extent of each label's objects."""
    frames = [frame for video in videos for frame in video.frames]
    labels = [label for video in videos for label in video.labels]
    with ThreadPoolExecutor() as pool:
        extents = list(counted(pool.map(_inspect, frames, labels), len(frames), "Reading frames", bar))
    return {label: extent for label, extent in zip(labels, extents, strict=True) if label and extent}


def _inspect(frame: Path, label: Path | None) -> Extent | None:
    height, width = read_still(frame).shape[:2]
    if label is None:
        return None
    mask = read_mask(label)
    if abs(mask.shape[1] / mask.shape[0] * height / width - 1) > 0.05:
        raise InputError(
            f"{label} is {mask.shape[1]}x{mask.shape[0]} but its frame is {width}x{height}. "
            "Save the mask in the frame's shape."
        )
    return _extent_of(mask)


def _extent_of(mask: np.ndarray) -> Extent:
    objects, (rows, columns) = (mask > 128).view(np.uint8), mask.shape
    left, top, width, height = cv2.boundingRect(objects)
    box = (left / columns, top / rows, (left + width) / columns, (top + height) / rows)
    return Extent(cv2.countNonZero(objects) / mask.size, box if width else None)
