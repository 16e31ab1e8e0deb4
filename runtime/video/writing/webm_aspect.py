"""A WebM file's pixel aspect, which PyAV has no way to pass to the muxer.

The video track is written with a placeholder name. Its twelve bytes then become the display size, so that nothing
else in the file moves.
"""

import re
from fractions import Fraction
from typing import IO

from ...errors import BackendError, InputError

PLACEHOLDER = "mamaspect"

_NAME = b"\x53\x6e\x89" + PLACEHOLDER.encode()
_DISPLAY_WIDTH, _DISPLAY_HEIGHT = b"\x54\xb0\x83", b"\x54\xba\x83"
_HEAD = 4096  # The video track comes first, well within this many bytes.


def has_placeholder(file: IO[bytes]) -> bool:
    file.seek(0)
    return _NAME in file.read(_HEAD)


def set_pixel_aspect(file: IO[bytes], width: int, height: int, aspect: Fraction) -> None:
    scale = (width * aspect).limit_denominator(200).denominator
    shown = round(width * aspect * scale), height * scale
    if not all(0 < side < 2**24 for side in shown):
        raise InputError(f"WebM cannot hold the pixel aspect {aspect}. Choose mov or png.")
    display = _DISPLAY_WIDTH + shown[0].to_bytes(3, "big") + _DISPLAY_HEIGHT + shown[1].to_bytes(3, "big")
    file.seek(0)
    # The name, the track's other fields, then the Video element's one-byte length and its first field.
    found = re.search(re.escape(_NAME) + rb"(.*?\xe0)([\x80-\xf0])(?=\xb0)", file.read(_HEAD), re.DOTALL)
    if not found:
        raise BackendError(
            "This FFmpeg writes WebM in a way that leaves no room for a pixel aspect. Choose mov or png."
        )
    file.seek(found.start())
    file.write(found[1] + bytes([found[2][0] + len(display)]) + display)
