"""Image files, and the two resizes around the network."""

import re
from pathlib import Path

import cv2
import numpy as np

from .errors import InputError

IMAGE_SUFFIXES = frozenset(
    ".avif .bmp .dpx .exr .heic .heif .hif .j2k .jfif .jp2 .jpe .jpeg .jpg .mpo .pbm .pcx .pgm .png .pnm .ppm .psd "
    ".qoi .sgi .tga .tif .tiff .webp".split()
)
RAW_SUFFIXES = frozenset(".3fr .arw .cr2 .cr3 .crw .dng .iiq .nef .nrw .orf .pef .raf .rw2 .rwl .sr2 .srw .x3f".split())

# Where archivers, file servers and Windows keep thumbnails, snapshots and deleted files.
_HOUSEKEEPING = frozenset(
    "__macosx|@eadir|@__thumb|@recycle|@recently-snapshot|@transcode|#recycle|#snapshot|$recycle.bin|"
    "system volume information".split("|")
)


def natural_key(path: Path) -> tuple[list[int | str], str]:
    """Sorts frame2 before frame10."""
    parts = re.split(r"(\d+)", str(path).casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)


def visible(folder: Path) -> list[Path]:
    """A folder's entries in natural order, without hidden ones such as macOS's `._0001.jpg`, or a NAS's own."""
    entries = (path for path in folder.iterdir() if path.name[0] != "." and path.name.lower() not in _HOUSEKEEPING)
    return sorted(entries, key=natural_key)


def list_images(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if path.suffix.lower() in IMAGE_SUFFIXES]


def decode(path: Path, flags: int) -> np.ndarray:
    """The stored values, by OpenCV, for labels and maps."""
    # cv2.imread cannot open every non-ASCII path.
    data = np.fromfile(path, np.uint8)
    image = cv2.imdecode(data, flags) if data.size else None
    if image is None:
        raise InputError(f"{path} is not a readable image. Replace or remove it.")
    return image


def resize(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Bilinear without antialiasing, as the network was trained and scored."""
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
