"""Scene cut detection. This is the only definition of a cut in the toolkit.

Two neighbouring frames are compared as small thumbnails. A cut is a large difference that neither a fade nor a camera
pan explains. A thumbnail is made from only a few rows of its frame, so little has to be downloaded from a GPU.
"""

from itertools import product

import cv2
import numpy as np

from .arrays import Array, Memory, middle_rows

THUMBNAIL_SIDE = 32  # Every engine's size is a multiple of this.

# Both thresholds are for `_difference`, and were chosen on DAVIS train. There, frames of different videos differ by at
# least 0.28, and neighbouring frames by 0.013 at the median. A false cut costs less than a missed one, which gives
# wrong masks, so the thresholds are low.
CUT_THRESHOLD = 0.14
# A fade or a pan explains a difference if undoing it leaves no more than this.
RESIDUAL_THRESHOLD = 0.1

MAX_PAN = 6  # The fastest pan that is searched for, in thumbnail pixels per frame.
MAX_FADE_GAIN = 2.5  # The largest factor by which one step of a fade changes the contrast.
MAX_FADE_START = 8.0  # The most contrast, in grey levels, that the first step of a fade gives a blank frame.
NOISE = 2.0  # Grey levels that are added to the contrast, so that grain in a blank frame is not a large difference.

_NEIGHBOURHOOD = np.ones((3, 3), np.uint8)


def is_cut(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether a cut lies between two uint8 RGB frames of any size."""
    before, after = (thumbnail(frame[middle_rows(len(frame), THUMBNAIL_SIDE)]) for frame in (first, second))
    return is_cut_between_thumbnails(before, after)


def is_cut_between_thumbnails(before: np.ndarray, after: np.ndarray) -> bool:
    """The same as `is_cut`, for two results of `read_thumbnails`."""
    if _difference(before, after) <= CUT_THRESHOLD:
        return False  # Nearly every pair of frames ends here.
    return not _is_fade(before, after) and not _is_pan(before, after)


def read_thumbnails(frames: Array, memory: Memory) -> list[np.ndarray]:
    """Make a thumbnail of each of `frames` (N, S, S, 3), which have an engine's size and lie in `memory`."""
    return [thumbnail(rows) for rows in memory.read_rows(frames, THUMBNAIL_SIDE)]


def thumbnail(frame: np.ndarray) -> np.ndarray:
    return cv2.resize(frame, (THUMBNAIL_SIDE, THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA).astype(np.float32)


def contrast(image: np.ndarray) -> float:
    """The mean distance of the pixels from the image's mean colour, in grey levels."""
    return cv2.norm(cv2.absdiff(image, cv2.mean(image)), cv2.NORM_L1) / image.size  # type: ignore[call-overload]


def _difference(first: np.ndarray, second: np.ndarray) -> float:
    """How much two thumbnails differ, as a share of their contrast, so that cuts between dark scenes count too."""
    distance = (_distance_to_nearby(first, second) + _distance_to_nearby(second, first)) / 2
    return distance / ((contrast(first) + contrast(second)) / 2 + NOISE)


def _distance_to_nearby(image: np.ndarray, other: np.ndarray) -> float:
    """The mean distance of each pixel from the range of values around it in `other`. This ignores slow motion."""
    darkest, brightest = cv2.erode(other, _NEIGHBOURHOOD), cv2.dilate(other, _NEIGHBOURHOOD)
    return _mean_distance(image, cv2.min(cv2.max(image, darkest), brightest))


def _mean_distance(first: np.ndarray, second: np.ndarray) -> float:
    return cv2.norm(first, second, cv2.NORM_L1) / first.size


def _is_fade(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether the thumbnails match once they have the same mean colour and contrast."""
    faint, strong = sorted((before, after), key=contrast)
    if contrast(strong) > MAX_FADE_GAIN * contrast(faint) + MAX_FADE_START:
        return False  # Any image matches a blank one when it is faded enough, but a jump to black is a cut.
    gain = contrast(faint) / contrast(strong) if contrast(strong) else 1
    faded = (strong - strong.mean((0, 1))) * gain + faint.mean((0, 1))
    return _difference(faint, faded) <= RESIDUAL_THRESHOLD


def _is_pan(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether the thumbnails match once one is shifted as a whole.

    Optical flow would also explain a subject that jumps in front of a still background, which is a jump cut.
    """
    shifts = product(range(-MAX_PAN, MAX_PAN + 1), repeat=2)
    overlaps = (
        (before[_overlap(down), _overlap(right)], after[_overlap(-down), _overlap(-right)]) for down, right in shifts
    )
    best = min(overlaps, key=lambda pair: _mean_distance(*pair))
    return _difference(*best) <= RESIDUAL_THRESHOLD


def _overlap(shift: int) -> slice:
    """The rows or columns of a thumbnail that stay in view when it moves by `shift`."""
    return slice(max(-shift, 0), THUMBNAIL_SIDE - max(shift, 0))
