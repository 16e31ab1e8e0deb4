"""Reading TIFF files with tifffile. Pillow cannot read floating-point colour, and misreads planar files over 8 bits."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
import tifffile
from PIL import ExifTags, Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, PREDICTOR, SAMPLEFORMAT

from ...errors import InputError
from ...images import decode
from .colours import to_uint8
from .validation import check_size

_MAX_CHANNELS = 16
_THUMBNAIL_OR_MASK = 0b101  # These bits of a page's subfile type say that it only belongs to another page.
# For any other compression or predictor, tifffile needs an extra package.
_BUILT_IN_COMPRESSIONS = (COMPRESSION.NONE, COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE, COMPRESSION.PACKBITS)
_BUILT_IN_PREDICTORS = (PREDICTOR.NONE, PREDICTOR.HORIZONTAL)

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # It would warn about tags that we do not use.


@contextmanager
def open_tiff(path: Path) -> Iterator[tuple[tifffile.TiffFile, tifffile.TiffPage]]:
    """Open a file, check the size of its first page, and yield the file and that page."""
    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        check_size(str(path), page.imagewidth, page.imagelength)
        check_size(f"A tile of {path}", page.tilewidth, page.tilelength)
        if page.samplesperpixel > _MAX_CHANNELS or max(page.imagedepth, page.tiledepth) > 1:
            raise InputError(f"{path} contains a volume or many channels, not an ordinary image. Save it as RGB.")
        yield file, page


def count_pages(file: tifffile.TiffFile) -> int:
    """Count the images in a file, without thumbnails and masks."""
    return sum(not page.keyframe.subfiletype & _THUMBNAIL_OR_MASK for page in file.pages if page.keyframe)


def read_tiff(path: Path) -> Image.Image | None:
    """Return the first page in 8 bits, with its ICC profile and orientation tag.

    Return None if Pillow should read the file instead, as for palettes, CMYK, and LZW or JPEG compression.
    """
    with open_tiff(path) as (_, page):
        is_planar = page.planarconfig == PLANARCONFIG.SEPARATE and page.samplesperpixel > 1
        is_grey = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
        if (
            page.compression in _BUILT_IN_COMPRESSIONS
            and page.predictor in _BUILT_IN_PREDICTORS
            and page.bitspersample in (8, 16, 32, 64)
            and (is_grey or page.photometric == PHOTOMETRIC.RGB)
        ):
            samples = np.moveaxis(page.asarray(), 0, 2) if is_planar else page.asarray()
            image = _to_image(samples, page, is_grey)
            image.getexif()[ExifTags.Base.Orientation] = int(page.tags.valueof(ExifTags.Base.Orientation, 1))
        elif page.sampleformat != SAMPLEFORMAT.UINT and not is_planar:
            samples = np.atleast_3d(decode(path, cv2.IMREAD_UNCHANGED))  # OpenCV applies the orientation itself.
            bgra_to_rgba = [2, 1, 0, 3][: samples.shape[2]]
            image = _to_image(samples if is_grey else samples[..., bgra_to_rgba], page, is_grey)
        elif is_planar and page.bitspersample != 8 and page.compression == COMPRESSION.NONE:
            raise InputError(f"{path} is a kind of TIFF file that cannot be read. Save it as RGB.")
        else:
            return None
        image.info["icc_profile"] = page.tags.valueof(ExifTags.Base.InterColorProfile)
        return image


def _to_image(samples: np.ndarray, page: tifffile.TiffPage, is_grey: bool) -> Image.Image:
    samples = np.atleast_3d(samples)
    channels = 1 if is_grey else 3
    pixels = to_uint8(samples[..., :channels])
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        pixels = 255 - pixels
    alpha_kind = page.extrasamples[0] if page.extrasamples and samples.shape[2] > channels else None
    if alpha_kind in (EXTRASAMPLE.UNASSALPHA, EXTRASAMPLE.ASSOCALPHA):
        alpha = to_uint8(samples[..., channels])
        if alpha_kind == EXTRASAMPLE.ASSOCALPHA:  # The colours are premultiplied by alpha.
            pixels = cv2.divide(pixels, cv2.merge([alpha] * channels), scale=255)
        pixels = np.dstack([pixels, alpha])
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
