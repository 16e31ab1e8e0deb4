"""Optical flow between two small pictures."""

import cv2
import numpy as np

from .images import resize


def flow_between(now: np.ndarray, then: np.ndarray) -> np.ndarray:
    """(H, W, 2): for each pixel of `now`, how far across and down it lay in `then`. Their first channel is luma."""
    finder = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    finder.setFinestScale(0)
    finder.setGradientDescentIterations(6)  # Half the preset's, which steadies nearly as well.
    return finder.calc(cv2.extractChannel(now, 0), cv2.extractChannel(then, 0), None)  # type: ignore[call-overload]


def moved(picture: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """A `picture` of any size from the time of `then`, with everything where it lies in `now`."""
    height, width = picture.shape[:2]
    across, down = (resize(part, height, width) for part in cv2.split(flow))
    across = across * (width / flow.shape[1]) + np.arange(width, dtype=np.float32)
    down = down * (height / flow.shape[0]) + np.arange(height, dtype=np.float32)[:, None]
    return cv2.remap(picture, across, down, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
