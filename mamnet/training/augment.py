"""Random changes to a clip. Every frame and label of the clip gets the same one."""

import cv2
import numpy as np

from runtime.images import resize


def augment(
    frames: list[np.ndarray], labels: list[np.ndarray], size: int, rng: np.random.Generator, strong: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Frames (T, S, S, 3) and labels (T, S, S), flipped half of the time. `strong` adds geometry and colour."""
    if strong:
        view, colour = _random_view(rng), random_colour(rng)
        frames = [cv2.transform(_warp(frame, view, size), colour) for frame in frames]
        labels = [_warp(label, view, size) for label in labels]
    else:
        frames, labels = ([resize(image, size, size) for image in images] for images in (frames, labels))
    step = -1 if rng.random() < 0.5 else 1
    return np.stack(frames)[:, :, ::step], np.stack(labels)[:, :, ::step]


def _random_view(rng: np.random.Generator) -> np.ndarray:
    """An affine map of the unit square about its centre."""
    zoom, aspect = np.exp(rng.uniform(-0.35, 0.25)), np.exp(rng.uniform(-0.15, 0.15))
    linear = cv2.getRotationMatrix2D((0, 0), rng.normal(0, 5), zoom)[:, :2] * [aspect, 1 / aspect]
    return np.column_stack([linear, rng.uniform(-0.08, 0.08, 2)])


def _warp(image: np.ndarray, view: np.ndarray, size: int) -> np.ndarray:
    extent = np.array(image.shape[1::-1])
    linear = view[:, :2] * size / extent
    shift = view[:, 2] * size + (size - 1) / 2 - linear @ ((extent - 1) / 2)
    return cv2.warpAffine(image, np.column_stack([linear, shift]), (size, size), borderMode=cv2.BORDER_REFLECT)


def random_colour(rng: np.random.Generator) -> np.ndarray:
    """Saturation, contrast, white balance and brightness as one 3x4 matrix."""
    saturation, contrast = rng.uniform(0.5, 1.3), rng.uniform(0.7, 1.2)
    linear = contrast * rng.uniform(0.93, 1.07, (3, 1)) * (saturation * np.eye(3) + (1 - saturation) / 3)
    return np.column_stack([linear, np.full(3, 110 * (1 - contrast) + rng.uniform(-20, 20))])
