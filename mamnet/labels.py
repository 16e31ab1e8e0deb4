"""A label file as a mask, however it was saved."""

import functools
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from runtime.errors import InputError
from runtime.images import decode, list_images

IGNORE = 255  # In a label that numbers its objects, this marks the pixels that count for nothing.
MOST_OBJECTS = 32  # A higher value beside 255 is a shade of grey, as in a trimap.
LABELS_SAMPLED = 8  # About this many of a folder's labels are read to learn whether 255 means "ignore" in it.


class Label(NamedTuple):
    """`mask` is uint8 (H, W), with 255 for the objects. `ignored` marks any pixels that the label leaves open."""

    mask: np.ndarray
    ignored: np.ndarray | None = None


def read_mask(path: Path) -> np.ndarray:
    return read_label(path).mask


def read_label(path: Path) -> Label:
    image = decode(path, cv2.IMREAD_UNCHANGED)
    numbers = _numbers(image, path)
    # Without an object, such a label looks like white on black. The others in its folder tell which it is.
    if numbers is not None and (_has_objects(numbers) or _ignores_255(path.parent, path.parent.stat().st_mtime_ns)):
        return Label(((numbers > 0) & (numbers != IGNORE)) * np.uint8(255), numbers == IGNORE)
    return Label(_drawn_mask(image, path))


def _numbers(image: np.ndarray, path: Path) -> np.ndarray | None:
    """Its grey values or palette indices, if they could be object numbers on zero, with some to ignore."""
    if image.ndim == 3 and path.suffix.lower() == ".png":
        with Image.open(path, formats=["PNG"]) as png:
            image = np.asarray(png) if png.mode == "P" else image
    if image.ndim == 3 or image.min() != 0 or image.max() != IGNORE or image.dtype.kind == "f":
        return None
    return None if cv2.inRange(image, MOST_OBJECTS + 1, IGNORE - 1).any() else image.astype(np.uint8)  # type: ignore[call-overload]


def _has_objects(numbers: np.ndarray) -> bool:
    """Whether some number fills a patch of 3x3 pixels. Stray dark pixels and a soft edge do not."""
    square = np.ones((3, 3), np.uint8)
    lowest, highest = cv2.erode(numbers, square), cv2.dilate(numbers, square)
    return bool(((lowest == highest) & (lowest > 0) & (lowest < IGNORE)).any())


@functools.lru_cache(maxsize=1024)
def _ignores_255(folder: Path, changed: int) -> bool:
    """Whether this folder's labels number their objects. Its time, `changed`, keeps a stale answer from being used."""
    labels = list_images(folder)
    for path in labels[:: max(len(labels) // LABELS_SAMPLED, 1)]:
        try:
            numbers = _numbers(decode(path, cv2.IMREAD_UNCHANGED), path)
        except InputError:  # It is refused when its own turn comes.
            continue
        if numbers is not None and _has_objects(numbers):
            return True
    return False


def _drawn_mask(image: np.ndarray, path: Path) -> np.ndarray:
    """The mask of a label that shows its objects in white, grey or colours, or as a cut-out."""
    if image.dtype != np.uint8 and not (np.isfinite(image) & (image >= 0)).all():
        raise InputError(f"The label {path} has values that are negative or not finite. Save it as white on black.")
    mask = _to_bytes(image if image.ndim == 2 else image[..., :3])
    if mask.ndim == 3:
        blue, green, red = cv2.split(mask)
        brightest, darkest = cv2.max(cv2.max(blue, green), red), cv2.min(cv2.min(blue, green), red)
        coloured = (brightest - darkest).max() > 64  # One colour for each object, on black.
        mask = cv2.threshold(brightest, 32, 255, cv2.THRESH_BINARY)[1] if coloured else brightest
        if image.shape[2] == 4:
            mask = _with_alpha(mask, brightest, _to_bytes(image[..., 3]), path)
    # Without a bright pixel, the values number the objects.
    return np.ascontiguousarray(mask) if mask.max() > 128 else cv2.threshold(mask, 0, 255, cv2.THRESH_BINARY)[1]


def _to_bytes(values: np.ndarray) -> np.ndarray:
    """Values that are wider than a byte may run up to 1, 255 or 65535, or number the objects."""
    if values.dtype == np.uint8:
        return np.ascontiguousarray(values)
    peak = float(values.max())
    scale = 255 if peak <= 1 or 255 < peak <= 128 * 257 else 1 if peak <= 255 else 1 / 257
    return (values * float(scale)).round().clip(0, 255).astype(np.uint8)


def _with_alpha(drawn: np.ndarray, brightness: np.ndarray, alpha: np.ndarray, path: Path) -> np.ndarray:
    """The mask of a label with an alpha channel: either that channel, or the mask that its colours have `drawn`.

    A label that is drawn on black may have some transparency too, from an eraser, a soft edge or a margin.
    """
    peak = int(alpha.max())
    clear, solid = alpha <= peak // 16, alpha > peak // 2
    if not peak or not clear.any():
        return drawn
    tones = np.bincount(brightness[solid], minlength=256) / solid.sum()
    if np.sort(tones)[-8:].sum() < 0.8:  # Not a few flat tones, but a photo that was cut out.
        return alpha
    black = tones[0]
    is_on_black = black > 0.5 and drawn[solid].any()
    if is_on_black or clear.mean() < 0.01:
        return np.where(clear, 0, drawn)
    if black > 0.1 and drawn[solid].any():
        raise InputError(
            f"The label {path} has both a transparent part and a black part, and either may be its background. "
            "Save it as white on black, without transparency."
        )
    return alpha
