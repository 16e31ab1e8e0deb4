"""Noticing a scene cut. Only a few rows of each frame are read, so that it is quick and little leaves a GPU."""

from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np

from .arrays import Array, Memory, middle_rows
from .clips import CLIP_FRAMES

SIDE = 32  # Of a thumbnail. Every engine's size is a multiple of it.

# Of DAVIS train's frames, sampled pairs from different videos differ by 0.28 or more, and neighbours by 0.013 at the
# median. A needless cut costs a little time and a missed one gives wrong masks, so the limit errs low.
LIMIT = 0.14

_AROUND = np.ones((3, 3), np.uint8)


class Sketch(NamedTuple):
    """What is compared of a frame: its thumbnail, and the darkest and brightest value around each pixel of that."""

    thumbnail: np.ndarray
    darkest: np.ndarray
    brightest: np.ndarray
    contrast: float

    @staticmethod
    def of_rows(rows: np.ndarray) -> "Sketch":
        small = thumbnail(rows)
        return Sketch(small, cv2.erode(small, _AROUND), cv2.dilate(small, _AROUND), contrast(small))

    def differs_from(self, other: "Sketch") -> bool:
        """By much, next to the frames' own contrast, so that dark scenes count too."""
        change = (self._unexplained_by(other) + other._unexplained_by(self)) / 2
        return change > LIMIT * ((self.contrast + other.contrast) / 2 + 2)

    def _unexplained_by(self, other: "Sketch") -> float:
        """The mean distance from any value that `other` has nearby. So what has only moved does not count."""
        nearest = cv2.min(cv2.max(self.thumbnail, other.darkest), other.brightest)
        return cv2.norm(self.thumbnail, nearest, cv2.NORM_L1) / nearest.size


def thumbnail(frame: np.ndarray) -> np.ndarray:
    return cv2.resize(frame, (SIDE, SIDE), interpolation=cv2.INTER_AREA).astype(np.float32)


def contrast(picture: np.ndarray) -> float:
    """The mean distance from the picture's own mean colour, in grey levels."""
    return cv2.norm(cv2.absdiff(picture, cv2.mean(picture)), cv2.NORM_L1) / picture.size  # type: ignore[call-overload]


def sketches(frames: Array, memory: Memory) -> list[Sketch]:
    """Of frames (N, S, S, 3) at an engine's size."""
    return [Sketch.of_rows(rows) for rows in memory.read_rows(frames, SIDE)]


def cuts_in_clips(clips: Array, memory: Memory) -> list[list[bool]]:
    """For each of `clips` (B, 4, S, S, 3), whether there is a cut between each pair of neighbouring frames."""
    found = sketches(clips.reshape((len(clips) * CLIP_FRAMES, *clips.shape[2:])), memory)
    by_clip = (found[start : start + CLIP_FRAMES] for start in range(0, len(found), CLIP_FRAMES))
    return [[before.differs_from(after) for before, after in pairwise(clip)] for clip in by_clip]


class CutFinder:
    """Compares each frame of a video with the one before."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._before: Sketch | None = None

    def comes_after_cut(self, pixels: Array) -> bool:
        """For the next frame (S, S, 3), at an engine's size. The first comes after none."""
        before, (self._before,) = self._before, sketches(pixels.reshape((1, *pixels.shape)), self._memory)
        return before is not None and before.differs_from(self._before)


def is_cut(first: np.ndarray, second: np.ndarray) -> bool:
    """For two frames of any size. At an engine's size it is that engine's judgement."""
    before, after = (Sketch.of_rows(frame[middle_rows(len(frame), SIDE)]) for frame in (first, second))
    return before.differs_from(after)
