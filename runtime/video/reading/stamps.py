"""Telling whether a file or a folder of frames has changed."""

import os
from pathlib import Path

from ...images import list_images

Listing = list[tuple[str, int, int]]


def files_of(path: Path) -> list[Path]:
    """A file itself, or a folder's frames in their order."""
    return list_images(path) if path.is_dir() else [path]


def stats_of(path: Path) -> list[tuple[str, os.stat_result]]:
    """Each frame with its name. A single file has none, since its content is the same under any."""
    return [("" if file == path else file.name, file.stat()) for file in files_of(path)]


def listing_of(path: Path) -> Listing:
    """Each file's name, size and time of last change. A careful copy keeps all of these."""
    return [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats_of(path)]
