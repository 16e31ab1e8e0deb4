"""The training data, read once in full so that a bad file stops the run at its start."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runtime.errors import InputError
from runtime.images import read_image

from ..datasets import Video, find_videos, read_mask
from .recipe import Settings

MOST_STILLS_HELD_OUT = 200


@dataclass(frozen=True)
class Corpus:
    stills: list[Video]
    videos: list[Video]
    held_out: list[Video]
    area: dict[Path, float]  # The share of each label that is object.

    def summary(self) -> str:
        frames = sum(len(video.frames) for video in self.videos)
        unlabelled = frames - sum(len(video.labelled) for video in self.videos)
        held = [video.name for video in self.held_out if not video.still]
        return (
            f"Training on {len(self.stills)} images and {len(self.videos)} videos of {frames} frames "
            f"({unlabelled} without a label, used as neighbours only). "
            f"{sum(area == 0 for area in self.area.values())} empty masks count as all background. "
            f"Held out: {', '.join(held) or f'{len(self.held_out)} images'}."
        )


def load_corpus(settings: Settings) -> Corpus:
    stills = [still for root in settings.images for video in find_videos(root, "train") for still in as_stills(video)]
    videos = [video for root in settings.videos for video in find_videos(root, "train")]
    if any(video.still for video in videos):
        raise InputError("A folder given as --videos is a flat image set. Give it as --images.")
    with ThreadPoolExecutor() as pool:
        area = {label: share for found in pool.map(_inspect, stills + videos) for label, share in found.items()}
    if not any(area.values()):
        raise InputError("Every mask is empty, so there is nothing to learn. Objects must be bright on black.")

    # Whole videos are held out, because neighbouring frames are nearly the same picture.
    source = videos if int(len(videos) * settings.holdout) else stills
    count = min(int(len(source) * settings.holdout), MOST_STILLS_HELD_OUT)
    held_out = [
        source[index] for index in sorted(np.random.default_rng(settings.seed).permutation(len(source))[:count])
    ]
    held = {frame for video in held_out for frame in video.frames}
    stills, videos = ([video for video in group if video.frames[0] not in held] for group in (stills, videos))
    return Corpus(stills, videos, held_out, area)


def as_stills(video: Video) -> list[Video]:
    return [Video(video.name, (video.frames[index],), (video.labels[index],), still=True) for index in video.labelled]


def _inspect(video: Video) -> dict[Path, float]:
    area = {}
    for frame, label in zip(video.frames, video.labels, strict=True):
        height, width = read_image(frame).shape[:2]
        if label:
            mask = read_mask(label)
            if abs(mask.shape[1] / mask.shape[0] * height / width - 1) > 0.05:
                raise InputError(
                    f"{label} is {mask.shape[1]}x{mask.shape[0]} but its frame is {width}x{height}. "
                    "Save the mask in the frame's shape."
                )
            area[label] = float((mask > 128).mean())
    return area
