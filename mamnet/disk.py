"""What caches on disk need: names that never find stale content, and enough room."""

import hashlib
import shutil
from pathlib import Path

from runtime.errors import InputError


def file_identity(file: Path) -> tuple[str, int, int]:
    """A value that changes whenever the file does."""
    stat = file.stat()
    return str(file.resolve()), stat.st_size, stat.st_mtime_ns


def name_for(key: tuple[object, ...]) -> str:
    """A file name for the content that depends on `key`."""
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def require_room(folder: Path, needed: int) -> None:
    """Make `folder`, and fail unless `needed` more bytes fit into it."""
    folder.mkdir(parents=True, exist_ok=True)
    if needed > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"The cache needs {needed / 1e9:.2g} GB more in {folder}, and {free / 1e9:.2g} GB are free. "
            "Make room, or give --cache on another disk."
        )
