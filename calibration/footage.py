"""Choosing varied clips from the user's footage: some to calibrate INT8, and others to check its accuracy."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from mamnet.footage import Sample, find_sources, sample_clips
from runtime import InputError
from runtime.scenes import contrast, is_cut, thumbnail

CANDIDATES = 160  # This many clips are sampled, and the most varied of them are used.
CALIBRATION_CLIPS = 24
GATE_CLIPS = 32
MIN_SOURCES_TO_SPLIT = 4  # With at least this many videos, no video is used both to calibrate and to check.

# These thresholds are in grey levels, measured on thumbnails.
BLANK_CONTRAST = 2.0  # A frame with no more contrast than this is blank.
DUPLICATE_DISTANCE = 0.5  # Two clips whose mean difference is no more than this are duplicates.
MOTION_THRESHOLD = 8.0  # A clip has motion if some pixel changes by more than this.

_DECODING_THREADS = 4


@dataclass(frozen=True)
class Footage:
    """The clips that calibrate INT8, and the clips on which the accuracy gate compares an engine with FP32."""

    calibration: list[Sample]
    gate: list[Sample]


def choose(paths: Sequence[Path], size: int, calibrate: bool, moving: bool) -> Footage:
    """Choose clips for the accuracy gate, and different ones for calibration.

    Args:
        paths: Videos, folders of frames, trees of either, or labelled data sets.
        size: The width and height that frames are resized to.
        calibrate: Whether calibration clips are needed. If not, `Footage.calibration` is empty.
        moving: Whether to use only clips that have motion and no scene cut.
    """
    sources = find_sources(paths, most=CANDIDATES)
    with ThreadPoolExecutor(_DECODING_THREADS) as pool:
        groups = pool.map(lambda source: list(sample_clips(source, CANDIDATES // len(sources), size)), sources)
        samples = [sample for group in groups for sample in group]
    samples = [sample for sample in samples if not _has_blank_frame(sample.pixels)]
    if not samples:
        raise InputError("The --calib footage is black or blank. Give real footage like that the engine will see.")
    if moving:
        samples = [sample for sample in samples if _has_motion_and_no_cut(sample.pixels)]
        if not samples:
            raise InputError("--share-deep can be checked only on moving footage, and --calib has none. Give videos.")
    samples = _most_varied_first(samples)
    if not calibrate:
        return Footage([], samples[:GATE_CLIPS])
    if len(samples) < 2:
        raise InputError(
            "The --calib footage is a single still or a single clip, which leaves nothing unseen to check on. "
            "Give some seconds of varied footage."
        )
    calibration, gate = _split(samples)
    return Footage(calibration[:CALIBRATION_CLIPS], gate[:GATE_CLIPS])


def _has_blank_frame(clip: np.ndarray) -> bool:
    return any(contrast(thumbnail(frame)) <= BLANK_CONTRAST for frame in clip)


def _has_motion_and_no_cut(clip: np.ndarray) -> bool:
    largest_change = np.abs(thumbnail(clip[0]) - thumbnail(clip[-1])).max()
    return bool(largest_change > MOTION_THRESHOLD) and not any(is_cut(a, b) for a, b in pairwise(clip))


def _most_varied_first(samples: list[Sample]) -> list[Sample]:
    """Order the clips by farthest-point sampling, and drop duplicates. Each is the least like all earlier clips."""
    thumbnails = np.stack([thumbnail(sample.pixels[1]).ravel() for sample in samples])
    distance_to_chosen = np.full(len(samples), np.inf)
    chosen = []
    while distance_to_chosen.max() > DUPLICATE_DISTANCE:
        farthest = int(distance_to_chosen.argmax())
        chosen.append(samples[farthest])
        distance_to_chosen = np.minimum(distance_to_chosen, np.abs(thumbnails - thumbnails[farthest]).mean(1))
    return chosen


def _split(samples: list[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Split the clips into two sets.

    The clips of one video look alike, so if there are enough videos, all the clips of a video go into the same set.
    """
    sources = list(dict.fromkeys(sample.source for sample in samples))
    if len(sources) < MIN_SOURCES_TO_SPLIT:
        return samples[::2], samples[1::2]
    first = [sample for sample in samples if sample.source in sources[::2]]
    second = [sample for sample in samples if sample.source in sources[1::2]]
    return first, second
