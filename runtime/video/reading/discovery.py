"""The inputs in a folder tree."""

import re
import stat
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ...errors import InputError
from ...images import IMAGE_SUFFIXES, RAW_SUFFIXES, visible
from ..stills.opening import head_of
from .locations import PLAYLIST_SUFFIXES, VIDEO_SUFFIXES, is_image, real_path

_OTHER_MEDIA_SUFFIXES = (
    RAW_SUFFIXES
    | PLAYLIST_SUFFIXES
    | frozenset(
        ".360 .aac .aif .aiff .ari .braw .cin .crm .dav .dcm .dds .eps .flac .hdr .heics .ico .insp .insv .jxl .jxr "
        ".lrv .m4a .m4s .mka .mp3 .oga .ogg .opus .pfm .psb .r3d .svg .swf .wav .wma .xcf".split()
    )
)
# How JPEG, PNG, GIF, TIFF, Matroska, AVI, WebP, FLV, MPEG, Ogg, ASF, MP4 and HEIF files begin.
_MEDIA_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|II\*\0|MM\0\*|\x1aE\xdf\xa3|RIFF|FLV\x01|\0\0\x01\xba|OggS|0&\xb2u|....ftyp", re.DOTALL
)
_MOST_NAMED = 20


@dataclass
class Survey:
    """`entries` are in order. Each is an input, with None, or something that might be one, with what is wrong.

    `passed_over` look like media, but are of no kind that is taken from a folder.
    """

    entries: dict[Path, str | None] = field(default_factory=dict)
    photos_beside_videos: list[Path] = field(default_factory=list)
    passed_over: list[Path] = field(default_factory=list)


def find_inputs(root: Path) -> list[Path]:
    """A file itself. Under a folder: every video, and every folder that holds images but no video."""
    entries = survey(root).entries
    if problem := next(filter(None, entries.values()), None):
        raise InputError(problem)
    return list(entries)


def survey(root: Path, skip: Path | None = None) -> Survey:
    """As `find_inputs`, but an entry that cannot be read is noted and the search goes on. `skip` is not entered."""
    found = Survey()
    try:
        if not stat.S_ISDIR(root.stat().st_mode):
            return Survey({root: None})
    except (FileNotFoundError, ValueError):
        return Survey({root: f"There is no file or folder at {root}. Check the path."})
    except OSError as error:
        return Survey({root: _unreadable(root, error)})
    seen = {real_path(skip)} - {real_path(root)} if skip else set()
    waiting = [root]
    while waiting:
        folder = waiting.pop()
        if (real := real_path(folder)) not in seen:
            seen.add(real)
            waiting += reversed(_survey_folder(folder, found))
    if not found.entries:
        problem = f"There is no video and no image under {root}. Check the path."
        return Survey({root: " ".join([problem, *describe_passed_over(found.passed_over)])})
    return found


def left_out_of(folder: Path) -> list[str]:
    """Sentences that name the media which lie beside a folder's frames, where only those are read."""
    _survey_folder(folder, found := Survey())
    return describe_passed_over([*(path for path in found.entries if path != folder), *found.passed_over])


def describe_passed_over(paths: Iterable[Path]) -> list[str]:
    """A sentence for each folder."""
    by_folder: dict[Path, list[str]] = {}
    for path in dict.fromkeys(paths):
        by_folder.setdefault(path.parent, []).append(path.name)
    sentences = []
    for folder, names in by_folder.items():
        listed, rest = ", ".join(names[:_MOST_NAMED]), names[_MOST_NAMED:]
        if rest:
            listed += (
                f" and {len(rest)} more ({', '.join(sorted({Path(name).suffix or 'no suffix' for name in rest}))})"
            )
        sentences.append(f"Passed over in {folder}: {listed}. Name a file as an input to try it, or convert it first.")
    return sentences


def _survey_folder(folder: Path, found: Survey) -> list[Path]:
    """Add what lies directly in `folder` to `found`, and return its subfolders."""
    try:
        paths = visible(folder)
    except OSError as error:
        found.entries[folder] = _unreadable(folder, error)
        return []
    subfolders, images, has_video = [], [], False
    for path in paths:
        suffix, problem = path.suffix.lower(), None
        try:
            mode = path.stat().st_mode
        except OSError as error:
            problem = _unreadable(path, error)
        else:
            if stat.S_ISDIR(mode):
                subfolders.append(path)
                continue
            if not stat.S_ISREG(mode):  # Opening a pipe would wait for ever.
                problem = f"{path} is not a plain file. Move it away, or name it as an input."
        if is_image(str(path)):
            images.append(path)
        elif suffix in VIDEO_SUFFIXES or suffix in IMAGE_SUFFIXES:
            found.entries[path], has_video = problem, True
        elif problem and _may_be_folder(path):
            found.entries[path] = problem
        elif suffix in _OTHER_MEDIA_SUFFIXES or (not problem and _starts_as_media(path)):
            found.passed_over.append(path)
    if has_video:
        found.photos_beside_videos += images
    elif images:
        found.entries[folder] = None
    return subfolders


def _starts_as_media(path: Path) -> bool:
    try:
        return bool(_MEDIA_START.match(head_of(path)))
    except OSError:
        return False


def _may_be_folder(path: Path) -> bool:
    """A broken link with no suffix may stand for a disk that is not mounted."""
    try:
        return stat.S_ISLNK(path.lstat().st_mode) and not path.suffix
    except OSError:
        return True


def _unreadable(path: Path, error: OSError) -> str:
    return f"{path} cannot be read ({error.strerror}). Check its permissions and links, or move it away."


def not_a_plain_file(picture: Path | str) -> str:
    """The message for a pipe, device or broken link that is named like a picture."""
    return f"{picture} is not a plain file, or is a broken link. Replace or remove it."
