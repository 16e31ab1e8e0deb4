"""Scene cut detection. This is the only definition of a cut in the toolkit.

Two neighbouring frames are compared as small thumbnails of their active picture, so bars do not hide a cut. A cut is a
spike: a difference that is far above the differences of nearby frames, and that neither a fade nor a camera pan
explains. Fast motion is no spike, because it keeps the differences high for many frames.
"""

from collections import deque
from collections.abc import Sequence
from itertools import pairwise, product
from typing import NamedTuple

import cv2
import numpy as np

from .active_picture import SLACK, read_sample, rough_block
from .views import Region, RgbView

THUMBNAIL_SIDE = 32  # Every engine's size is a multiple of this.

# The thresholds are for `_difference`, and were chosen on DAVIS train. There, neighbouring frames differ by 0.009 at
# the median, and frames of different videos by at least 0.36.
SPIKE_RATIO = 3  # The threshold is this many times the largest difference among the nearby pairs of frames.
MIN_THRESHOLD = 0.07  # This keeps a small change in a still scene from counting as a cut.
MAX_THRESHOLD = 0.28  # This finds a cut to other footage even in fast motion, or just after another cut.
LONE_PAIR_THRESHOLD = 0.14  # This is the threshold when there are no nearby pairs.
# A difference below that threshold must also cover this fraction of the picture. A title or a small object that pops up
# in a still scene covers less.
MIN_CHANGED_AREA = 0.15
MAX_RESIDUAL = 0.7  # A fade or a pan explains a difference if undoing it leaves at most this fraction of the threshold.
# In a video, this many earlier pairs are nearby. That spans the repeated frames of 12 fps footage shown at 60 fps.
RECENT_PAIRS = 6

MAX_PAN = 6  # The fastest pan that is searched for, in thumbnail pixels per frame.
MAX_FADE_GAIN = 2.5  # The largest factor by which one step of a fade changes the contrast.
MAX_FADE_START = 8.0  # The most contrast, in grey levels, that a blank frame gains in the first step of a fade.
NOISE = 2.0  # Grey levels that are added to the contrast, so that grain in a blank frame is not a large difference.

_NEIGHBOURHOOD = np.ones((3, 3), np.uint8)


class CutDetector:
    """Finds the cuts in a video whose frames arrive one by one. It never looks ahead, so it adds no delay."""

    def __init__(self) -> None:
        self._previous: _Image | None = None
        self._recent_differences: deque[float] = deque(maxlen=RECENT_PAIRS)

    def push(self, sample: np.ndarray, picture: Region | None = None) -> bool:
        """Take the next frame's `read_sample`, and return whether a cut comes just before that frame.

        `picture` is the active picture in the sample's pixels, if the caller knows that it is not the whole frame.
        """
        previous = self._previous
        self._previous = _Image(sample, picture or rough_block(sample))
        if previous is None:
            return False
        pair = _Pair(previous, self._previous, picture)
        found = pair.is_cut(self._recent_differences)
        self._recent_differences.append(pair.difference)
        return found


def find_cuts(frames: Sequence[np.ndarray] | np.ndarray) -> list[bool]:
    """Return whether a cut lies between each two neighbours in a short clip of small uint8 RGB images of one shape.

    Each pair is judged against all the other pairs. The images may hold only some evenly spaced rows of their frames.
    """
    images = (_Image(frame, rough_block(frame)) for frame in frames)
    pairs = [_Pair(before, after) for before, after in pairwise(images)]
    return [pair.is_cut([other.difference for other in pairs if other is not pair]) for pair in pairs]


def is_cut(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether a cut lies between two uint8 RGB frames of any size. With more frames, use `CutDetector`."""
    return find_cuts([read_sample(RgbView(frame)) for frame in (first, second)])[0]


class _Image(NamedTuple):
    pixels: np.ndarray
    block: Region | None  # The rectangle that the image shows on a plain surround, if there is one.


def _shared_block(first: _Image, second: _Image) -> Region | None:
    """Return the images' block if it is in the same place in both, as a picture between bars is."""
    if first.block and second.block and np.abs(np.subtract(first.block, second.block)).max() <= SLACK:
        return second.block
    return None


class _Pair:
    """The thumbnails of two neighbouring frames, and how much they differ."""

    def __init__(self, before: _Image, after: _Image, picture: Region | None = None) -> None:
        part = (picture or _shared_block(before, after) or Region.whole(after.pixels.shape)).slices
        self._thumbnails = thumbnail(before.pixels[part]), thumbnail(after.pixels[part])
        self.difference = _difference(*self._thumbnails)

    def is_cut(self, nearby_differences: Sequence[float]) -> bool:
        threshold = LONE_PAIR_THRESHOLD
        if nearby_differences:
            threshold = min(max(SPIKE_RATIO * max(nearby_differences), MIN_THRESHOLD), MAX_THRESHOLD)
        if self.difference <= threshold:
            return False  # Nearly every pair of frames ends here.
        if self.difference <= LONE_PAIR_THRESHOLD and _changed_area(*self._thumbnails) < MIN_CHANGED_AREA:
            return False
        limit = MAX_RESIDUAL * threshold
        return _fade_residual(*self._thumbnails) > limit and _pan_residual(*self._thumbnails) > limit


def thumbnail(frame: np.ndarray) -> np.ndarray:
    """Shrink an image to a float32 square of THUMBNAIL_SIDE pixels."""
    return cv2.resize(frame, (THUMBNAIL_SIDE, THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA).astype(np.float32)


def contrast(image: np.ndarray) -> float:
    """The mean distance of the pixels from the image's mean colour, in grey levels."""
    return cv2.norm(cv2.absdiff(image, cv2.mean(image)), cv2.NORM_L1) / image.size  # type: ignore[call-overload]


def _difference(first: np.ndarray, second: np.ndarray) -> float:
    """How much two thumbnails differ, as a fraction of their contrast, so that cuts between dark scenes count too."""
    distance = (_distance_to_nearby(first, second) + _distance_to_nearby(second, first)) / 2
    return distance / ((contrast(first) + contrast(second)) / 2 + NOISE)


def _changed_area(first: np.ndarray, second: np.ndarray) -> float:
    """The fraction of the pixels that differ by more than a quarter of the contrast."""
    return float((np.abs(first - second).mean(2) > contrast(first) / 4 + NOISE).mean())


def _distance_to_nearby(image: np.ndarray, other: np.ndarray) -> float:
    """The mean distance of each pixel from the range of values around it in `other`. This ignores slow motion."""
    darkest, brightest = cv2.erode(other, _NEIGHBOURHOOD), cv2.dilate(other, _NEIGHBOURHOOD)
    return _mean_distance(image, cv2.min(cv2.max(image, darkest), brightest))


def _mean_distance(first: np.ndarray, second: np.ndarray) -> float:
    return cv2.norm(first, second, cv2.NORM_L1) / first.size


def _fade_residual(before: np.ndarray, after: np.ndarray) -> float:
    """How much the thumbnails still differ once they have the same mean colour and contrast."""
    faint, strong = sorted((before, after), key=contrast)
    if contrast(strong) > MAX_FADE_GAIN * contrast(faint) + MAX_FADE_START:
        return np.inf  # Any image matches a blank one when it is faded enough, but a jump to black is a cut.
    gain = contrast(faint) / contrast(strong) if contrast(strong) else 1
    faded = (strong - strong.mean((0, 1))) * gain + faint.mean((0, 1))
    return _difference(faint, faded)


def _pan_residual(before: np.ndarray, after: np.ndarray) -> float:
    """How much the thumbnails still differ once one is shifted as a whole to match the other.

    Optical flow is not used, as it would also explain a subject that jumps in front of a still background.
    """
    shifts = product(range(-MAX_PAN, MAX_PAN + 1), repeat=2)
    overlaps = (
        (before[_overlap(down), _overlap(right)], after[_overlap(-down), _overlap(-right)]) for down, right in shifts
    )
    best = min(overlaps, key=lambda pair: _mean_distance(*pair))
    return _difference(*best)


def _overlap(shift: int) -> slice:
    """The rows or columns of a thumbnail that stay in view when it moves by `shift`."""
    return slice(max(-shift, 0), THUMBNAIL_SIDE - max(shift, 0))
