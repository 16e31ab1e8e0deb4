"""What an input's name says: a path, a camera or a URL, and how much of it may be shown."""

import os
import re
from pathlib import Path

from ...files import STANDARD_STREAM, StrPath
from ...images import IMAGE_SUFFIXES
from ..stills.opening import animation_format

VIDEO_SUFFIXES = frozenset(
    ".264 .265 .3g2 .3gp .apng .asf .avi .avifs .dif .divx .dv .f4v .flv .gif .h264 .h265 .hevc .ivf .m1v .m2t .m2ts "
    ".m2v .m4v .mjpeg .mjpg .mkv .mod .mov .mp4 .mpe .mpeg .mpg .mts .mxf .nut .ogm .ogv .qt .rm .rmvb .tod .ts .vob "
    ".vro .webm .wmv .wtv .y4m".split()
)
PLAYLIST_SUFFIXES = frozenset({".m3u8", ".m3u", ".mpd", ".ffconcat", ".ffcat", ".concat", ".sdp"})

_STANDARD_INPUT_FILE = "/dev/stdin"

# One slash is enough, since pathlib makes one of two, and that URL's password must stay hidden as well.
_URL = re.compile(r"\s*((?:[a-z][a-z0-9+]+:)+)/+(.*)", re.IGNORECASE | re.DOTALL)
_HOST = re.compile(r"(\[[0-9a-f:.]+\]|[\w.-]+)(:\d{1,5})?", re.IGNORECASE)
_SECRET_WORDS = re.compile(r"pass|pwd|token|key|secret|auth", re.IGNORECASE)


def location_of(source: StrPath) -> str:
    """An input as text. A file:// URL becomes its path, so that it is guarded like any other file.

    So does standard input if it is a file, in which FFmpeg can then seek. Only the text "-" means it, and no Path.
    """
    if str(source) != STANDARD_STREAM:
        return re.sub(r"^file://(?=/)", "", str(source))
    if not isinstance(source, str):
        return os.path.join(os.curdir, source)  # noqa: PTH118  A Path would drop the dot.
    return _STANDARD_INPUT_FILE if is_file(_STANDARD_INPUT_FILE) else source


def camera_of(source: str) -> str | None:
    """The camera's number or name in `camera:0` or `/dev/video0`."""
    found = re.fullmatch(r"camera:(.+)|/dev/video(\d+)", source)
    return found and (found[1] or found[2])


def is_url(source: str) -> bool:
    return bool(_URL.match(source)) and not camera_of(source)


def is_local(source: str) -> bool:
    return not is_url(source) and not camera_of(source) and source != STANDARD_STREAM


def is_folder(source: str) -> bool:
    # Path.is_dir raises for a name that is too long or a place that may not be read.
    return is_local(source) and os.path.isdir(source)  # noqa: PTH112


def is_file(source: str) -> bool:
    return is_local(source) and os.path.isfile(source)  # noqa: PTH113


def has_image_suffix(source: str) -> bool:
    return is_local(source) and Path(source).suffix.lower() in IMAGE_SUFFIXES and not is_folder(source)


def is_image(source: str) -> bool:
    """A single picture. An animation with a picture's suffix is a video."""
    return has_image_suffix(source) and not (is_file(source) and animation_format(Path(source)))


def is_playlist(source: str) -> bool:
    """Whether the name says that the input lists other files."""
    return Path(display_name(source)).suffix.lower() in PLAYLIST_SUFFIXES and not is_folder(source)


def real_path(path: StrPath) -> Path:
    """As Path.resolve, which raises for a link that loops."""
    return Path(os.path.realpath(path))


def display_name(source: str) -> str:
    """Of a URL, only the scheme, the host and a plain file name. Any other part may be a password or a stream key."""
    if not is_url(source):
        return "Standard input" if source == STANDARD_STREAM else source
    scheme, host, file = _public_parts(source)
    shown = f"{scheme}//{host}"
    if host and source.rstrip("/") == shown:
        return shown
    return f"{shown}{'/' if host else ''}...{'/' if file else ''}{file}"


def stem_of(source: str) -> str:
    """What an output is named after."""
    if source == STANDARD_STREAM:
        return "stdin"
    if is_local(source):
        stem = real_path(source).name if is_folder(source) else Path(source).absolute().stem
        # These would name another folder, or one of our own hidden ones.
        return f"_{stem}" if stem in ("", ".", "..") or stem.startswith(".mam-") else stem
    if camera := camera_of(source):
        name = f"camera-{camera}"
    else:
        _, host, file = _public_parts(source)
        name = Path(file).stem or host
    return re.sub(r"[^\w-]+", "-", name).strip("-") or "stream"


def _public_parts(url: str) -> tuple[str, str, str]:
    """The scheme, the host with its port, and the file's name. Each of the last two is empty if in doubt."""
    found = _URL.match(url)
    assert found
    before_query = re.split(r"\?[\w.-]+=", found[2])[0]
    authority, *rest = re.split(r"(?=[/?#])", before_query, maxsplit=1)
    host, path = authority.rpartition("@")[2], "".join(rest)
    # With an @ further on, what looks like the host may be the start of a password that holds a slash.
    in_doubt = "@" in (path or found[2].removeprefix(before_query))
    if in_doubt or not _HOST.fullmatch(host):
        return found[1], "", ""
    path = re.split(r"[?#]", path)[0]
    file = path.rpartition("/")[2]
    is_plain = re.fullmatch(r"[\w.-]+", file) and not _SECRET_WORDS.search(path) and not re.search(r"[=&;:]", path)
    is_media = Path(file).suffix.lower() in VIDEO_SUFFIXES | IMAGE_SUFFIXES | PLAYLIST_SUFFIXES
    return found[1], host, file if is_plain and is_media else ""
