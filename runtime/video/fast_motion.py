"""Telling a fast pan from a scene cut. For the network a needless cut costs little, so its test takes both for cuts."""

import cv2
import numpy as np

from ..flow import flow_between, moved
from ..scenes import is_cut

# In DAVIS train, frames of different videos differ in at least 0.3 of their colours, and those of a fast pan in at
# most 0.18. Dark or grey scenes all have much the same colours, so there the flow decides.
MOST_CHANGE_OF_COLOURS = 0.2

_SIDE = 96


def is_only_motion(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two RGB frames have much the same colours, and look alike once the optical flow is undone."""
    first, second = (cv2.resize(frame, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA) for frame in (first, second))
    if 1 - np.minimum(_colours(first), _colours(second)).sum() >= MOST_CHANGE_OF_COLOURS:
        return False
    flow = flow_between(cv2.cvtColor(second, cv2.COLOR_RGB2GRAY), cv2.cvtColor(first, cv2.COLOR_RGB2GRAY))
    return not is_cut(moved(first, flow), second)


def _colours(frame: np.ndarray) -> np.ndarray:
    """The share of the frame that has each of 512 colours."""
    return cv2.calcHist([frame], [0, 1, 2], None, [8] * 3, [0, 256] * 3) / _SIDE**2
