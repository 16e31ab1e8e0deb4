"""Choosing varied clips from a user's footage, and keeping the gate's apart from calibration's."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from mamnet.footage import Sample, find_sources, sample_clips
from runtime import InputError
from runtime.scenes import contrast, is_cut, thumbnail

CANDIDATES, CALIBRATION_CLIPS, GATE_CLIPS = 160, 24, 32
FLAT, SAME = 2.0, 0.5  # Grey levels: the contrast below which a frame is blank, and the distance at which two are one.


@dataclass(frozen=True)
class Footage:
    calibration: list[Sample]
    gate: list[Sample]


def choose(paths: Sequence[Path], size: int, calibrate: bool, moving: bool) -> Footage:
    """Clips for the gate, and if `calibrate` others for calibration. `moving` admits only unbroken, moving shots."""
    sources = find_sources(paths, most=CANDIDATES)
    with ThreadPoolExecutor(4) as pool:
        groups = pool.map(lambda source: list(sample_clips(source, CANDIDATES // len(sources), size)), sources)
        found = [sample for group in groups for sample in group]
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
