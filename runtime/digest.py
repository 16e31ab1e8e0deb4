"""Noticing that an engine file has changed since it was written. It guards against accidents, not against forgery.

An ONNX file or a plan has a CRC-32 of all its other bytes in its description. A .pt2 file is a zip archive, which has
one for each member. A stronger hash would add up to half a second to every opening.
"""

import mmap
import zipfile
import zlib
from pathlib import Path

FIELD = "crc32"
BLANK = "--------"  # In a description that is not in a finished file. It is as long as a digest.

_BEFORE_VALUE = f'"{FIELD}":"'.encode()


def with_digest(content: bytes) -> bytes:
    """`content` with the blank in its description filled in. No other byte changes or moves."""
    start = content.rindex(_BEFORE_VALUE + BLANK.encode()) + len(_BEFORE_VALUE)
    view = memoryview(content)
    return b"".join([view[:start], _digest(content, start), view[start + len(BLANK) :]])


def without_digest(content: bytes) -> bytes:
    """The bytes that `with_digest` was given."""
    found = content.rfind(_BEFORE_VALUE)
    if found < 0:
        return content
    start, view = found + len(_BEFORE_VALUE), memoryview(content)
    return b"".join([view[:start], BLANK.encode(), view[start + len(BLANK) :]])


def digest_matches(content: bytes | mmap.mmap, description: slice) -> bool:
    """True too if the `description` in `content` has no digest, as in format 1."""
    found = content.find(_BEFORE_VALUE, description.start, description.stop)
    if found < 0:
        return True
    start = found + len(_BEFORE_VALUE)
    stated = content[start : start + len(BLANK)]
    return stated == BLANK.encode() or stated == _digest(content, start)


def _digest(content: bytes | mmap.mmap, start: int) -> bytes:
    """Of everything but the digest's own place, which begins at `start`."""
    with memoryview(content) as view:
        return b"%08x" % zlib.crc32(view[start + len(BLANK) :], zlib.crc32(view[:start]))


def archive_is_whole(path: Path) -> bool:
    """PyTorch writes these checksums, but does not read them."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return archive.testzip() is None
        except MemoryError:
            raise
        except Exception:  # A damaged archive can raise nearly anything.
            return False
