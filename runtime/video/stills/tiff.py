"""TIFF files. Pillow has no mode for some, such as floating-point colours, and misreads deep separate planes."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
import tifffile
from PIL import ExifTags, Image
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG, PREDICTOR, SAMPLEFORMAT

from ...errors import InputError
from ...images import decode
from ..limits import check_size
from .colour import to_bytes
from .opening import decoding

_MOST_CHANNELS = 16
_COPY_OR_MASK = 0b101  # These bits of a page's subfile type mark a thumbnail or a mask.
# For other compressions than these, tifffile needs a further package.
_PLAIN_COMPRESSIONS = (COMPRESSION.NONE, COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE, COMPRESSION.PACKBITS)

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # It remarks on tags that we do not use.


@contextmanager
def _open(path: Path) -> Iterator[tuple[tifffile.TiffFile, tifffile.TiffPage]]:
    """The file and its first page, whose size is checked."""
    with decoding(path), tifffile.TiffFile(path) as file:
        page = file.pages.first
        check_size(str(path), page.imagewidth, page.imagelength)
        check_size(f"A tile of {path}", page.tilewidth, page.tilelength)
        if page.samplesperpixel > _MOST_CHANNELS or max(page.imagedepth, page.tiledepth) > 1:
            raise InputError(f"{path} holds a volume or many channels, and no picture. Save it as RGB.")
        yield file, page


def describe_tiff(path: Path) -> tuple[tuple[int, int], bool, int]:
    """Its upright size, whether it names a camera, and its pages without the smaller copies that some files hold."""
    with _open(path) as (file, page):
        size = page.imagewidth, page.imagelength
        is_turned = page.tags.valueof(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        pages = sum(not each.keyframe.subfiletype & _COPY_OR_MASK for each in file.pages if each.keyframe)
        return (size[::-1] if is_turned else size), ExifTags.Base.Model in page.tags, pages


def read_tiff(path: Path) -> Image.Image | None:
    """In 8 bits, with its profile and orientation. None for palettes, inks and compressions that are left to Pillow."""
    with _open(path) as (_, page):
        is_apart = page.planarconfig == PLANARCONFIG.SEPARATE and page.samplesperpixel > 1
        is_plain = page.compression in _PLAIN_COMPRESSIONS and page.predictor in (PREDICTOR.NONE, PREDICTOR.HORIZONTAL)
        is_whole_bytes = page.bitspersample in (8, 16, 32, 64)
        is_grey = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
        if is_plain and is_whole_bytes and (is_grey or page.photometric == PHOTOMETRIC.RGB):
            image = _from_samples(np.moveaxis(page.asarray(), 0, 2) if is_apart else page.asarray(), page, is_grey)
            image.getexif()[ExifTags.Base.Orientation] = int(page.tags.valueof(ExifTags.Base.Orientation, 1))
        elif page.sampleformat != SAMPLEFORMAT.UINT and not is_apart:
            samples = np.atleast_3d(decode(path, cv2.IMREAD_UNCHANGED))  # OpenCV turns it upright.
            image = _from_samples(samples if is_grey else samples[..., [2, 1, 0, 3][: samples.shape[2]]], page, is_grey)
        elif is_apart and page.bitspersample != 8 and page.compression == COMPRESSION.NONE:
            raise InputError(f"{path} is a kind of TIFF file that cannot be read. Save it as RGB.")
        else:
            return None
        image.info["icc_profile"] = page.tags.valueof(ExifTags.Base.InterColorProfile)
        return image


def _from_samples(samples: np.ndarray, page: tifffile.TiffPage, is_grey: bool) -> Image.Image:
    samples, colours = np.atleast_3d(samples), 1 if is_grey else 3
    pixels = to_bytes(samples[..., :colours])
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        pixels = 255 - pixels
    # With associated alpha, what is transparent is black already.
    if page.extrasamples[:1] == (tifffile.EXTRASAMPLE.UNASSALPHA,) and samples.shape[2] > colours:
        pixels = np.dstack([pixels, to_bytes(samples[..., colours])])
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
