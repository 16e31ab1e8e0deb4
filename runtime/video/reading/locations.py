"""Telling apart an input's possible locations (a path, a camera, a URL or standard input), and naming them.

Any text in a URL may be a password or a stream key, even its file name or its host name. So a URL is named only by its
scheme, its address if that is numeric, and a hash of the whole URL.
"""

import hashlib
import os
import re
from functools import lru_cache
from pathlib import Path

from ...files import STANDARD_STREAM, StrPath
from ...images import IMAGE_SUFFIXES

VIDEO_SUFFIXES = frozenset(
    ".264 .265 .3g2 .3gp .apng .asf .avi .avifs .dif .divx .dv .f4v .flv .gif .h264 .h265 .hevc .ivf .m1v .m2t .m2ts "
    ".m2v .m4v .mjpeg .mjpg .mkv .mod .mov .mp4 .mpe .mpeg .mpg .mts .mxf .nut .ogm .ogv .qt .rm .rmvb .tod .ts .vob "
    ".vro .webm .wmv .wtv .y4m".split()
)
PLAYLIST_SUFFIXES = frozenset({".m3u8", ".m3u", ".mpd", ".ffconcat", ".ffcat", ".concat", ".sdp"})

_STANDARD_INPUT_FILE = "/dev/stdin"

# One slash after the scheme is enough: pathlib collapses two into one, and that URL's password must be hidden too.
_URL = re.compile(r"\s*((?:[a-z][a-z0-9+]+:)+)/+(.*)", re.IGNORECASE | re.DOTALL)
# This matches a host that is an IP address, with its port. If an @ came later, the match could be part of a password.
_NUMERIC_ADDRESS = re.compile(
    r"(?:[^/?#]*@)?((?:\d{1,3}(?:\.\d{1,3}){3}|\[[0-9a-f:.]+\])(?::\d{1,5})?)(?:[/?#][^@]*)?", re.IGNORECASE
)


def location_of(source: StrPath) -> str:
    """Return an input as a string, in the form that the rest of this package expects.

    A file:// URL becomes a path, so that it gets the same checks as any other file. Standard input becomes a path too
    if it is redirected from a file, so that FFmpeg can seek in it. Only the string "-" means standard input:
    Path("-") is a file of that name.
    """
    if str(source) != STANDARD_STREAM:
        return re.sub(r"^file://(?=/)", "", str(source))
    if not isinstance(source, str):
        return os.path.join(os.curdir, source)  # noqa: PTH118  A Path would drop the leading "./".
    return _STANDARD_INPUT_FILE if is_file(_STANDARD_INPUT_FILE) else source


def camera_of(source: str) -> str | None:
    """Return the camera's number or name from `camera:0` or `/dev/video0`, or None for any other input."""
    match = re.fullmatch(r"camera:(.+)|/dev/video(\d+)", source)
    return (match[1] or match[2]) if match else None


def is_url(source: str) -> bool:
    return bool(_URL.match(source)) and not camera_of(source)


def is_local(source: str) -> bool:
    return not is_url(source) and not camera_of(source) and source != STANDARD_STREAM


def is_folder(source: str) -> bool:
    # Path.is_dir would raise an error if the name is too long or permission is denied.
    return is_local(source) and os.path.isdir(source)  # noqa: PTH112


def is_file(source: str) -> bool:
    return is_local(source) and os.path.isfile(source)  # noqa: PTH113


def has_image_suffix(source: str) -> bool:
    return is_local(source) and Path(source).suffix.lower() in IMAGE_SUFFIXES and not is_folder(source)


def is_playlist(source: str) -> bool:
    """Return whether the input has the suffix of a playlist, which is a file that refers to other files."""
    path = re.split(r"[?#]", source)[0] if is_url(source) else source
    return Path(path).suffix.lower() in PLAYLIST_SUFFIXES and not is_folder(source)


def real_path(path: StrPath) -> Path:
    """Resolve symbolic links. Unlike Path.resolve, this raises no error for a loop of links."""
    return Path(os.path.realpath(path))


def display_name(source: str) -> str:
    """Return the name to show in messages. For a URL, it looks like `rtsp://10.0.0.5:554/...3f9c01d2`."""
    match = _URL.match(source)
    if not match or camera_of(source):
        return "Standard input" if source == STANDARD_STREAM else source
    scheme, after_scheme = match.groups()
    address = _NUMERIC_ADDRESS.fullmatch(after_scheme)
    return f"{scheme}//{address[1] + '/' if address else ''}...{url_hash(source)[:8]}"


def stem_of(source: str) -> str:
    """Return the file name, without a suffix, that this input's output should get."""
    if source == STANDARD_STREAM:
        return "stdin"
    if is_local(source):
        stem = real_path(source).name if is_folder(source) else Path(source).absolute().stem
        # These stems would refer to another folder, or to one of the toolkit's own hidden folders.
        return f"_{stem}" if stem in ("", ".", "..") or stem.startswith(".mam-") else stem
    camera = camera_of(source)
    return re.sub(r"[^\w-]+", "-", f"camera-{camera}" if camera else display_name(source)).strip("-")


@lru_cache(maxsize=4096)
def url_hash(url: str) -> str:
    """Return a URL's hash in hexadecimal. It is slow to compute, so that a password in the URL is hard to guess."""
    return hashlib.scrypt(os.fsencode(url), salt=b"mam-run", n=2**14, r=8, p=1).hex()
