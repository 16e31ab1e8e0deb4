"""Listing and decoding image files, and resizing images and maps."""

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

# Archivers, file servers and Windows keep thumbnails, snapshots and deleted files in these folders.
_SYSTEM_FOLDERS = frozenset(
    "__macosx|@eadir|@__thumb|@recycle|@recently-snapshot|@transcode|#recycle|#snapshot|$recycle.bin|"
    "system volume information".split("|")
)

# Interpolation can exceed 1 by a rounding error. Clipping a map to this value before it is enlarged prevents that, and
# is much cheaper than clipping the enlarged map.
_JUST_BELOW_ONE = np.float32(1 - 2**-21)


def natural_key(path: Path) -> tuple[list[int | str], str]:
    """Return a sort key that puts frame2 before frame10."""
    parts = re.split(r"(\d+)", str(path).casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)


def visible(folder: Path) -> list[Path]:
    """List a folder in natural order, without system folders and hidden files such as macOS's `._0001.jpg`."""
    entries = (path for path in folder.iterdir() if path.name[0] != "." and path.name.lower() not in _SYSTEM_FOLDERS)
    return sorted(entries, key=natural_key)


def list_images(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if path.suffix.lower() in IMAGE_SUFFIXES]


def decode(path: Path, flags: int) -> np.ndarray:
    """Read the stored values of a label or a map, with these OpenCV `IMREAD` flags."""
    # cv2.imread cannot open every non-ASCII path.
    data = np.fromfile(path, np.uint8)
    image = cv2.imdecode(data, flags) if data.size else None
    if image is None:
        raise InputError(f"{path} is not a readable image. Replace or remove it.")
    return image


def resize(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize bilinearly without antialiasing, which is how the network was trained and scored."""
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)


def to_frame_size(saliency: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize a map, as uint8 or as floats in [0, 1], to `shape`. A map that has that shape already is not copied."""
    if saliency.shape == shape:
        return saliency
    return resize(saliency if saliency.dtype == np.uint8 else np.minimum(saliency, _JUST_BELOW_ONE), *shape)
