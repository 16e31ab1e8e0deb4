"""Noticing a scene cut."""

import cv2
import numpy as np

# Of DAVIS train's frames, any two from different videos differ by 0.66 or more, and neighbours by 0.14 at the
# median. A needless cut costs a little time and a missed one gives wrong masks, so the limit errs low.
LIMIT = 0.5


def thumbnail(frame: np.ndarray) -> np.ndarray:
    return cv2.resize(frame, (32, 32), interpolation=cv2.INTER_AREA).astype(np.float32)


def contrast(picture: np.ndarray) -> float:
    """The mean distance from the picture's own mean colour, in grey levels."""
    return float(np.abs(picture - picture.mean((0, 1))).mean())


def is_cut(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two frames differ by much, next to their own contrast, so that dark scenes count too."""
    a, b = thumbnail(first), thumbnail(second)
    return float(np.abs(a - b).mean()) > LIMIT * ((contrast(a) + contrast(b)) / 2 + 2)
