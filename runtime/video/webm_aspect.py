"""A WebM file's pixel aspect, which PyAV has no way to pass to the muxer.

The video track is written with a placeholder name. Its twelve bytes then become the display size, so that nothing
else in the file moves.
"""

import re
from fractions import Fraction
from pathlib import Path

PLACEHOLDER = "mamaspect"

_NAME = b"\x53\x6e\x89" + PLACEHOLDER.encode()
_DISPLAY_WIDTH, _DISPLAY_HEIGHT = b"\x54\xb0\x83", b"\x54\xba\x83"


def set_pixel_aspect(path: Path, width: int, height: int, aspect: Fraction) -> None:
    scale = (width * aspect).limit_denominator(200).denominator
    display = _DISPLAY_WIDTH + round(width * aspect * scale).to_bytes(3, "big")
    display += _DISPLAY_HEIGHT + (height * scale).to_bytes(3, "big")
    with path.open("rb+") as file:
        # The name, the track's other fields, then the Video element's one-byte length and its first field.
        found = re.search(re.escape(_NAME) + rb"(.*?\xe0)([\x80-\xf0])(?=\xb0)", file.read(4096), re.DOTALL)
        assert found, "FFmpeg has changed how it writes a WebM track."
        file.seek(found.start())
        file.write(found[1] + bytes([found[2][0] + len(display)]) + display)
