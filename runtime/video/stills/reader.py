"""A picture file's pixels, and what its header says."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from ...errors import InputError
from ...images import RAW_SUFFIXES
from ..colour_spaces import HDR_TRANSFERS, WIDE_PRIMARIES
from . import tiff
from .colour import to_srgb
from .opening import head_of, open_picture

_FILM_STARTS = (b"SDPX", b"XPDS", b"v/1\x01")  # DPX in both byte orders, and OpenEXR.
_USUAL_DELAY = 100  # Milliseconds. Browsers show a frame for this long if it asks for 10 or less.

# What undoes each EXIF orientation. Pillow's exif_transpose also rewrites the tags, and fails on odd ones.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Facts:
    """`size` is upright. `from_camera` means that the file states an exposure or a camera's model."""

    size: tuple[int, int]
    from_camera: bool = False
    pages: int = 1


def read_still(path: Path) -> np.ndarray:
    """uint8 sRGB (H, W, 3), upright. Of several pictures in a file, the main or first one."""
    if path.suffix.lower() in RAW_SUFFIXES:  # Many are TIFF files whose first page is a thumbnail.
        raise InputError(f"{path} is a camera's raw file. Develop it to JPEG or TIFF first.")
    head = head_of(path)
    if head.startswith(_FILM_STARTS):
        from .film import read_film_frame

        return read_film_frame(path)
    if tiff.is_tiff(head) and tiff.needs_opencv(tags := tiff.read_tags(path)):
        return to_srgb(tiff.read_with_opencv(path, tags))
    with open_picture(path) as image:
        return _shown(image, path)


def read_animation(path: Path) -> Iterator[tuple[np.ndarray, int]]:
    """Each frame, with the milliseconds for which it is shown."""
    with open_picture(path) as image:
        for index in range(getattr(image, "n_frames", 1)):
            image.seek(index)
            pixels, delay = _shown(image, path), round(image.info.get("duration", 0))
            yield pixels, delay if delay > 10 or (delay and image.format == "AVIF") else _USUAL_DELAY


def facts_of(path: Path) -> Facts:
    """From the header alone."""
    head = head_of(path)
    if head.startswith(_FILM_STARTS):
        from .film import size_of_film_frame

        return Facts(size_of_film_frame(path))
    if tiff.is_tiff(head) and tiff.needs_opencv(tags := tiff.read_tags(path)):
        return Facts(tiff.size_of(tags))
    with open_picture(path) as image:
        # To look for EXIF after a PNG's pixels, Pillow would decode them.
        exif = Image.Exif() if image.format == "PNG" and "exif" not in image.info else _exif(image)
        is_turned = exif.get(ExifTags.Base.Orientation) in (5, 6, 7, 8) and image.format != "TIFF"
        size = (image.height, image.width) if is_turned else image.size
        from_camera = ExifTags.Base.Model in exif or ExifTags.Base.ExposureTime in exif.get_ifd(ExifTags.IFD.Exif)
        if image.format == "TIFF":
            return Facts(size, from_camera, tiff.count_pages(image))
        return Facts(size, from_camera, getattr(image, "n_frames", 1) if image.format == "HEIF" else 1)


def _shown(image: Image.Image, path: Path) -> np.ndarray:
    image.load()  # This turns a TIFF or HEIF file upright, and takes its orientation out of the tags.
    turn = _TURNS.get(_exif(image).get(ExifTags.Base.Orientation, 1))
    pixels = to_srgb(image)
    if stated := _video_colours(image, path):
        from .film import from_video_colours

        pixels = from_video_colours(pixels, *stated)
    return pixels if turn is None else np.array(Image.fromarray(pixels).transpose(turn))


def _exif(image: Image.Image) -> Image.Exif:
    try:
        return image.getexif()
    except (SyntaxError, ValueError, OSError):  # Viewers show a picture whose tags are broken.
        return Image.Exif()


def _video_colours(image: Image.Image, path: Path) -> tuple[int, int] | None:
    """The primaries and transfer of a wide or HDR picture that states them in place of a profile."""
    if image.format not in ("HEIF", "AVIF") or image.info.get("icc_profile"):
        return None
    if stated := image.info.get("nclx_profile"):
        primaries, transfer = stated["color_primaries"], stated["transfer_characteristics"]
    else:  # Pillow does not pass an AVIF file's on.
        with path.open("rb") as file:
            found = re.search(rb"colrnclx\0(.)\0(.)", file.read(2**16), re.DOTALL)
        primaries, transfer = (found[1][0], found[2][0]) if found else (0, 0)
    return (primaries, transfer) if primaries in WIDE_PRIMARIES or transfer in HDR_TRANSFERS else None
