"""Noticing from its bytes that a file is cut off. FFmpeg reads many such files and reports a normal end."""

import os
from pathlib import Path
from typing import IO, TYPE_CHECKING

from . import matroska

if TYPE_CHECKING:  # Pictures are checked here too, and need no PyAV.
    from av.container import InputContainer

_TS_PACKET_SIZES = (188, 192, 204)
_ASF = bytes.fromhex("3026b2758e66cf11")
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_LONGEST_OGG_PAGE = 27 + 255 + 255 * 255


def is_truncated(path: Path, container: "InputContainer") -> bool:
    """Whether the file is shorter than its own index or header says. This reads little, and is asked on opening."""
    size = path.stat().st_size
    ends = [entry.pos + entry.size for stream in container.streams for entry in stream.index_entries[-1:]]
    with path.open("rb") as file:
        ends.append(stated_size(file))
    half_a_packet = container.format.name == "mpegts" and all(size % packet for packet in _TS_PACKET_SIZES)
    return half_a_packet or max(ends) > size


def stated_size(file: IO[bytes]) -> int:
    """The least size that a file's outer structure asks for, or zero if it asks for none."""
    size, head = _size_and_head(file)
    if head.startswith(matroska.MAGIC):
        return matroska.segment_end(file, size) or 0
    if head.startswith(b"RIFF"):
        return _riff_end(file, size)
    if head[4:] == b"ftyp":
        return _mp4_end(file, size)
    if head == _ASF:
        return _asf_end(file)
    return _ogg_end(file, size) if head.startswith(b"OggS") else 0


def has_broken_blocks(file: IO[bytes]) -> bool:
    """Whether the chain of a file's blocks has a hole or ends within one. This visits all, and is asked at the end."""
    size, head = _size_and_head(file)
    if head.startswith(matroska.MAGIC):
        return matroska.has_broken_blocks(file, size)
    if head.startswith(b"FLV"):
        return _has_broken_flv_tags(file, size)
    if head.startswith(b"\x89PNG"):
        return _lacks_png_frames(file, size)
    return head.startswith(b"GIF8") and _has_broken_gif_blocks(file, size)


def _size_and_head(file: IO[bytes]) -> tuple[int, bytes]:
    return file.seek(0, os.SEEK_END), _read_at(file, 0, 8)


def _read_at(file: IO[bytes], position: int, count: int) -> bytes:
    file.seek(position)
    return file.read(count)


def _riff_end(file: IO[bytes], size: int) -> int:
    """A large AVI file is several RIFF chunks."""
    position = stated = 0
    while position + 8 <= size and (head := _read_at(file, position, 8))[:4] == b"RIFF" and head[4:] != b"\xff" * 4:
        length = int.from_bytes(head[4:], "little")
        # Some writers count the first eight bytes in the length, and some do not.
        stated, position = position + length, position + 8 + length + length % 2
    return stated


def _mp4_end(file: IO[bytes], size: int) -> int:
    position = stated = 0
    while position + 8 <= size:
        head = _read_at(file, position, 16)
        length = int.from_bytes(head[8:] if head[:4] == b"\0\0\0\1" else head[:4], "big")
        if length < 8:  # The box runs to the end of the file.
            break
        position += length
        if head[4:8] in (b"moov", b"moof", b"mdat"):  # Phones append data of their own, which is no box.
            stated = position
    return stated


def _asf_end(file: IO[bytes]) -> int:
    properties = _read_at(file, 0, 2**16).partition(_ASF_FILE_PROPERTIES)[2]
    is_broadcast = int.from_bytes(properties[72:73], "little") & 1
    return 0 if is_broadcast else int.from_bytes(properties[24:32], "little")


def _ogg_end(file: IO[bytes], size: int) -> int:
    """Where the last page ends."""
    start = max(size - _LONGEST_OGG_PAGE, 0)
    tail = _read_at(file, start, _LONGEST_OGG_PAGE)
    page = tail.rfind(b"OggS\0")
    if page < 0:
        return 0
    parts = int.from_bytes(tail[page + 26 : page + 27], "big")
    return start + page + 27 + parts + sum(tail[page + 27 : page + 27 + parts])


def _has_broken_flv_tags(file: IO[bytes], size: int) -> bool:
    position = int.from_bytes(_read_at(file, 5, 4), "big") + 4
    while position < size:
        head = _read_at(file, position, 4)
        if head[0] & 0x1F not in (8, 9, 18):  # Audio, video, or data. FFmpeg also stops at a second file's header.
            return True
        position += 11 + int.from_bytes(head[1:], "big") + 4
    return position > size + 4  # The last four bytes only repeat the tag's length.


def _lacks_png_frames(file: IO[bytes], size: int) -> bool:
    """An animated PNG states its number of frames, and begins each with a chunk."""
    position, missing = 8, 0
    while position + 12 <= size and (head := _read_at(file, position, 12))[4:8] != b"IEND":
        missing += int.from_bytes(head[8:], "big") if head[4:8] == b"acTL" else -(head[4:8] == b"fcTL")
        position += 12 + int.from_bytes(head[:4], "big")
    return 0 < missing < 2**31  # A writer to a pipe cannot fill in the count, and leaves the largest number.


def _has_broken_gif_blocks(file: IO[bytes], size: int) -> bool:
    def palette_size(flags_at: int) -> int:
        flags = int.from_bytes(_read_at(file, flags_at, 1), "big")
        return 3 << (flags % 8 + 1) if flags & 0x80 else 0

    position = 13 + palette_size(10)
    while position < size and (kind := _read_at(file, position, 1)) != b";":
        if kind not in (b"!", b","):  # An extension, or a picture.
            return size - position > 2  # Some writers leave a stray byte at the end.
        position += 2 if kind == b"!" else 11 + palette_size(position + 9)
        while position < size and (length := _read_at(file, position, 1)[0]):
            position += 1 + length
        position += 1
    return position > size
