"""Helpers for caches on disk: file names that change with their inputs, and a check for free space."""

import hashlib
import shutil
from pathlib import Path

from runtime.errors import InputError


def file_identity(file: Path) -> tuple[str, int, int]:
    """Return the file's path, size and modification time, which together change whenever the file does."""
    stat = file.stat()
    return str(file.resolve()), stat.st_size, stat.st_mtime_ns


def cache_name(key: tuple[object, ...]) -> str:
    """Return the file name of a cache entry. `key` lists everything that the entry depends on."""
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def require_free_space(folder: Path, needed_bytes: int) -> None:
    """Create `folder`, and raise an error unless its disk has that much free space."""
    folder.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(folder).free
    if needed_bytes > free:
        raise InputError(
            f"The cache needs {needed_bytes / 1e9:.2g} GB more in {folder}, and {free / 1e9:.2g} GB are free. "
            "Free some space, or give --cache on another disk."
        )
