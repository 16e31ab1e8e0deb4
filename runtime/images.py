"""Image files, and the two resizes around the network."""

import re
from pathlib import Path

import cv2
import numpy as np

from .errors import InputError

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm"})


def natural_key(path: Path) -> tuple[list[int | str], str]:
    """Sorts frame2 before frame10."""
    parts = re.split(r"(\d+)", str(path).casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)


def visible(folder: Path) -> list[Path]:
    """A folder's entries in natural order, without hidden ones such as macOS's `._0001.jpg`."""
    entries = (path for path in folder.iterdir() if not path.name.startswith(".") and path.name != "__MACOSX")
    return sorted(entries, key=natural_key)


def list_images(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if path.suffix.lower() in IMAGE_SUFFIXES]


def decode(path: Path, flags: int) -> np.ndarray:
    # cv2.imread cannot open every non-ASCII path.
    data = np.fromfile(path, np.uint8)
    image = cv2.imdecode(data, flags) if data.size else None
    if image is None:
        raise InputError(f"{path} is not a readable image. Replace or remove it.")
    return image


def read_image(path: Path) -> np.ndarray:
    """uint8 RGB (H, W, 3), turned as its EXIF orientation says."""
    return cv2.cvtColor(decode(path, cv2.IMREAD_COLOR), cv2.COLOR_BGR2RGB)


def resize(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Bilinear without antialiasing, as the network was trained and scored."""
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
