"""Fake engines that take whatever is red for the object, and frames for them. They have a network's low resolution."""

import cv2
import numpy as np

from runtime import Engine
from runtime.backends.cpu import CpuRunner
from runtime.spec import Spec

SIZE = 64
CLIP, STREAM = Spec(SIZE), Spec(SIZE, state_size=SIZE * SIZE)
RED = (230, 30, 30)


def redness(pixels):
    logits = (pixels @ np.float32([0.2, -0.1, -0.1]) - 10).clip(-20, 20)
    return 1 / (1 + np.exp(-logits))


def fake_engine(spec=CLIP, predict=redness, runs=None):
    """An engine whose map of a frame (S, S, 3) is `predict(frame)`. `runs` collects the batch size of each run."""

    def run(inputs):
        pixels = inputs["frame" if spec.stream else "clips"]
        if runs is not None:
            runs.append(len(pixels))
        maps = np.float32([[predict(frame) for frame in clip] for clip in pixels])
        check = maps.mean(3).reshape(len(maps), -1)
        if spec.stream:
            return {"saliency": inputs["current"].reshape(maps.shape), "next": maps.reshape(1, -1), "check": check}
        return {"saliency": maps, "check": check}

    return Engine(CpuRunner(spec, "", run))


def discs(shape, *places, colour=RED, background=None):
    """A frame with a disc at each (x, y, radius), and its exact opacity. The background is dull by default."""
    rows, columns = np.indices(shape, np.float32)
    alpha = np.zeros(shape, np.float32)
    for x, y, radius in places:
        alpha = np.maximum(alpha, (radius + 0.5 - np.hypot(columns - x, rows - y)).clip(0, 1))
    if background is None:
        background = cv2.resize(
            np.random.default_rng(0).integers((60, 90, 90), (90, 150, 150), (9, 9, 3), np.uint8), shape[::-1]
        )
    return np.rint(alpha[..., None] * colour + (1 - alpha[..., None]) * background).astype(np.uint8), alpha


def iou(saliency, alpha):
    return ((saliency > 0.5) & (alpha > 0.5)).sum() / ((saliency > 0.5) | (alpha > 0.5)).sum()
