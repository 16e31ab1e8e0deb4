"""Just enough of Matroska's and WebM's structure to tell whether a file is whole."""

from typing import IO

MAGIC = b"\x1a\x45\xdf\xa3"

_SEGMENT, _CLUSTER = 0x18538067, 0x1F43B675


def has_broken_blocks(file: IO[bytes], size: int) -> bool:
    end, position = segment_end(file, size) or size, 0
    while position < end:
        file.seek(min(position, size))
        if (element := _read_element(file)) is None:
            return True
        kind, length = element
        position = file.tell() + (0 if kind in (_SEGMENT, _CLUSTER) else length or 0)
    return position > size


def segment_end(file: IO[bytes], size: int) -> int | None:
    """Where the segment ends. A live recording does not say."""
    file.seek(0)
    while element := _read_element(file):
        kind, length = element
        if length is None:
            break
        if kind == _SEGMENT:
            return file.tell() + length
        file.seek(min(file.tell() + length, size))
    return None


def _read_element(file: IO[bytes]) -> tuple[int, int | None] | None:
    """An EBML element's kind and its length, if it states one. None if no element starts here."""
    kind = _read_number(file, 4)
    length = kind and _read_number(file, 8)
    if not kind or not length:
        return None
    unknown = 2 ** (7 * len(length)) - 1
    value = int.from_bytes(length, "big") & unknown
    return int.from_bytes(kind, "big"), None if value == unknown else value


def _read_number(file: IO[bytes], widest: int) -> bytes:
    """The first byte's leading zeros count the bytes that follow. Empty if they are too many or missing."""
    first = file.read(1)
    width = 9 - int.from_bytes(first, "big").bit_length()
    number = first + file.read(width - 1)
    return number if width <= widest and len(number) == width else b""
