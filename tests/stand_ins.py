"""Engines that take whatever is red for the object, and pictures for them. They have a real network's blind spots."""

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


def seeing(spec=CLIP, see=redness, runs=None):
    """An engine whose map of a frame (S, S, 3) is `see(frame)`. `runs` collects the batch size of each run."""

    def run(inputs):
        pixels = inputs["frame" if spec.stream else "clips"]
        if runs is not None:
            runs.append(len(pixels))
        maps = np.float32([[see(frame) for frame in clip] for clip in pixels])
        check = maps.mean(3).reshape(len(maps), -1)
        if spec.stream:
            return {"saliency": inputs["current"].reshape(maps.shape), "next": maps.reshape(1, -1), "check": check}
        return {"saliency": maps, "check": check}

    return Engine(CpuRunner(spec, "", run))


def discs(shape, *places, colour=RED, behind=None):
    """A frame with a disc at each (x, y, radius), and its exact opacity. The background is dull by default."""
    rows, columns = np.indices(shape, np.float32)
    alpha = np.zeros(shape, np.float32)
    for x, y, radius in places:
        alpha = np.maximum(alpha, (radius + 0.5 - np.hypot(columns - x, rows - y)).clip(0, 1))
    if behind is None:
        behind = cv2.resize(
            np.random.default_rng(0).integers((60, 90, 90), (90, 150, 150), (9, 9, 3), np.uint8), shape[::-1]
        )
    return np.rint(alpha[..., None] * colour + (1 - alpha[..., None]) * behind).astype(np.uint8), alpha


def overlap(saliency, alpha):
    return ((saliency > 0.5) & (alpha > 0.5)).sum() / ((saliency > 0.5) | (alpha > 0.5)).sum()
