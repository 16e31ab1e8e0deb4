"""Seeded clips for checking an export when there is no footage. They never calibrate INT8."""

import cv2
import numpy as np

from runtime.clips import CLIP_FRAMES


def scene(size: int, seed: int = 0) -> np.ndarray:
    """uint8 RGB (4, S, S, 3): a bright ball that crosses a panning, textured background."""
    rng = np.random.default_rng(seed)
    wide = size * 5 // 4
    layers = [cv2.resize(rng.random((n, n, 3), np.float32), (wide, wide)) for n in (3, 12, 96)]
    background = (40 + 70 * layers[0] + 40 * layers[1] + 30 * layers[2]).astype(np.uint8)
    clip = np.stack([background[:size, t * size // 32 :][:, :size] for t in range(CLIP_FRAMES)])
    for t, frame in enumerate(clip):
        centre = (size * (7 + t) // 16, size // 2)
        cv2.circle(frame, centre, size // 5, (235, 60, 30), cv2.FILLED)
        cv2.circle(frame, centre, size // 10, (250, 230, 90), cv2.FILLED)
    return clip


def extremes(size: int) -> np.ndarray:
    """A clip that drives activations high: white, black, saturated noise, and saturated blocks."""
    noise = np.random.default_rng(0).integers(0, 2, (size, size, 3), np.uint8) * 255
    blocks = noise[: size // 8, : size // 8].repeat(8, 0).repeat(8, 1)
    return np.stack([np.full_like(noise, 255), np.zeros_like(noise), noise, blocks])
