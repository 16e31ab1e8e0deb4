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
from .colour import from_wide_gamut, to_srgb
from .opening import head_of, open_picture

_FILM_STARTS = (b"SDPX", b"XPDS", b"v/1\x01")  # DPX in both byte orders, and OpenEXR.
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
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
    if head.startswith(_TIFF_STARTS):
        from .tiff import read_tiff

        if page := read_tiff(path):
            return _shown(page, path)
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
    if head.startswith(_TIFF_STARTS):
        from .tiff import describe_tiff

        return Facts(*describe_tiff(path))
    with open_picture(path) as image:
        # To look for EXIF after a PNG's pixels, Pillow would decode them.
        exif = Image.Exif() if image.format == "PNG" and "exif" not in image.info else _exif(image)
        is_turned = exif.get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        size = (image.height, image.width) if is_turned else image.size
        from_camera = ExifTags.Base.Model in exif or ExifTags.Base.ExposureTime in exif.get_ifd(ExifTags.IFD.Exif)
        return Facts(size, from_camera, getattr(image, "n_frames", 1) if image.format == "HEIF" else 1)


def _shown(image: Image.Image, path: Path) -> np.ndarray:
    image.load()  # This turns a TIFF or HEIF file upright, and takes its orientation out of the tags.
    turn = _TURNS.get(_exif(image).get(ExifTags.Base.Orientation, 1))
    pixels = to_srgb(image)
    primaries, transfer = _video_colours(image, path)
    if transfer in HDR_TRANSFERS:
        from .film import from_hdr

        pixels = from_hdr(pixels, primaries, transfer)
    elif primaries in WIDE_PRIMARIES:
        pixels = from_wide_gamut(pixels, primaries)
    return pixels if turn is None else np.array(Image.fromarray(pixels).transpose(turn))


def _exif(image: Image.Image) -> Image.Exif:
    try:
        return image.getexif()
    except (SyntaxError, ValueError, OSError):  # Viewers show a picture whose tags are broken.
        return Image.Exif()


def _video_colours(image: Image.Image, path: Path) -> tuple[int, int]:
    """The primaries and transfer of a picture that states them in place of a profile, and otherwise zeros."""
    if image.format not in ("HEIF", "AVIF") or image.info.get("icc_profile"):
        return 0, 0
    if stated := image.info.get("nclx_profile"):
        return stated["color_primaries"], stated["transfer_characteristics"]
    with path.open("rb") as file:  # Pillow does not pass on an AVIF file's colour description.
        found = re.search(rb"colrnclx\0(.)\0(.)", file.read(2**16), re.DOTALL)
    return (found[1][0], found[2][0]) if found else (0, 0)
