"""Noticing from its bytes that a file is cut off. FFmpeg reads many such files and reports a normal end."""

import os
from pathlib import Path
from typing import IO

from av.container import InputContainer

_MATROSKA = b"\x1a\x45\xdf\xa3"
_SEGMENT, _CLUSTER = 0x18538067, 0x1F43B675
_TS_PACKET_SIZES = (188, 192, 204)


def is_truncated(path: Path, container: InputContainer) -> bool:
    """Whether the file is shorter than its own index or header says. This reads a few bytes only."""
    size = path.stat().st_size
    ends = [entry.pos + entry.size for stream in container.streams for entry in stream.index_entries[-1:]]
    with path.open("rb") as file:
        ends.append(stated_size(file))
    half_a_packet = container.format.name == "mpegts" and all(size % packet for packet in _TS_PACKET_SIZES)
    return half_a_packet or max(ends) > size


def stated_size(file: IO[bytes]) -> int:
    """The least size that an AVI, WebP, Matroska or MP4 file's outer structure asks for. Of others, zero."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    head = file.read(8)
    if head.startswith(_MATROSKA):
        return _matroska_end(file, size) or 0
    end = stated = 0
    if head.startswith(b"RIFF"):  # A large AVI file is several of these chunks.
        while len(head) == 8 and head.startswith(b"RIFF") and head[4:] != b"\xff" * 4:
            length = int.from_bytes(head[4:], "little")
            # Some writers count the first eight bytes in the length, and some do not.
            stated, end = end + length, end + 8 + length + length % 2
            file.seek(min(end, size))
            head = file.read(8)
    elif head[4:] == b"ftyp":
        while len(head) == 8:
            length = int.from_bytes(head[:4], "big")
            length = int.from_bytes(file.read(8), "big") if length == 1 else length
            if length < 8:  # The box runs to the end of the file.
                break
            end += length
            if head[4:] in (b"moov", b"moof", b"mdat"):  # Phones append data of their own, which is no box.
                stated = end
            file.seek(min(end, size))
            head = file.read(8)
    return stated


def has_broken_blocks(file: IO[bytes]) -> bool:
    """Whether a Matroska file has a hole, or ends within a frame. FFmpeg passes over both. This visits every block."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if file.read(4) != _MATROSKA:
        return False
    end, position = _matroska_end(file, size) or size, 0
    while position < end:
        file.seek(position)
        if (element := _read_element(file)) is None:
            return True
        kind, length = element
        position = file.tell() + (0 if kind in (_SEGMENT, _CLUSTER) else length or 0)
    return position > size


def _matroska_end(file: IO[bytes], size: int) -> int | None:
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
