"""What a folder holds: the inputs in a tree, whether images are frames or photos, and whether any file has changed."""

import os
import re
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...images import IMAGE_SUFFIXES, RAW_SUFFIXES, list_images, resize, visible
from ...scenes import is_cut
from .images import is_animation, read_info, read_signature, read_still
from .locations import PLAYLIST_SUFFIXES, VIDEO_SUFFIXES, has_image_suffix, is_file, real_path

_OTHER_MEDIA_SUFFIXES = (
    RAW_SUFFIXES
    | PLAYLIST_SUFFIXES
    | frozenset(
        ".360 .aac .aif .aiff .ari .braw .cin .crm .dav .dcm .dds .eps .flac .hdr .heics .ico .insp .insv .jxl .jxr "
        ".lrv .m4a .m4s .mka .mp3 .oga .ogg .opus .pfm .psb .r3d .svg .swf .wav .wma .xcf".split()
    )
)
# The first bytes of JPEG, PNG, GIF, TIFF, Matroska, AVI, WebP, FLV, MPEG, Ogg, ASF, MP4 and HEIF files.
_MEDIA_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|II\*\0|MM\0\*|\x1aE\xdf\xa3|RIFF|FLV\x01|\0\0\x01\xba|OggS|0&\xb2u|....ftyp", re.DOTALL
)
_MAX_NAMES_IN_WARNING = 20
# To tell frames from photos, up to this many pairs of neighbouring images are compared, at this size in pixels.
_COMPARED_PAIRS = 12
_COMPARED_SIZE = 256

Listing = list[tuple[str, int, int]]


@dataclass
class Survey:
    """What a search of a folder tree found.

    Attributes:
        entries: Maps each video or folder of images, in order, to None, or to an error message if it cannot be read.
        photos_beside_videos: The images in folders that also contain videos.
        passed_over: Files that look like media, but are of a kind that is not taken from a folder.
    """

    entries: dict[Path, str | None] = field(default_factory=dict)
    photos_beside_videos: list[Path] = field(default_factory=list)
    passed_over: list[Path] = field(default_factory=list)


def find_inputs(root: Path) -> list[Path]:
    """List the inputs at a path, and raise an InputError if there is none or if one cannot be read.

    Args:
        root: A file, which is its own only input, or a folder. In a folder tree, the inputs are every video and every
            folder that contains images but no video.
    """
    entries = survey(root).entries
    for problem in entries.values():
        if problem:
            raise InputError(problem)
    return list(entries)


def survey(root: Path, skip: Path | None = None) -> Survey:
    """Search like `find_inputs`, but record problems instead of raising them. The folder `skip` is not entered."""
    try:
        if not stat.S_ISDIR(root.stat().st_mode):
            return Survey({root: None})
    except (FileNotFoundError, ValueError):
        return Survey({root: f"There is no file or folder at {root}. Check the path."})
    except OSError as error:
        return Survey({root: _unreadable(root, error)})
    found = Survey()
    visited = {real_path(skip)} - {real_path(root)} if skip else set()
    pending = [root]
    while pending:
        folder = pending.pop()
        resolved = real_path(folder)
        if resolved not in visited:
            visited.add(resolved)
            pending += reversed(_survey_folder(folder, found))
    if not found.entries:
        problem = f"There is no video and no image under {root}. Check the path."
        return Survey({root: " ".join([problem, *describe_passed_over(found.passed_over)])})
    return found


def _survey_folder(folder: Path, found: Survey) -> list[Path]:
    """Add the files directly in `folder` to `found`, and return its subfolders."""
    try:
        paths = visible(folder)
    except OSError as error:
        found.entries[folder] = _unreadable(folder, error)
        return []
    subfolders, images = [], []
    has_video = False
    for path in paths:
        suffix = path.suffix.lower()
        problem = None
        try:
            mode = path.stat().st_mode
        except OSError as error:
            problem = _unreadable(path, error)
        else:
            if stat.S_ISDIR(mode):
                subfolders.append(path)
                continue
            if not stat.S_ISREG(mode):  # Opening a named pipe would block for ever.
                problem = f"{path} is not a plain file. Move it away, or name it as an input."
        if is_image(str(path)):
            images.append(path)
        elif suffix in VIDEO_SUFFIXES or suffix in IMAGE_SUFFIXES:
            found.entries[path] = problem
            has_video = True
        elif problem and _may_be_folder(path):
            found.entries[path] = problem
        elif suffix in _OTHER_MEDIA_SUFFIXES or (not problem and _has_media_signature(path)):
            found.passed_over.append(path)
    if has_video:
        found.photos_beside_videos += images
    elif images:
        found.entries[folder] = None
    return subfolders


def is_image(source: str) -> bool:
    """Return whether the input is a single image. An animation counts as a video, even with an image's suffix."""
    return has_image_suffix(source) and not (is_file(source) and is_animation(Path(source)))


def _has_media_signature(path: Path) -> bool:
    try:
        return bool(_MEDIA_SIGNATURE.match(read_signature(path)))
    except OSError:
        return False


def _may_be_folder(path: Path) -> bool:
    """A broken link without a suffix may point to a folder on a disk that is not mounted."""
    try:
        return stat.S_ISLNK(path.lstat().st_mode) and not path.suffix
    except OSError:
        return True


def _unreadable(path: Path, error: OSError) -> str:
    return f"{path} cannot be read ({error.strerror}). Check its permissions and links, or move it away."


def not_a_plain_file(image: Path | str) -> str:
    """Return the message for a pipe, device or broken link that has an image's suffix."""
    return f"{image} is not a plain file, or is a broken link. Replace or remove it."


def describe_other_media(folder: Path) -> list[str]:
    """Return warnings about the media files that are ignored when `folder` is read as a sequence of images."""
    found = Survey()
    _survey_folder(folder, found)
    videos = [path for path in found.entries if path != folder]
    return describe_passed_over(videos + found.passed_over)


def describe_passed_over(paths: Iterable[Path]) -> list[str]:
    """Return one warning for each folder, which names the files that were ignored there."""
    by_folder: dict[Path, list[str]] = {}
    for path in dict.fromkeys(paths):
        by_folder.setdefault(path.parent, []).append(path.name)
    warnings = []
    for folder, names in by_folder.items():
        listed = ", ".join(names[:_MAX_NAMES_IN_WARNING])
        if rest := names[_MAX_NAMES_IN_WARNING:]:
            suffixes = sorted({Path(name).suffix or "no suffix" for name in rest})
            listed += f" and {len(rest)} more ({', '.join(suffixes)})"
        warnings.append(f"Passed over in {folder}: {listed}. Name a file as an input to try it, or convert it first.")
    return warnings


def is_sequence(files: Sequence[Path], video_wanted: bool = False) -> bool:
    """Return whether these images are the frames of one video, rather than unrelated photos.

    Frames have one size and numbered names, have no camera metadata, and mostly look like their neighbours. With
    `video_wanted`, having one size is enough. Unreadable files are ignored here, and fail when they are processed.
    """
    readable, sizes = [], set()
    for path in filter(Path.is_file, files):
        with suppress(InputError, OSError):
            info = read_info(path)
            readable.append(path)
            sizes.add(info.size)
            looks_like_photo = info.from_camera or not re.search(r"\d", path.stem)
            if len(sizes) > 1 or (looks_like_photo and not video_wanted):
                return False
    if video_wanted or not readable:
        return True
    pair_count = len(readable) - 1
    cuts = []
    for index in np.linspace(0, pair_count - 1, min(pair_count, _COMPARED_PAIRS)).round().astype(int):
        with suppress(InputError, OSError):
            pair = [resize(read_still(path), _COMPARED_SIZE, _COMPARED_SIZE) for path in readable[index : index + 2]]
            cuts.append(is_cut(*pair))
    return sum(cuts) < len(cuts) / 2


def files_of(path: Path) -> list[Path]:
    """Return a folder's images in order, or the path itself if it is a file."""
    return list_images(path) if path.is_dir() else [path]


def stats_of(path: Path) -> list[tuple[str, os.stat_result]]:
    """Return the name and status of each file of an input.

    A single file gets an empty name, because renaming it changes nothing, whereas renaming frames may reorder them.
    """
    return [("" if file == path else file.name, file.stat()) for file in files_of(path)]


def listing_of(path: Path) -> Listing:
    """Return each file's name, size and modification time. `cp -a` preserves all three, and an edit does not."""
    return [(name, status.st_size, status.st_mtime_ns) for name, status in stats_of(path)]
