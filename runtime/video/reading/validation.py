"""Checks that need no decoder: the limit on frame size, and whether a file's bytes show that part is missing.

FFmpeg reads many truncated files and reports a normal end, so we follow each format's outer structure ourselves.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING

from ...errors import InputError

if TYPE_CHECKING:  # Image files are checked here too, and reading them must not load PyAV.
    from av.container import InputContainer

MAX_SIDE = 8192

_MATROSKA_SIGNATURE = b"\x1a\x45\xdf\xa3"
_MATROSKA_SEGMENT, _MATROSKA_CLUSTER = 0x18538067, 0x1F43B675
_ASF_SIGNATURE = bytes.fromhex("3026b2758e66cf11")
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_ASF_DATA_HEADER_SIZE = 50
_OGG_HEADER_SIZE = 27
_MAX_OGG_PAGE_SIZE = _OGG_HEADER_SIZE + 255 + 255 * 255
_FLV_TAG_TYPES = (8, 9, 18)  # Audio, video and metadata.
_FLV_TAG_HEADER_SIZE, _FLV_TAG_TRAILER_SIZE = 11, 4


def check_size(name: str, width: int, height: int) -> None:
    if max(width, height) > MAX_SIDE:
        raise InputError(f"{name} is {width}x{height}, past the limit of {MAX_SIDE} pixels a side. Scale it down.")


def is_truncated(path: Path, container: "InputContainer") -> bool:
    """Return whether the file is shorter than its index or header says. This is quick enough to run on opening."""
    size = path.stat().st_size
    ends = [entry.pos + entry.size for stream in container.streams for entry in stream.index_entries[-1:]]
    with path.open("rb") as file:
        ends.append(declared_size(file))
    return max(ends) > size


def declared_size(file: IO[bytes]) -> int:
    """Return the minimum size in bytes that the file's outer structure declares, or zero if it declares none."""
    size = file.seek(0, os.SEEK_END)
    signature = _read_at(file, 0, 8)
    if signature.startswith(_MATROSKA_SIGNATURE):
        return _matroska_end(file, size)
    if signature.startswith(b"RIFF"):
        return _riff_end(file, size)
    if signature[4:] == b"ftyp":
        return _mp4_end(file, size)
    if signature == _ASF_SIGNATURE:
        return _asf_end(file)
    return _ogg_end(file, size) if signature.startswith(b"OggS") else 0


def has_broken_blocks(file: IO[bytes], start: int = 0, stop: int | None = None) -> bool:
    """Return whether the file's chain of blocks has a gap, or ends within a block.

    This visits every block, so call it after decoding, when the file is likely to be in the page cache. To check only
    part of a file, pass the byte offset of a block as `start`, and any byte offset as `stop`. FFmpeg does not read past
    a gap in an MP4, animated PNG or GIF file, so those formats are checked as a whole, and only if `stop` is None.
    """
    size = file.seek(0, os.SEEK_END)
    signature = _read_at(file, 0, 8)
    if signature.startswith(_MATROSKA_SIGNATURE):
        return _has_broken_matroska_elements(file, size, start, stop)
    if signature.startswith(b"FLV"):
        return _has_broken_flv_tags(file, size, start, stop)
    if signature.startswith(b"OggS"):
        return _has_broken_ogg_pages(file, start, stop or size)
    if signature == _ASF_SIGNATURE:
        return _has_blank_asf_packets(file, start, stop or size)
    if stop is not None:
        return False
    if signature[4:] == b"ftyp":
        return _has_blank_mp4_fragment(file, size)
    if signature.startswith(b"\x89PNG"):
        return _lacks_png_frames(file, size)
    return signature.startswith(b"GIF8") and _has_broken_gif_blocks(file, size)


def _read_at(file: IO[bytes], position: int, count: int) -> bytes:
    file.seek(position)
    return file.read(count)


def _riff_end(file: IO[bytes], size: int) -> int:
    """Return where the last RIFF chunk ends. A large AVI file has several."""
    position = end = 0
    while position + 8 <= size:
        header = _read_at(file, position, 8)
        if header[:4] != b"RIFF" or header[4:] == b"\xff" * 4:
            break
        length = int.from_bytes(header[4:], "little")
        end = position + length  # Some writers count the header in the length and some do not, so assume the shorter.
        position += 8 + length + length % 2
    return end


def _mp4_boxes(file: IO[bytes], size: int) -> Iterator[tuple[bytes, int]]:
    """Yield the type of each top-level box, and the byte offset at which the box ends."""
    position = 0
    while position + 8 <= size:
        header = _read_at(file, position, 16)
        has_64_bit_length = header[:4] == b"\0\0\0\1"
        length = int.from_bytes(header[8:] if has_64_bit_length else header[:4], "big")
        position = position + length if length >= 8 else size  # A box without a length extends to the end of the file.
        yield header[4:8], position


def _mp4_end(file: IO[bytes], size: int) -> int:
    """Return where the last box with an index or media data ends. Phones append other data that is not a box."""
    return max((end for kind, end in _mp4_boxes(file, size) if kind in (b"moov", b"moof", b"mdat")), default=0)


def _has_blank_mp4_fragment(file: IO[bytes], size: int) -> bool:
    """Return whether a fragmented MP4 has zeros where a fragment should begin."""
    kinds = [kind for kind, _ in _mp4_boxes(file, size)]
    return b"moof" in kinds and b"mfra" not in kinds and kinds[-1] == bytes(4)  # An mfra box follows the last fragment.


def _read_asf_properties(file: IO[bytes]) -> bytes:
    return _read_at(file, 0, 2**16).partition(_ASF_FILE_PROPERTIES)[2]


def _asf_end(file: IO[bytes]) -> int:
    """Return the file size that an ASF header declares. It is not valid for a broadcast, so then return zero."""
    properties = _read_asf_properties(file)
    is_broadcast = int.from_bytes(properties[72:73], "little") & 1
    return 0 if is_broadcast else int.from_bytes(properties[24:32], "little")


def _has_blank_asf_packets(file: IO[bytes], start: int, stop: int) -> bool:
    """Return whether a data packet has zeros in place of its header. All of a file's packets have the same size."""
    properties = _read_asf_properties(file)
    count, packet_size = int.from_bytes(properties[40:48], "little"), int.from_bytes(properties[76:80], "little")
    first = int.from_bytes(_read_at(file, 16, 8), "little") + _ASF_DATA_HEADER_SIZE
    positions = range(first, min(stop, first + count * packet_size), packet_size or 1)
    return any(_read_at(file, position, 8) == bytes(8) for position in positions if position >= start)


def _has_broken_ogg_pages(file: IO[bytes], start: int, stop: int) -> bool:
    position = start
    follows_last_page = False
    while position < stop:
        header = _read_at(file, position, _OGG_HEADER_SIZE)
        if len(header) < _OGG_HEADER_SIZE or not header.startswith(b"OggS"):
            return not follows_last_page  # Some programs append tags after a stream's last page.
        follows_last_page = bool(header[5] & 4)
        position += _OGG_HEADER_SIZE + header[-1] + sum(file.read(header[-1]))
    return False


def _ogg_end(file: IO[bytes], size: int) -> int:
    """Return where the last page ends. A page is a header, a table of segment lengths, and the segments."""
    tail_start = max(size - _MAX_OGG_PAGE_SIZE, 0)
    tail = _read_at(file, tail_start, _MAX_OGG_PAGE_SIZE)
    page = tail.rfind(b"OggS\0")
    if page < 0:
        return 0
    table = page + _OGG_HEADER_SIZE
    segment_count = int.from_bytes(tail[table - 1 : table], "big")
    return tail_start + table + segment_count + sum(tail[table : table + segment_count])


def _matroska_end(file: IO[bytes], size: int) -> int:
    """Return where the segment of a Matroska or WebM file ends, or zero for a live recording, which declares no end."""
    file.seek(0)
    while element := _read_ebml_header(file):
        element_id, length = element
        if length is None:
            break
        if element_id == _MATROSKA_SEGMENT:
            return file.tell() + length
        file.seek(min(file.tell() + length, size))
    return 0


def _has_broken_matroska_elements(file: IO[bytes], size: int, start: int, stop: int | None) -> bool:
    end = stop or _matroska_end(file, size) or size
    position = start
    while position < end:
        file.seek(min(position, size))
        element = _read_ebml_header(file)
        if element is None:
            return True
        element_id, length = element
        position = file.tell()
        if element_id not in (_MATROSKA_SEGMENT, _MATROSKA_CLUSTER):  # Only these two are entered and not skipped.
            position += length or 0
    return position > size


def _read_ebml_header(file: IO[bytes]) -> tuple[int, int | None] | None:
    """Return a Matroska element's ID and its length, which may be unknown. Return None if no element starts here."""
    element_id = _read_ebml_number(file, max_width=4)
    length = element_id and _read_ebml_number(file, max_width=8)
    if not length:
        return None
    all_ones = 2 ** (7 * len(length)) - 1  # This value means that the length is unknown.
    value = int.from_bytes(length, "big") & all_ones
    return int.from_bytes(element_id, "big"), None if value == all_ones else value


def _read_ebml_number(file: IO[bytes], max_width: int) -> bytes:
    """Return the bytes of a variable-length number, or no bytes if it is too long or cut off."""
    first = file.read(1)
    width = 9 - int.from_bytes(first, "big").bit_length()  # Each leading zero bit announces one more byte.
    number = first + file.read(width - 1)
    return number if width <= max_width and len(number) == width else b""


def _has_broken_flv_tags(file: IO[bytes], size: int, start: int, stop: int | None) -> bool:
    header_size = int.from_bytes(_read_at(file, 5, 4), "big")
    position = start or header_size + _FLV_TAG_TRAILER_SIZE
    while position < min(stop or size, size):
        header = _read_at(file, position, 4)
        if header[0] & 0x1F not in _FLV_TAG_TYPES:  # This also finds a second, appended file, at which FFmpeg stops.
            return True
        position += _FLV_TAG_HEADER_SIZE + int.from_bytes(header[1:], "big") + _FLV_TAG_TRAILER_SIZE
    return position > size + _FLV_TAG_TRAILER_SIZE  # The last trailer may be missing, since it only repeats a length.


def _lacks_png_frames(file: IO[bytes], size: int) -> bool:
    """Return whether an animated PNG has fewer frames (fcTL chunks) than its acTL chunk declares."""
    position = 8
    missing = 0
    while position + 12 <= size:
        header = _read_at(file, position, 12)
        chunk_type = header[4:8]
        if chunk_type == b"IEND":
            break
        if chunk_type == b"acTL":
            missing += int.from_bytes(header[8:], "big")
        elif chunk_type == b"fcTL":
            missing -= 1
        position += 12 + int.from_bytes(header[:4], "big")
    return 0 < missing < 2**31  # A program that writes to a pipe cannot fill in the count, and leaves a huge number.


def _has_broken_gif_blocks(file: IO[bytes], size: int) -> bool:
    def palette_size(flags_position: int) -> int:
        flags = int.from_bytes(_read_at(file, flags_position, 1), "big")
        return 3 << (flags % 8 + 1) if flags & 0x80 else 0

    extension, image, trailer = b"!", b",", b";"
    position = 13 + palette_size(10)
    while position < size:
        block_type = _read_at(file, position, 1)
        if block_type == trailer:
            break
        if block_type not in (extension, image):
            return size - position > 2  # Some writers leave a stray byte at the end.
        position += 2 if block_type == extension else 11 + palette_size(position + 9)
        # The block's data is a chain of sub-blocks. Each starts with its length, and an empty one ends the chain.
        while position < size and (length := _read_at(file, position, 1)[0]):
            position += 1 + length
        position += 1
    return position > size
