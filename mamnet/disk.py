"""Helpers for caches on disk: ways to tell that a file has changed, and a check for free space."""

import hashlib
import shutil
import zlib
from pathlib import Path

from runtime.errors import InputError

_BLOCK_BYTES, _MAX_BLOCKS = 2**20, 64


def file_identity(file: Path) -> tuple[str, int, int]:
    """Return the file's path, size and modification time, which together change whenever the file does."""
    stat = file.stat()
    return str(file.resolve()), stat.st_size, stat.st_mtime_ns


def content_checksum(file: Path) -> tuple[int, int]:
    """Return the file's size and CRC-32, which survive a move or a copy. A file above 64 MiB is only sampled."""
    size, checksum = file.stat().st_size, 0
    with file.open("rb") as reader:
        for start in range(0, size, max(_BLOCK_BYTES, size // _MAX_BLOCKS)):
            reader.seek(start)
            checksum = zlib.crc32(reader.read(_BLOCK_BYTES), checksum)
    return size, checksum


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
