"""Choosing varied clips from a user's footage, and keeping the gate's apart from calibration's."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mamnet.datasets import Video, find_videos, holds_data_set
from runtime import InputError
from runtime.clips import CLIP_FRAMES
from runtime.images import list_images, read_image, resize
from runtime.scenes import contrast, is_cut, thumbnail
from runtime.video.discovery import find_inputs

if TYPE_CHECKING:
    from runtime.video.source import Source

CANDIDATES, CALIBRATION_CLIPS, GATE_CLIPS = 160, 24, 32
FLAT, SAME = 2.0, 0.5  # Grey levels: the contrast below which a frame is blank, and the distance at which two are one.


@dataclass(frozen=True)
class Sample:
    """A clip at the network's size, with each frame's label file if it has one."""

    source: str
    pixels: np.ndarray
    labels: Sequence[Path | None] = (None,) * CLIP_FRAMES


@dataclass(frozen=True)
class Footage:
    calibration: list[Sample]
    gate: list[Sample]


def choose(paths: Sequence[Path], size: int, calibrate: bool, moving: bool) -> Footage:
    """Clips for the gate, and if `calibrate` others for calibration. `moving` admits only unbroken, moving shots."""
    sources = [source for path in dict.fromkeys(paths) for source in _sources(path)]
    sources = [sources[index] for index in _spread(len(sources), CANDIDATES)]
    with ThreadPoolExecutor(4) as pool:
        found = [
            s for group in pool.map(partial(_read, count=CANDIDATES // len(sources), size=size), sources) for s in group
        ]
    usable = [sample for sample in found if all(contrast(thumbnail(frame)) > FLAT for frame in sample.pixels)]
    if not usable:
        raise InputError("The --calib footage is black or blank. Give real footage like that the engine will see.")
    if moving:
        usable = [sample for sample in usable if _is_moving_shot(sample.pixels)]
        if not usable:
            raise InputError("--share-deep can be judged only on moving footage, and --calib has none. Give videos.")
    varied = _varied_first(usable)
    if not calibrate:
        return Footage([], varied[:GATE_CLIPS])
    if len(varied) < 2:
        raise InputError(
            "The --calib footage is a single still or a single clip, which leaves nothing unseen to check on. "
            "Give some seconds of varied footage."
        )
    # With enough sources, whole ones are kept apart, since neighbouring clips are nearly the same picture.
    names = list(dict.fromkeys(sample.source for sample in varied))
    sides = (
        [names.index(sample.source) % 2 for sample in varied]
        if len(names) >= 4
        else [i % 2 for i in range(len(varied))]
    )
    calibration, gate = ([s for s, side in zip(varied, sides, strict=True) if side == wanted] for wanted in (0, 1))
    return Footage(calibration[:CALIBRATION_CLIPS], gate[:GATE_CLIPS])


def _spread(length: int, count: int) -> list[int]:
    return np.linspace(0, length - 1, min(length, count)).round().astype(int).tolist()


def _sources(path: Path) -> Sequence[Video | Path]:
    if holds_data_set(path):
        return find_videos(path, "train")
    inputs = find_inputs(path)
    return [Video(str(p), tuple(f := list_images(p)), (None,) * len(f)) if p.is_dir() else p for p in inputs]


def _read(source: Video | Path, count: int, size: int) -> list[Sample]:
    if isinstance(source, Path):
        return [Sample(str(source), np.stack(clip)) for clip in _decode(source, count, size)]
    last = len(source.frames) - 1
    runs = [[min(start + t, last) for t in range(CLIP_FRAMES)] for start in range(0, max(last - 2, 1), CLIP_FRAMES)]
    runs = [run for run in runs if any(source.labels[index] for index in run)] or runs
    return [
        Sample(
            str(source.frames[0]),
            np.stack([resize(read_image(source.frames[index]), size, size) for index in runs[chosen]]),
            [source.labels[index] for index in runs[chosen]],
        )
        for chosen in _spread(len(runs), count)
    ]


def _open(path: Path) -> "Source":
    from runtime.video.source import Source  # Only video files need PyAV.

    return Source(str(path))


def _decode(path: Path, count: int, size: int) -> list[list[np.ndarray]]:
    """Up to `count` clips from all over a video. A long one is sampled by seeking."""
    with _open(path) as source:
        seconds = source.seconds or 0
    if seconds > 5 * count:
        return [
            clip for index in range(count) for clip in islice(_clips(path, size, seconds * (index + 0.5) / count), 1)
        ]
    kept: list[list[np.ndarray]] = []
    step = 1
    for index, clip in enumerate(_clips(path, size, 0)):
        if index % step == 0:
            kept.append(clip)
        if len(kept) > 2 * count:
            kept, step = kept[::2], step * 2
    return [kept[index] for index in _spread(len(kept), count)]


def _clips(path: Path, size: int, start: float) -> Iterator[list[np.ndarray]]:
    with _open(path) as source:
        frames = (picture.for_network(size) for picture in source.pictures(start=start))
        clip = list(islice(frames, CLIP_FRAMES))
        clip = (clip + clip[-1:] * CLIP_FRAMES)[:CLIP_FRAMES]
        while len(clip) == CLIP_FRAMES:
            yield clip
            clip = list(islice(frames, CLIP_FRAMES))


def _is_moving_shot(clip: np.ndarray) -> bool:
    moves = np.abs(thumbnail(clip[0]) - thumbnail(clip[-1])).max() > 4 * FLAT
    return bool(moves) and not any(is_cut(a, b) for a, b in pairwise(clip))


def _varied_first(samples: list[Sample]) -> list[Sample]:
    """Each next clip is the one least like all before it. Repeats are left out."""
    looks = np.stack([thumbnail(sample.pixels[1]).ravel() for sample in samples])
    distance, order = np.full(len(samples), np.inf), []
    while distance.max() > SAME:
        order.append(chosen := int(distance.argmax()))
        distance = np.minimum(distance, np.abs(looks - looks[chosen]).mean(1))
    return [samples[index] for index in order]
