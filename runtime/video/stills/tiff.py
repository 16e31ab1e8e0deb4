"""The TIFF files that Pillow has no mode for, such as those with floating-point colours."""

from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from ...images import decode
from ..limits import check_size
from .colour import to_bytes
from .opening import decoding

_Tag = ExifTags.Base
_PLANES_APART = 2


def is_tiff(head: bytes) -> bool:
    return head.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"))


def read_tags(path: Path) -> TiffImagePlugin.ImageFileDirectory_v2:
    """Of the first page, whose size is checked."""
    with path.open("rb") as file, decoding(path):
        head = file.read(16)
        tags = TiffImagePlugin.ImageFileDirectory_v2(head if head[2:3] == b"+" else head[:8])
        file.seek(tags.next)
        tags.load(file)
        check_size(str(path), *size_of(tags))
        check_size(f"A tile of {path}", tags.get(_Tag.TileWidth, 0), tags.get(_Tag.TileLength, 0))
    return tags


def size_of(tags: TiffImagePlugin.ImageFileDirectory_v2) -> tuple[int, int]:
    return tags[_Tag.ImageWidth], tags[_Tag.ImageLength]


def needs_opencv(tags: TiffImagePlugin.ImageFileDirectory_v2) -> bool:
    bits, samples = np.max(tags.get(_Tag.BitsPerSample, 1)), tags.get(_Tag.SamplesPerPixel, 1)
    is_unsigned = np.max(tags.get(_Tag.SampleFormat, 1)) == 1
    is_plain = bits <= 16 and is_unsigned and (samples != 2 or bits == 8)
    return bool(bits > 32 or (samples > 1 and not is_plain)) and tags.get(_Tag.PlanarConfiguration) != _PLANES_APART


def read_with_opencv(path: Path, tags: TiffImagePlugin.ImageFileDirectory_v2) -> Image.Image:
    """Upright, with its colour profile."""
    samples = to_bytes(decode(path, cv2.IMREAD_UNCHANGED))
    image = Image.fromarray(samples if samples.ndim == 2 else samples[..., [2, 1, 0, 3][: samples.shape[2]]])
    image.info["icc_profile"] = tags.get(_Tag.InterColorProfile)
    return image


def count_pages(image: Image.Image) -> int:
    """Without the smaller copies of a page that some files hold. This leaves `image` at its last page."""
    pages = 0
    for index in range(getattr(image, "n_frames", 1)):
        image.seek(index)
        pages += not image.getexif().get(_Tag.NewSubfileType, 0) & 0b101  # A smaller copy, or a mask.
    return pages
