"""Reads a label file as a mask, whether it is grey, coloured, a palette of object IDs or an image with alpha."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from runtime.errors import InputError
from runtime.images import decode, list_images

IGNORE = 255  # In a label that holds object IDs, this value marks the pixels to ignore.
MAX_OBJECT_ID = 32  # Values between this and 255 are read as shades of grey, as in a trimap, and not as IDs.
LABELS_SAMPLED = 8  # About this many of a folder's labels are read to learn whether 255 means "ignore" in it.
MIN_COLOUR_SPREAD = 64  # A label counts as coloured if the channels of some pixel differ by more than this.
MAX_BLACK = 32  # In a coloured label, pixels up to this brightness are background.
ASPECT_TOLERANCE = 0.05  # A label's aspect ratio may differ from its frame's by this fraction.


class Label(NamedTuple):
    """A frame's ground truth.

    `mask` is uint8 (height, width), with 255 for the objects. `ignored` is True at the pixels that must count in no
    loss and no score, and is None if there are no such pixels.
    """

    mask: np.ndarray
    ignored: np.ndarray | None = None

    @property
    def ignores_everything(self) -> bool:
        return self.ignored is not None and bool(self.ignored.all())

    def transformed(self, transform: Callable[[np.ndarray], np.ndarray]) -> "Label":
        """Return the label after a geometric `transform` of uint8 images, such as a crop or a resize.

        A pixel that is interpolated from an ignored pixel is ignored too.
        """
        ignored = None if self.ignored is None else transform(self.ignored * np.uint8(255)) > 0
        return Label(transform(self.mask), ignored)


def read_mask(path: Path) -> np.ndarray:
    return read_label(path).mask


def read_label(path: Path, frame_shape: tuple[int, ...] | None = None) -> Label:
    """Read a label file. If `frame_shape` is given, refuse a label that has another aspect ratio than that frame."""
    image = decode(path, cv2.IMREAD_UNCHANGED)
    if frame_shape:
        (height, width), (frame_height, frame_width) = image.shape[:2], frame_shape[:2]
        if abs(width / height * frame_height / frame_width - 1) > ASPECT_TOLERANCE:
            raise InputError(
                f"{path} is {width}x{height} but its frame is {frame_width}x{frame_height}. "
                "Save the mask in the frame's shape."
            )
    ids = _object_ids(image, path)
    # A label without both objects and background may as well be white on black, so its folder's other labels decide.
    if ids is not None and (
        _has_objects_on_background(ids) or _folder_uses_object_ids(path.parent, path.parent.stat().st_mtime_ns)
    ):
        return Label(((ids > 0) & (ids != IGNORE)) * np.uint8(255), ids == IGNORE)
    return Label(_mask_from_colours(image, path))


def flat_tone_fraction(pixels: np.ndarray) -> float:
    """Return the fraction of uint8 pixels that have one of the 8 commonest values: high in masks, low in photos."""
    return float(np.sort(np.bincount(pixels.ravel()))[-8:].sum() / pixels.size)


def _object_ids(image: np.ndarray, path: Path) -> np.ndarray | None:
    """Return the grey values or palette indices, if they include `IGNORE` and the others could be object IDs."""
    if image.ndim == 3 and path.suffix.lower() == ".png":
        with Image.open(path, formats=["PNG"]) as png:
            image = np.asarray(png) if png.mode == "P" else image
    if image.ndim == 3 or image.min() < 0 or image.max() != IGNORE or image.dtype.kind == "f":
        return None
    return None if cv2.inRange(image, MAX_OBJECT_ID + 1, IGNORE - 1).any() else image.astype(np.uint8)  # type: ignore[call-overload]


def _has_objects_on_background(ids: np.ndarray) -> bool:
    """Whether some pixel is 0 and some object ID fills 3x3 pixels, which stray dark pixels and soft edges never do."""
    square = np.ones((3, 3), np.uint8)
    lowest, highest = cv2.erode(ids, square), cv2.dilate(ids, square)
    return not ids.all() and bool(((lowest == highest) & (lowest > 0) & (lowest < IGNORE)).any())


@functools.lru_cache(maxsize=1024)
def _folder_uses_object_ids(folder: Path, modified_ns: int) -> bool:
    """Whether the folder's labels hold object IDs. `modified_ns` makes the cached answer expire when it changes."""
    labels = list_images(folder)
    for path in labels[:: max(len(labels) // LABELS_SAMPLED, 1)]:
        try:
            ids = _object_ids(decode(path, cv2.IMREAD_UNCHANGED), path)
        except InputError:  # The error is reported when that label itself is read.
            continue
        if ids is not None and _has_objects_on_background(ids):
            return True
    return False


def _mask_from_colours(image: np.ndarray, path: Path) -> np.ndarray:
    """Return the mask of a label that shows its objects in white, grey or colours, or through its alpha channel."""
    if image.dtype != np.uint8 and not (np.isfinite(image) & (image >= 0)).all():
        raise InputError(f"The label {path} has values that are negative or not finite. Save it as white on black.")
    mask = _to_uint8(image if image.ndim == 2 else image[..., :3])
    if mask.ndim == 3:
        blue, green, red = cv2.split(mask)
        brightest = cv2.max(cv2.max(blue, green), red)
        darkest = cv2.min(cv2.min(blue, green), red)
        coloured = (brightest - darkest).max() > MIN_COLOUR_SPREAD
        mask = cv2.threshold(brightest, MAX_BLACK, 255, cv2.THRESH_BINARY)[1] if coloured else brightest
        if image.shape[2] == 4:
            mask = _choose_alpha_or_colours(mask, brightest, _to_uint8(image[..., 3]), path)
    # If no pixel is bright, the values are object IDs, and all but zero are foreground.
    return np.ascontiguousarray(mask) if mask.max() > 128 else cv2.threshold(mask, 0, 255, cv2.THRESH_BINARY)[1]


def _to_uint8(values: np.ndarray) -> np.ndarray:
    """Convert to uint8. Wider types may be scaled to 1, 255 or 65535, or may hold object IDs."""
    if values.dtype == np.uint8:
        return np.ascontiguousarray(values)
    peak = float(values.max())
    scale = 1.0
    if peak > 128 * 257:  # A 16-bit grey value is 257 times the 8-bit one, so this label has bright 16-bit pixels.
        scale = 1 / 257
    elif peak <= 1 or peak > 255:  # The values run from 0 to 1, or are large object IDs, which all become white.
        scale = 255.0
    return (values * scale).round().clip(0, 255).astype(np.uint8)


def _choose_alpha_or_colours(
    colour_mask: np.ndarray, brightness: np.ndarray, alpha: np.ndarray, path: Path
) -> np.ndarray:
    """Return the mask of an RGBA label: either its `alpha` channel or `colour_mask`, which was read from its colours.

    Transparency alone does not decide, because an eraser or a soft edge leaves some in a label drawn on black too.
    """
    peak = int(alpha.max())
    transparent, opaque = alpha <= peak // 16, alpha > peak // 2
    if not peak or not transparent.any():
        return colour_mask
    if flat_tone_fraction(brightness[opaque]) < 0.8:  # The label is a photo with its background removed.
        return alpha
    # Black counts as a background only if something is drawn on it.
    black_fraction = (brightness[opaque] == 0).mean() if colour_mask[opaque].any() else 0
    if black_fraction > 0.5 or transparent.mean() < 0.01:
        return np.where(transparent, 0, colour_mask)
    if black_fraction > 0.1:
        raise InputError(
            f"The label {path} has both a transparent part and a black part, and either may be its background. "
            "Save it as white on black, without transparency."
        )
    return alpha
