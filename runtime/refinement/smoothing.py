"""Temporal smoothing: blending a frame's logits with the previous frame's along the optical flow, against flicker."""

import cv2
import numpy as np

from ..images import resize
from ..views import FrameView
from .regions import MAX_LOGIT, RegionLogits

FLOW_SIDE = 144  # The side of the images between which the flow is computed.
MAX_WEIGHT = 0.7  # The previous frame's weight where it matches this frame exactly.
ZERO_WEIGHT_MISMATCH = 80.0  # The mismatch between the frames, in grey levels, at which that weight reaches zero.

# Where the flow is wrong, a few pixels may match by chance and keep a ghost of the object. So a logit may rise by more
# than `FREE_RISE` only if the mismatch is below `CLOSE_MISMATCH` in its whole neighbourhood.
FREE_RISE = 2.0
CLOSE_MISMATCH = 20.0
_NEIGHBOURHOOD = np.ones((15, 15), np.uint8)


def smooth(
    view: FrameView, patch: RegionLogits, previous_view: FrameView, previous_patch: RegionLogits
) -> RegionLogits:
    """Blend `patch` with the previous frame's logits, moved along the optical flow.

    The previous frame counts only where its pixels match this frame's, so a moving object leaves no ghost.
    """
    region, logits = patch.region, patch.logits
    current = view.luma_chroma(region, (FLOW_SIDE, FLOW_SIDE))
    previous = previous_view.luma_chroma(region, (FLOW_SIDE, FLOW_SIDE))
    flow = optical_flow(current, previous)
    difference = cv2.transform(cv2.absdiff(current, warp(previous, flow)), np.ones((1, 3)))
    mismatch = cv2.blur(difference, (3, 3))
    weight = resize(MAX_WEIGHT * _similarity(mismatch, ZERO_WEIGHT_MISMATCH), *logits.shape)
    similarity_nearby = _similarity(cv2.dilate(mismatch, _NEIGHBOURHOOD), CLOSE_MISMATCH)
    max_rise = resize(FREE_RISE + 2 * MAX_LOGIT * similarity_nearby, *logits.shape)
    previous_logits = warp(previous_patch.resample(region, logits.shape), flow)
    return RegionLogits(region, logits + np.minimum(weight * (previous_logits - logits), max_rise))


def _similarity(mismatch: np.ndarray, limit: float) -> np.ndarray:
    """Return 1 where there is no mismatch, falling to 0 at `limit`."""
    return np.maximum(1 - mismatch / np.float32(limit), 0)


def optical_flow(current: np.ndarray, previous: np.ndarray) -> np.ndarray:
    """Return the x and y offset from each pixel of `current` to its place in `previous`, as (height, width, 2).

    Channel 0 of both images must be luma.
    """
    dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    dis.setFinestScale(0)
    dis.setGradientDescentIterations(6)  # This is half of the preset's number, and smooths nearly as well.
    return dis.calc(cv2.extractChannel(current, 0), cv2.extractChannel(previous, 0), None)  # type: ignore[call-overload]


def warp(previous: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """Move an image of the previous frame, of any size, so that it lines up with the current frame."""
    height, width = previous.shape[:2]
    x, y = (resize(offsets, height, width) for offsets in cv2.split(flow))
    x = x * (width / flow.shape[1]) + np.arange(width, dtype=np.float32)
    y = y * (height / flow.shape[0]) + np.arange(height, dtype=np.float32)[:, None]
    return cv2.remap(previous, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
