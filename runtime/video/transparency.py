"""Arithmetic on images with alpha. Each image is uint8 RGB or RGBA of shape (height, width, channels)."""

import cv2
import numpy as np

# The network sees this level of grey behind transparent pixels. On black, it could not find a black logo or drawing.
BACKDROP = 128


def is_opaque(pixels: np.ndarray) -> bool:
    return pixels.shape[2] == 3 or pixels[..., 3].min() == 255


def premultiply(pixels: np.ndarray) -> np.ndarray:
    """Multiply RGBA colours by their alpha. This removes whatever colours a file hides in its transparent pixels."""
    return cv2.cvtColor(pixels, cv2.COLOR_RGBA2mRGBA)


def over_backdrop(pixels: np.ndarray) -> np.ndarray:
    """Composite premultiplied RGBA over the grey backdrop, and return RGB. RGB is returned as it is."""
    if pixels.shape[2] == 3:
        return pixels
    return cv2.transform(pixels, np.hstack([np.eye(3), np.full((3, 2), (-BACKDROP / 255, BACKDROP))]))
