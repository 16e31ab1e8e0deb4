"""What an input names: a live source, a file, a folder of frames, or a tree of those."""

import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from ..errors import InputError
from ..images import IMAGE_SUFFIXES, visible

VIDEO_SUFFIXES = frozenset(
    ".3g2 .3gp .asf .avi .dv .f4v .flv .gif .h264 .h265 .hevc .ivf .m2t .m2ts .m2v .m4v .mjpeg .mkv .mod .mov .mp4 "
    ".mpeg .mpg .mts .mxf .nut .ogv .qt .rm .rmvb .ts .vob .webm .wmv .y4m".split()
)


def camera_of(source: str) -> str | None:
    """The camera's number or name in `camera:0` or `/dev/video0`."""
    found = re.fullmatch(r"camera:(.+)|/dev/video(\d+)", source)
    return found and (found[1] or found[2])


def is_url(source: str) -> bool:
    return bool(re.match(r"[a-z][a-z0-9+]+://", source, re.IGNORECASE))


def is_local(source: str) -> bool:
    return not is_url(source) and not camera_of(source)


def display_name(source: str) -> str:
    """A URL's password and query stay out of messages and file names."""
    if not is_url(source):
        return source
    scheme, _, rest = source.partition("://")
    return f"{scheme}://{re.split('[?#]', rest.rpartition('@')[2])[0]}"


def stem_of(source: str) -> str:
    """What an output is named after."""
    if is_local(source):
        path = Path(source).absolute()
        return path.resolve().name if path.is_dir() else path.stem
    name = f"camera-{camera}" if (camera := camera_of(source)) else Path(urlsplit(display_name(source)).path).stem
    return re.sub(r"[^\w-]+", "-", name).strip("-") or "stream"


def find_inputs(root: Path, skip: Path | None = None) -> list[Path]:
    """A file itself. Under a folder: every video, and every folder that holds images but no video, except in `skip`."""
    if not root.exists():
        raise InputError(f"There is no file or folder at {root}. Check the path.")
    found = list(_walk(root, {skip.resolve()} - {root.resolve()} if skip else set())) if root.is_dir() else [root]
    if not found:
        raise InputError(f"There is no video and no image under {root}. Check the path.")
    return found


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    entries = visible(folder)
    files = [path for path in entries if not path.is_dir()]
    videos = [path for path in files if path.suffix.lower() in VIDEO_SUFFIXES]
    yield from videos
    if not videos and any(path.suffix.lower() in IMAGE_SUFFIXES for path in files):
        yield folder
    for path in entries:
        if path.is_dir():
            yield from _walk(path, seen)
