"""The training data: checks every file before the run starts, holds some data out, and validates on that."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import cv2
import numpy as np
import torch
from rich.progress import Progress
from torch import Tensor

from runtime.clips import CLIP_FRAMES
from runtime.errors import InputError
from runtime.images import resize
from runtime.progress import counted
from runtime.video.reading import read_still

from ..datasets import Video, find_videos
from ..footage import spread
from ..labels import read_mask
from ..metrics import Score, average, score_frame
from .recipe import Settings

MAX_HELD_OUT = 200  # At most this many videos or images are held out.
ASPECT_TOLERANCE = 0.05  # A mask's aspect ratio may differ from its frame's by this fraction.
# Validation scores this many clips of each video, or more if the total would otherwise be too small.
VALIDATION_CLIPS_PER_VIDEO, MIN_VALIDATION_CLIPS = 4, 16

Item = TypeVar("Item")
Clip = tuple[Video, list[int]]  # A video, and the indices of some consecutive frames in it.
Box = tuple[float, float, float, float]  # Left, top, right and bottom, as fractions of the frame.


class Foreground(NamedTuple):
    """The fraction of a mask that is foreground, and its bounding box, which is None for an empty mask."""

    area: float
    box: Box | None


@dataclass(frozen=True)
class TrainingData:
    stills: list[Video]
    videos: list[Video]
    held_out: list[Video]
    foreground: dict[Path, Foreground]  # It has an entry for each label file.

    def sampling_odds(self, stills: list[Video], area_offset: float) -> np.ndarray:
        """Return the probability of drawing each still. A lower `area_offset` favours small objects more strongly.

        Small objects are favoured because objects fill less of a video frame than of a photograph.
        """
        areas = [self.foreground[label].area for still in stills for label in still.labels if label]
        weights = 1 / (area_offset + np.array(areas))
        return weights / weights.sum()

    def summary(self) -> str:
        frames = sum(len(video.frames) for video in self.videos)
        unlabelled = frames - sum(len(video.labelled) for video in self.videos)
        empty = sum(not foreground.area for foreground in self.foreground.values())
        names = {video.name for video in self.videos}
        held_names = dict.fromkeys(video.name for video in self.held_out if not video.still)
        held_videos = ", ".join(f"the end of {name}" if name in names else name for name in held_names)
        return (
            f"Training on {len(self.stills)} images and {len(names)} videos of {frames} frames "
            f"({unlabelled} without a label, used as neighbours only). {empty} empty masks count as all background. "
            f"Held out: {held_videos or f'{len(self.held_out)} images'}."
        )


def load_data(
    settings: Settings, bar: Progress, teacher_clips: list[Video] | None = None, round_down: bool = False
) -> TrainingData:
    """Read every frame and label, so that a bad file stops the run at its start, and split off the held-out data.

    `teacher_clips` are clips that a teacher has labelled, and replace `settings.videos`. A fine-tuning run holds out
    at least one video or image. With `round_down` it may hold out nothing, like any other run.
    """
    stills = [still for root in settings.images for video in find_videos(root, "train") for still in as_stills(video)]
    videos = teacher_clips
    if videos is None:
        videos = [video for root in settings.videos for video in find_videos(root, "train")]
    if any(video.still for video in videos):
        raise InputError("A folder given as --videos is a flat image set. Give it as --images.")
    frames = [frame for video in stills + videos for frame in video.frames]
    labels = [label for video in stills + videos for label in video.labels]
    with ThreadPoolExecutor() as pool:
        results = list(counted(pool.map(_inspect, frames, labels), len(frames), "Reading frames", bar))
    foreground = {label: result for label, result in zip(labels, results, strict=True) if label and result}
    if not any(value.area for value in foreground.values()):
        raise InputError(
            "Every mask is empty, so there is nothing to learn. Objects must be bright on black."
            if teacher_clips is None
            else "The teacher finds nothing salient in this footage, so there is nothing to learn. Give other --videos."
        )
    required = settings.fine_tunes and settings.holdout > 0 and not round_down
    with_objects = {video.name for video in videos for label in video.labels if label and foreground[label].area}
    return TrainingData(*_hold_out(stills, videos, settings, required, with_objects), foreground)


def _inspect(frame: Path, label: Path | None) -> Foreground | None:
    """Check that the frame and its label can be read and have the same shape, and measure the label's foreground."""
    frame_height, frame_width = read_still(frame).shape[:2]
    if label is None:
        return None
    mask = (read_mask(label) > 128).view(np.uint8)
    rows, columns = mask.shape
    if abs(columns / rows * frame_height / frame_width - 1) > ASPECT_TOLERANCE:
        raise InputError(
            f"{label} is {columns}x{rows} but its frame is {frame_width}x{frame_height}. "
            "Save the mask in the frame's shape."
        )
    left, top, width, height = cv2.boundingRect(mask)
    box = (left / columns, top / rows, (left + width) / columns, (top + height) / rows)
    return Foreground(cv2.countNonZero(mask) / mask.size, box if width else None)


def _hold_out(
    stills: list[Video], videos: list[Video], settings: Settings, required: bool, with_objects: set[str]
) -> tuple[list[Video], list[Video], list[Video]]:
    """Return the stills to train on, the videos to train on, and the held-out data, which may be `required`."""

    def sample(items: list[Item]) -> list[Item]:
        minimum = 1 if required and len(items) > 1 else 0
        count = min(max(int(len(items) * settings.holdout), minimum), MAX_HELD_OUT)
        return [items[index] for index in sorted(np.random.default_rng(settings.seed).permutation(len(items))[:count])]

    # Whole videos are held out, because neighbouring frames look nearly the same.
    names = list(dict.fromkeys(video.name for video in videos))
    if required and len(with_objects) > 1:  # The score of a video without objects would say little.
        names = [name for name in names if name in with_objects]
    if held_names := sample(names):
        held_out = [video for video in videos if video.name in held_names]
    elif videos and required:
        videos, held_out = _split_only_video(videos, settings.holdout)
    else:
        held_out = sample(stills)
    held_frames = {frame for video in held_out for frame in video.frames}
    stills = [still for still in stills if still.frames[0] not in held_frames]
    videos = [video for video in videos if video.frames[0] not in held_frames]
    if required and not (held_out and (videos or stills)):
        raise InputError("There is too little data to hold some out and score the result. Give more, or --holdout 0.")
    return stills, videos, held_out


def _split_only_video(parts: list[Video], fraction: float) -> tuple[list[Video], list[Video]]:
    """Split one video into a start to train on and an end to hold out. A teacher delivers it as several `parts`."""
    if len(parts) > 1:
        split = len(parts) - max(int(len(parts) * fraction), 1)
        return parts[:split], parts[split:]
    video = parts[0]
    split = video.labelled[-max(int(len(video.labelled) * fraction), 1)]
    start = replace(video, frames=video.frames[:split], labels=video.labels[:split])
    end = replace(video, frames=video.frames[split:], labels=video.labels[split:])
    return [start] if start.labelled else [], [end]


def as_stills(video: Video) -> list[Video]:
    """Return each labelled frame as a still image."""
    return [Video(video.name, (video.frames[index],), (video.labels[index],), still=True) for index in video.labelled]


def labelled_clips(video: Video, length: int) -> list[Clip]:
    """Return every sliding window of `length` frames that contains a label. A shorter video is a single clip."""
    length = min(length, len(video.frames))
    starts = range(len(video.frames) - length + 1)
    return [(video, list(range(t, t + length))) for t in starts if any(video.labels[t : t + length])]


def read_clip(video: Video, indices: list[int]) -> tuple[list[np.ndarray], list[np.ndarray], list[bool]]:
    """Return the frames, their masks, and whether each has a label. A frame without one gets an empty mask."""
    labels = [video.labels[index] for index in indices]
    masks = [read_mask(label) if label else np.zeros((1, 1), np.uint8) for label in labels]
    return [read_still(video.frames[index]) for index in indices], masks, [label is not None for label in labels]


def random_colour_matrix(rng: np.random.Generator) -> np.ndarray:
    """Return a random change of saturation, contrast, white balance and brightness, as a 3x4 for `cv2.transform`."""
    saturation, contrast = rng.uniform(0.5, 1.3), rng.uniform(0.7, 1.2)
    linear = contrast * rng.uniform(0.93, 1.07, (3, 1)) * (saturation * np.eye(3) + (1 - saturation) / 3)
    # The first term keeps a typical grey level of 110 unchanged by the contrast.
    return np.column_stack([linear, np.full(3, 110 * (1 - contrast) + rng.uniform(-20, 20))])


@torch.no_grad()
def validate(predict: Callable[[Tensor], Tensor], videos: list[Video], size: int, device: torch.device) -> Score:
    """Score a few evenly spaced clips of each video. `predict` takes uint8 (T, S, S, 3) and returns maps (T, S, S)."""
    clips_by_video: dict[str, list[Clip]] = defaultdict(list)
    for video in videos:
        clips_by_video[video.name] += labelled_clips(video, CLIP_FRAMES)
    video_scores = []
    for clips in clips_by_video.values():
        scores = []
        for index in spread(len(clips), max(VALIDATION_CLIPS_PER_VIDEO, MIN_VALIDATION_CLIPS // len(clips_by_video))):
            frames, labels, has_label = read_clip(*clips[index])
            resized = torch.from_numpy(np.stack([resize(frame, size, size) for frame in frames]))
            maps = predict(resized.to(device)).cpu().numpy()
            scores += [score_frame(maps[t], labels[t]) for t in np.flatnonzero(has_label)]
        video_scores.append(average(scores))
    return average(video_scores)
