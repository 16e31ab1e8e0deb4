"""Keying out a green or blue screen where it shows through gaps that are too narrow for the network."""

import cv2
import numpy as np

VIVID = 60  # The least distance of a screen's chroma from grey. Lawns and most skies stay below it.
EVEN = 0.9  # The share of the background that must have the screen's colour.
SAME, OTHER = 0.2, 0.5  # The distances from that colour, as shares of its vividness, at which the key starts and ends.

_WEIGHTS = np.array([[0.5, 1, 1]])  # Luma counts less, as a screen is never lit evenly.


def screen_colour(background: np.ndarray) -> np.ndarray | None:
    """From uint8 samples (N, 3) of the background's Y, Cr and Cb. None if it is no screen."""
    if not len(background):
        return None
    colour = np.median(background, 0)
    is_green_or_blue = colour[1] < 128 and _vividness(colour) >= VIVID
    return colour if is_green_or_blue and (key(background[None], colour) < 128).mean() >= EVEN else None


def key(colours: np.ndarray, screen: np.ndarray) -> np.ndarray:
    """uint8 (H, W) for `colours` (H, W, 3): 0 where they are the screen's, and 255 where they are clearly not."""
    distances = np.abs(np.arange(256)[:, None] - screen) * _WEIGHTS
    distance = cv2.transform(cv2.LUT(colours, distances[:, None].astype(np.uint8)), np.ones((1, 3)))
    ramp = np.interp(np.arange(256) / _vividness(screen), (SAME, OTHER), (0, 255))
    return cv2.LUT(distance, ramp.astype(np.uint8))


def _vividness(colour: np.ndarray) -> float:
    return float(np.linalg.norm(colour[1:] - 128))
