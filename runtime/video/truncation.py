"""Noticing a cut-off file. FFmpeg reads many of them to their last byte and reports a normal end."""

from pathlib import Path

from av.container import InputContainer

_MATROSKA, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"


def is_truncated(path: Path, container: InputContainer) -> bool:
    """Whether the file is shorter than its own index or header says, in bytes. Frame counts are often wrong."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(256)
    ends = [entry.pos + entry.size for stream in container.streams for entry in stream.index_entries[-1:]]
    if head.startswith(b"RIFF") and head[4:8] != b"\xff" * 4:
        ends.append(int.from_bytes(head[4:8], "little"))
    if head.startswith(_MATROSKA) and _SEGMENT in head[:-12]:
        start = head.index(_SEGMENT) + 4
        width = 9 - head[start].bit_length()
        unknown = 2 ** (7 * width) - 1  # A live recording states no length.
        length = int.from_bytes(head[start : start + width], "big") & unknown
        ends.append(0 if length == unknown else start + width + length)
    size = path.stat().st_size
    half_a_packet = container.format.name == "mpegts" and all(size % packet for packet in (188, 192, 204))
    return half_a_packet or max(ends, default=0) > size
