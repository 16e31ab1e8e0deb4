"""The training data: checks every file before the run starts, holds some data out, and scores the network on it."""

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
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
from ..labels import Label, read_label
from ..metrics import Score, average, score_frame
from .recipe import Settings

MAX_HELD_OUT = 200  # At most this many videos or images are held out.
# Validation scores this many clips of each video, or more if needed to reach the minimum in total.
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
    foreground: dict[Path, Foreground]  # The foreground of each label file.

    def sampling_probabilities(self, stills: list[Video], area_smoothing: float) -> np.ndarray:
        """Return the probability of drawing each still, in proportion to 1 / (`area_smoothing` + foreground area).

        Small objects are favoured because objects fill less of a video frame than of a photograph. A larger
        `area_smoothing` makes the probabilities more even.
        """
        areas = [self.foreground[label].area for still in stills for label in still.labels if label]
        weights = 1 / (area_smoothing + np.array(areas))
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


def find_training_videos(roots: Sequence[Path]) -> list[Video]:
    """List the videos or still images in the `train` split of each of these data sets."""
    return [video for root in roots for video in find_videos(root, "train")]


def load_data(
    settings: Settings, bar: Progress, teacher_clips: list[Video] | None = None, round_down: bool = False
) -> TrainingData:
    """Read every frame and label, so that a bad file stops the run at its start, and split off the held-out data.

    `teacher_clips` are clips that a teacher has labelled, and replace `settings.videos`. A fine-tuning run holds out
    at least one video or image. With `round_down`, a fine-tuning run may hold out nothing, like any other run.
    """
    stills = [still for video in find_training_videos(settings.images) for still in as_stills(video)]
    videos = find_training_videos(settings.videos) if teacher_clips is None else teacher_clips
    if any(video.still for video in videos):
        raise InputError("A folder given as --videos is a flat image set. Give it as --images.")
    frames = [frame for video in stills + videos for frame in video.frames]
    labels = [label for video in stills + videos for label in video.labels]
    with ThreadPoolExecutor() as pool:
        results = list(counted(pool.map(_inspect, frames, labels), len(frames), "Reading frames", bar))
    foreground = {label: result for label, result in zip(labels, results, strict=True) if label and result}
    stills, videos = _drop_other_labels(stills, foreground), _drop_other_labels(videos, foreground)
    if not any(value.area for value in foreground.values()):
        raise InputError(
            "Every mask is empty, so there is nothing to learn. Objects must be bright on black."
            if teacher_clips is None
            else "The teacher finds nothing salient in this footage, so there is nothing to learn. Give other --videos."
        )
    must_hold_out = settings.fine_tunes and settings.holdout > 0 and not round_down
    names_with_objects = {video.name for video in videos for file in video.labels if file and foreground[file].area}
    return TrainingData(*_hold_out(stills, videos, settings, must_hold_out, names_with_objects), foreground)


def _inspect(frame: Path, label_file: Path | None) -> Foreground | None:
    """Check that the frame and its label can be read and have the same shape, and measure the label's foreground.

    The result is None if there is no label, or if the label ignores every pixel.
    """
    frame_shape = read_still(frame).shape
    label = read_label(label_file, frame_shape) if label_file else None
    if label is None or label.ignores_everything:
        return None
    mask = (label.mask > 128).view(np.uint8)
    rows, columns = mask.shape
    left, top, width, height = cv2.boundingRect(mask)
    box = (left / columns, top / rows, (left + width) / columns, (top + height) / rows)
    return Foreground(cv2.countNonZero(mask) / mask.size, box if width else None)


def _drop_other_labels(videos: list[Video], usable_labels: Container[Path | None]) -> list[Video]:
    """Return the videos with only their `usable_labels`. A video that then has no label is left out."""
    videos = [replace(v, labels=tuple(label if label in usable_labels else None for label in v.labels)) for v in videos]
    return [video for video in videos if video.labelled]


def _hold_out(
    stills: list[Video], videos: list[Video], settings: Settings, must_hold_out: bool, names_with_objects: set[str]
) -> tuple[list[Video], list[Video], list[Video]]:
    """Return the stills to train on, the videos to train on, and the held-out data."""

    def sample(items: list[Item]) -> list[Item]:
        minimum = 1 if must_hold_out and len(items) > 1 else 0
        count = min(max(int(len(items) * settings.holdout), minimum), MAX_HELD_OUT)
        return [items[index] for index in sorted(np.random.default_rng(settings.seed).permutation(len(items))[:count])]

    # Whole videos are held out, because neighbouring frames look nearly the same.
    names = list(dict.fromkeys(video.name for video in videos))
    if must_hold_out and len(names_with_objects) > 1:  # The score of a video without objects would say little.
        names = [name for name in names if name in names_with_objects]
    if held_names := sample(names):
        held_out = [video for video in videos if video.name in held_names]
    elif videos and must_hold_out:
        videos, held_out = _split_only_video(videos, settings.holdout)
    else:
        held_out = sample(stills)
    held_frames = {frame for video in held_out for frame in video.frames}
    stills = [still for still in stills if still.frames[0] not in held_frames]
    videos = [video for video in videos if video.frames[0] not in held_frames]
    if must_hold_out and not (held_out and (videos or stills)):
        raise InputError("There is too little data to hold some out and score the result. Give more, or --holdout 0.")
    return stills, videos, held_out


def _split_only_video(parts: list[Video], fraction: float) -> tuple[list[Video], list[Video]]:
    """Split one video into a start to train on and an end to hold out. With a teacher, `parts` are its clips."""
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


def read_clip(video: Video, indices: list[int]) -> tuple[list[np.ndarray], list[Label], list[bool]]:
    """Return the frames, their labels, and whether each frame has a label file. A frame without gets an empty label."""
    files = [video.labels[index] for index in indices]
    labels = [read_label(file) if file else Label(np.zeros((1, 1), np.uint8)) for file in files]
    return [read_still(video.frames[index]) for index in indices], labels, [file is not None for file in files]


def stack_labels(labels: Sequence[Label]) -> tuple[Tensor, Tensor | None]:
    """Return a batch's uint8 masks and its boolean ignored pixels. The latter is None if no label ignores any."""
    masks = torch.from_numpy(np.stack([label.mask for label in labels]))
    if all(label.ignored is None for label in labels):
        return masks, None
    ignored = [np.zeros(label.mask.shape, bool) if label.ignored is None else label.ignored for label in labels]
    return masks, torch.from_numpy(np.stack(ignored))


def random_colour_matrix(rng: np.random.Generator) -> np.ndarray:
    """Return a random change of saturation, contrast, white balance and brightness, as a `cv2.transform` matrix."""
    saturation, contrast = rng.uniform(0.5, 1.3), rng.uniform(0.7, 1.2)
    linear = contrast * rng.uniform(0.93, 1.07, (3, 1)) * (saturation * np.eye(3) + (1 - saturation) / 3)
    # The last column is an offset. Its first term keeps a typical grey level of 110 unchanged by the contrast.
    return np.column_stack([linear, np.full(3, 110 * (1 - contrast) + rng.uniform(-20, 20))])


@torch.no_grad()
def validate(predict: Callable[[Tensor], Tensor], videos: list[Video], size: int, device: torch.device) -> Score:
    """Score a few evenly spaced clips of each video.

    `predict` takes a clip as uint8 (frames, size, size, 3), and returns its saliency maps as (frames, size, size).
    """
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
            scores += [score_frame(maps[t], *labels[t]) for t in np.flatnonzero(has_label)]
        video_scores.append(average(scores))
    return average(video_scores)
