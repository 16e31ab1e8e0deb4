"""Writing the pixel aspect ratio, 360-degree projection and stereo layout that PyAV cannot pass to a muxer.

The muxer is asked to name the video track with a placeholder that takes exactly as many bytes as the missing fields.
Once the header is on disk, the fields replace that name, so the rest of the file does not move.
The fields follow Google's Spherical Video V2 specification.
"""

import os
import re
import struct
from collections.abc import Iterator
from fractions import Fraction
from typing import IO

from ...errors import BackendError, InputError
from ..reading.tags import CUBEMAP, EQUIRECTANGULAR, EQUIRECTANGULAR_TILE, Projection, Tags

PROJECTIONS = (EQUIRECTANGULAR, EQUIRECTANGULAR_TILE, CUBEMAP)  # The kinds that all containers can store.
# Each container's numbers for the stereo layouts that it can store.
MP4_STEREO_MODES = {"top_bottom": 1, "left_right": 2}
WEBM_STEREO_MODES = {"left_right": 1, "bottom_top": 2, "top_bottom": 3, "right_left": 11}

_WEBM_HEADER_BYTES = 4096  # The video track is described first, well within this many bytes.
_MAX_SHORT_LENGTH = 0xFE  # This is the largest Matroska length of one byte. Its top bit is only a marker.
# In MP4, this chain of boxes leads from a track to its list of sample descriptions.
_PATH_TO_DESCRIPTIONS = (b"mdia", b"minf", b"stbl", b"stsd")


def placeholder_for(fields: bytes, is_webm: bool) -> str:
    """Return the track name that reserves room for `fields`."""
    overhead = len(_element("536e", b"") if is_webm else _box(b"name", b""))
    return "~" * (len(fields) - overhead)


def webm_fields(width: int, height: int, aspect: Fraction, tags: Tags) -> bytes:
    """Return the Matroska elements that the track's Video element lacks, or no bytes for an ordinary video."""
    fields = b""
    if tags.stereo:  # The display size is then that of one eye's view.
        fields += _element("53b8", bytes([WEBM_STEREO_MODES[tags.stereo]]))
        aspect *= Fraction(1, 2) if "left" in tags.stereo else 2
    if tags.stereo or aspect != 1:
        scale = (width * aspect).limit_denominator(200).denominator  # This makes the width a whole number.
        display_size = round(width * aspect * scale), height * scale
        if not all(0 < side < 2**24 for side in display_size):
            raise InputError(f"WebM cannot store the pixel aspect ratio {aspect}. Choose mov or png.")
        for element_id, side in zip(("54b0", "54ba"), display_size, strict=True):  # DisplayWidth and DisplayHeight.
            fields += _element(element_id, side.to_bytes(3, "big"))
    if projection := tags.projection:
        kind = _element("7671", bytes([2 if projection.kind == CUBEMAP else 1]))
        angles = {"7673": projection.yaw, "7674": projection.pitch, "7675": projection.roll}
        pose = b"".join(_element(element_id, struct.pack(">d", angle / 2**16)) for element_id, angle in angles.items())
        fields += _element("7670", kind + _element("7672", _projection_details(projection)) + pose)
    return fields


def mp4_fields(tags: Tags) -> bytes:
    """Return the boxes that the track's sample description lacks, or no bytes for an ordinary video."""
    version = bytes(4)
    fields = _box(b"st3d", version + bytes([MP4_STEREO_MODES[tags.stereo]])) if tags.stereo else b""
    if projection := tags.projection:
        pose = _box(b"prhd", version + struct.pack(">3i", projection.yaw, projection.pitch, projection.roll))
        details = _box(b"cbmp" if projection.kind == CUBEMAP else b"equi", _projection_details(projection))
        fields += _box(b"sv3d", _box(b"svhd", version + b"mam-run\0") + _box(b"proj", pose + details))
    return fields


def _projection_details(projection: Projection) -> bytes:
    """Return a version of zero, and then a cube map's layout and padding, or an equirectangular video's bounds."""
    if projection.kind == CUBEMAP:
        return struct.pack(">3I", 0, 0, projection.padding)
    return struct.pack(">5I", 0, projection.top, projection.bottom, projection.left, projection.right)


def patch_webm(file: IO[bytes], fields: bytes) -> None:
    """Replace the placeholder with `fields`. If the header has no placeholder, it is patched already."""
    file.seek(0)
    header = file.read(_WEBM_HEADER_BYTES)
    name = _element("536e", placeholder_for(fields, is_webm=True).encode())
    if name not in header:
        return
    # After the name come the track's other fields, the Video element's ID (E0), its length, and PixelWidth (B0).
    match = re.search(re.escape(name) + rb"(.*?\xe0)([\x80-\xfe])(?=\xb0)", header, re.DOTALL)
    if not match or match[2][0] + len(fields) > _MAX_SHORT_LENGTH:
        raise BackendError("This FFmpeg's WebM header has no room for the video's shape. Choose mov or png.")
    file.seek(match.start())
    file.write(match[1] + bytes([match[2][0] + len(fields)]) + fields)


def patch_mp4(file: IO[bytes], fields: bytes) -> None:
    """Replace the placeholder with `fields` in an MP4 or MOV file whose first track is the video."""
    movie = _find_box(file, b"moov", 0, file.seek(0, os.SEEK_END))
    start, end = _find_box(file, b"trak", movie[0] + 8, movie[1])
    user_data = _find_box(file, b"udta", start + 8, end)
    name_start, name_end = _find_box(file, b"name", user_data[0] + 8, user_data[1])
    parents = [(start, end)]
    for kind in _PATH_TO_DESCRIPTIONS:
        parents.append(_find_box(file, kind, parents[-1][0] + 8, parents[-1][1]))
    description = next(_boxes(file, parents[-1][0] + 16, parents[-1][1]))[1:]  # It follows a version and a count.
    # A description has 86 bytes of fixed fields, then boxes, and in MOV perhaps zeros. Ours follow the last box.
    *_, (_, _, insert_at) = _boxes(file, description[0] + 86, description[1])
    if name_end - name_start != len(fields) or name_start < insert_at:
        raise BackendError("This FFmpeg's MP4 header has no room for the video's projection. Choose webm.")
    file.seek(start)
    track = bytearray(file.read(end - start))
    for box_start, box_end in [*parents[1:], description]:
        struct.pack_into(">I", track, box_start - start, box_end - box_start + len(fields))
    struct.pack_into(">I", track, user_data[0] - start, user_data[1] - user_data[0] - len(fields))
    del track[name_start - start : name_end - start]
    track[insert_at - start : insert_at - start] = fields
    file.seek(start)
    file.write(track)


def _find_box(file: IO[bytes], kind: bytes, start: int, end: int) -> tuple[int, int]:
    """Return the start and end of the first box of this kind between two positions in the file."""
    for found_kind, box_start, box_end in _boxes(file, start, end):
        if found_kind == kind:
            return box_start, box_end
    raise BackendError(f"This FFmpeg's MP4 header has no {kind.decode()} box for the video's projection. Choose webm.")


def _boxes(file: IO[bytes], start: int, end: int) -> Iterator[tuple[bytes, int, int]]:
    """Yield the kind, start and end of each box between two positions in the file."""
    while start + 8 <= end:
        file.seek(start)
        size, kind, long_size = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\0"))
        size = max(long_size if size == 1 else size, 8)
        yield kind, start, start + size
        start += size


def _box(kind: bytes, content: bytes) -> bytes:
    return struct.pack(">I4s", 8 + len(content), kind) + content


def _element(hex_id: str, content: bytes) -> bytes:
    """Return a Matroska element with fewer than 127 bytes of content."""
    return bytes.fromhex(hex_id) + bytes([0x80 + len(content)]) + content
