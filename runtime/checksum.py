"""Checksums that show whether an engine file has changed. They guard against accidents, not against forgery.

An ONNX file or a plan has a CRC-32 of all its other bytes in its metadata. A .pt2 file is a zip archive, which has
one for each member. A stronger hash would add up to half a second to every opening.
"""

import mmap
import zipfile
import zlib
from pathlib import Path

FIELD = "crc32"
PLACEHOLDER = "--------"  # It is as long as a checksum, so filling it in moves no other byte.

_PREFIX = f'"{FIELD}":"'.encode()


def with_checksum(content: bytes) -> bytes:
    """Return `content` with the placeholder in its metadata replaced by the checksum."""
    start = content.rindex(_PREFIX + PLACEHOLDER.encode()) + len(_PREFIX)
    return _replace_value(content, start, _checksum(content, start))


def without_checksum(content: bytes) -> bytes:
    """Return the bytes that `with_checksum` was given. A file with no checksum is returned unchanged."""
    found = content.rfind(_PREFIX)
    if found < 0:
        return content
    return _replace_value(content, found + len(_PREFIX), PLACEHOLDER.encode())


def checksum_matches(content: bytes | mmap.mmap, metadata: slice) -> bool:
    """Verify the checksum in the `metadata` part of `content`. A file with no checksum, as in format 1, passes."""
    found = content.find(_PREFIX, metadata.start, metadata.stop)
    if found < 0:
        return True
    start = found + len(_PREFIX)
    stored = content[start : start + len(PLACEHOLDER)]
    return stored == PLACEHOLDER.encode() or stored == _checksum(content, start)


def _replace_value(content: bytes, start: int, value: bytes) -> bytes:
    view = memoryview(content)  # Slices of a view do not copy the file.
    return b"".join([view[:start], value, view[start + len(value) :]])


def _checksum(content: bytes | mmap.mmap, start: int) -> bytes:
    """The CRC-32 of every byte except the checksum itself, which begins at `start`."""
    with memoryview(content) as view:
        before = zlib.crc32(view[:start])
        return b"%08x" % zlib.crc32(view[start + len(PLACEHOLDER) :], before)


def archive_is_intact(path: Path) -> bool:
    """Verify the checksums of a .pt2 file. PyTorch writes them, but does not verify them when it loads."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return archive.testzip() is None
        except MemoryError:
            raise
        except Exception:  # A damaged archive can raise nearly anything.
            return False
