"""An input's location is a path, a camera, a URL or standard input. This tells them apart, and hides passwords."""

import os
import re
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
_HOST = re.compile(r"(\[[0-9a-f:.]+\]|[\w.-]+)(:\d{1,5})?", re.IGNORECASE)
_SECRET_WORDS = re.compile(r"pass|pwd|token|key|secret|auth", re.IGNORECASE)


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
    return Path(display_name(source)).suffix.lower() in PLAYLIST_SUFFIXES and not is_folder(source)


def real_path(path: StrPath) -> Path:
    """Resolve symbolic links. Unlike Path.resolve, this raises no error for a loop of links."""
    return Path(os.path.realpath(path))


def display_name(source: str) -> str:
    """Return the name to show in messages.

    Of a URL, only the scheme, the host and a simple file name are shown. Any other part might be a password or a key.
    """
    if not is_url(source):
        return "Standard input" if source == STANDARD_STREAM else source
    scheme, host, file = _public_parts(source)
    shown = f"{scheme}//{host}"
    if host and source.rstrip("/") == shown:
        return shown
    return f"{shown}{'/' if host else ''}...{'/' if file else ''}{file}"


def stem_of(source: str) -> str:
    """Return the file name, without a suffix, that this input's output should get."""
    if source == STANDARD_STREAM:
        return "stdin"
    if is_local(source):
        stem = real_path(source).name if is_folder(source) else Path(source).absolute().stem
        # These stems would refer to another folder, or to one of the toolkit's own hidden folders.
        return f"_{stem}" if stem in ("", ".", "..") or stem.startswith(".mam-") else stem
    if camera := camera_of(source):
        name = f"camera-{camera}"
    else:
        _, host, file = _public_parts(source)
        name = Path(file).stem or host
    return re.sub(r"[^\w-]+", "-", name).strip("-") or "stream"


def _public_parts(url: str) -> tuple[str, str, str]:
    """Return the scheme, the host with its port, and the file name. A part that might be secret is left empty."""
    match = _URL.match(url)
    assert match
    scheme, after_scheme = match.groups()
    before_query = re.split(r"\?[\w.-]+=", after_scheme)[0]
    authority, *rest = re.split(r"(?=[/?#])", before_query, maxsplit=1)
    host = authority.rpartition("@")[2]
    path = "".join(rest)
    # If an @ comes later, then what looks like the host may be the start of a password that contains a slash.
    host_may_be_password = "@" in (path or after_scheme.removeprefix(before_query))
    if host_may_be_password or not _HOST.fullmatch(host):
        return scheme, "", ""
    path = re.split(r"[?#]", path)[0]
    file = path.rpartition("/")[2]
    is_simple = re.fullmatch(r"[\w.-]+", file) and not _SECRET_WORDS.search(path) and not re.search(r"[=&;:]", path)
    is_media = Path(file).suffix.lower() in VIDEO_SUFFIXES | IMAGE_SUFFIXES | PLAYLIST_SUFFIXES
    return scheme, host, file if is_simple and is_media else ""
