"""Finding the inputs in a folder tree, and listing an input's files so that a change can be noticed."""

import hashlib
import logging
import os
import re
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ...errors import InputError
from ...images import IMAGE_SUFFIXES, RAW_SUFFIXES, list_images, visible
from .images import is_animation, read_info, read_signature
from .locations import PLAYLIST_SUFFIXES, VIDEO_SUFFIXES, has_image_suffix, is_file, is_folder, real_path

MANIFEST_FOLDER = ".mam-run"  # In this hidden folder, a batch records how it made each output beside it.

_OTHER_MEDIA_SUFFIXES = (
    RAW_SUFFIXES
    | PLAYLIST_SUFFIXES
    | frozenset(
        ".360 .aac .aif .aiff .ari .braw .cin .crm .dav .dcm .dds .eps .flac .hdr .heics .ico .insp .insv .jxl .jxr "
        ".lrv .m4a .m4s .mka .mp3 .oga .ogg .opus .pfm .psb .r3d .svg .swf .wav .wma .xcf".split()
    )
)
# This matches the first bytes of JPEG, PNG, GIF, TIFF, Matroska, AVI, WebP, FLV, MPEG, Ogg, ASF, MP4 and HEIF.
_MEDIA_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|II\*\0|MM\0\*|\x1aE\xdf\xa3|RIFF|FLV\x01|\0\0\x01\xba|OggS|0&\xb2u|....ftyp", re.DOTALL
)
_MAX_NAMES_IN_WARNING = 20

Listing = list[tuple[str, int, int]]  # Each file's name, size in bytes, and modification time in nanoseconds.


@dataclass
class TreeContents:
    """What a search of a folder tree found.

    Attributes:
        inputs: The videos, and the folders that contain images but no video, in natural order. Each maps to None, or
            to an error message if it cannot be read.
        images: Maps each folder that contains images to those images, whether or not it also contains a video.
        unsupported: Files that look like media, but have no suffix of a supported video or image. Examples are audio,
            playlists and cameras' raw files.
        earlier_outputs: The files and folders that a batch wrote. They are in none of the other attributes.
    """

    inputs: dict[Path, str | None] = field(default_factory=dict)
    images: dict[Path, list[Path]] = field(default_factory=dict)
    unsupported: list[Path] = field(default_factory=list)
    earlier_outputs: list[Path] = field(default_factory=list)


def find_inputs(root: Path) -> list[Path]:
    """List the inputs at a path, and raise an InputError if there is none or if one cannot be read.

    Args:
        root: A file, which is then the only input, or a folder. In a folder tree, the inputs are every video and every
            folder that contains images but no video. Outputs of `mam-run` batches are left out, with a warning.
    """
    found = search_tree(root)
    for problem in found.inputs.values():
        if problem:
            raise InputError(problem)
    for warning in describe_earlier_outputs(found.earlier_outputs):
        logging.getLogger(__name__).warning(warning)
    return list(found.inputs)


def search_tree(root: Path, skip: Path | None = None) -> TreeContents:
    """Search like `find_inputs`, but record problems instead of raising them. The file or folder `skip` is left out.

    Outputs of batches count as inputs only if the user asks for them, by naming an output folder with nothing else.
    """
    try:
        if not stat.S_ISDIR(root.stat().st_mode):
            return TreeContents({root: None})
    except (FileNotFoundError, ValueError):
        return TreeContents({root: f"There is no file or folder at {root}. Check the path."})
    except OSError as error:
        return TreeContents({root: _unreadable(root, error)})
    found = _search_folders(root, skip, take_outputs=False)
    if found.earlier_outputs and not found.inputs and _is_within_output_folder(root):
        found = _search_folders(root, skip, take_outputs=True)
    if not found.inputs:
        notes = describe_unsupported(found.unsupported) + describe_earlier_outputs(found.earlier_outputs)
        found.inputs[root] = " ".join([f"There is no video and no image under {root}. Check the path.", *notes])
    return found


def _search_folders(root: Path, skip: Path | None, take_outputs: bool) -> TreeContents:
    found = TreeContents()
    skip = skip and real_path(skip)
    visited = {skip} - {real_path(root)}
    pending = [root]
    while pending:
        folder = pending.pop()
        resolved = real_path(folder)
        if resolved in visited:
            continue
        visited.add(resolved)
        try:
            paths = visible(folder)
        except OSError as error:
            found.inputs[folder] = _unreadable(folder, error)
            continue
        if skip and skip.parent == resolved:
            paths = [path for path in paths if path.name != skip.name]
        if not take_outputs and is_folder(str(folder / MANIFEST_FOLDER)):
            outputs = dict.fromkeys(filter(is_batch_output, paths))
            found.earlier_outputs += outputs
            paths = [path for path in paths if path not in outputs]
        pending += reversed(_classify(folder, paths, found))
    return found


def _classify(folder: Path, paths: Iterable[Path], found: TreeContents) -> list[Path]:
    """Add the files among `paths`, which are in `folder`, to `found`. Return the subfolders among them."""
    subfolders = []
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
            found.images.setdefault(folder, []).append(path)
        elif suffix in VIDEO_SUFFIXES or suffix in IMAGE_SUFFIXES:
            found.inputs[path] = problem
            has_video = True
        elif problem and _may_be_folder(path):
            found.inputs[path] = problem
        elif suffix in _OTHER_MEDIA_SUFFIXES or (not problem and _has_media_signature(path)):
            found.unsupported.append(path)
    if folder in found.images and not has_video:
        found.inputs[folder] = None
    return subfolders


def manifest_path(output: Path) -> Path:
    """Return the path of the file in which a batch records how it made `output`."""
    return output.parent / MANIFEST_FOLDER / f"{hashlib.sha256(os.fsencode(output.name)).hexdigest()[:16]}.json"


def is_batch_output(path: Path) -> bool:
    """Return whether a batch wrote this file or folder of frames from one input."""
    # A manifest outlives a deleted output. A folder that has manifests inside it was made later, for separate outputs.
    return is_file(str(manifest_path(path))) and os.path.lexists(path) and not is_folder(str(path / MANIFEST_FOLDER))


def _is_within_output_folder(folder: Path) -> bool:
    folder = real_path(folder)
    return any(is_folder(str(path / MANIFEST_FOLDER)) for path in (folder, *folder.parents))


def is_image(source: str) -> bool:
    """Return whether the input is a single image. An animation counts as a video, even with an image's suffix."""
    return has_image_suffix(source) and not (is_file(source) and is_animation(Path(source)))


def _has_media_signature(path: Path) -> bool:
    try:
        return bool(_MEDIA_SIGNATURE.match(read_signature(path)))
    except OSError:
        return False


def _may_be_folder(path: Path) -> bool:
    """Return whether an unreadable path may be a folder, such as a link without a suffix to an unmounted disk."""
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
    found = TreeContents()
    _classify(folder, visible(folder), found)
    videos = [path for path in found.inputs if path != folder]
    return describe_unsupported(videos + found.unsupported)


def describe_earlier_outputs(paths: Sequence[Path]) -> list[str]:
    """Return a warning that these outputs of earlier batches were not taken as inputs, or none if there are none."""
    if not paths:
        return []
    others = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
    return [f"Left out what mam-run wrote earlier: {paths[0]}{others}. Name an output as an input to process it."]


def describe_unsupported(paths: Iterable[Path]) -> list[str]:
    """Return one warning for each folder, which names the media files that were not processed there."""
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


def have_one_size(images: Iterable[Path]) -> bool:
    """Return whether the images fit into one video. Unreadable files are ignored here, and fail when processed."""
    sizes = set()
    for path in filter(Path.is_file, images):
        with suppress(InputError, OSError):
            sizes.add(read_info(path).size)
        if len(sizes) > 1:
            return False
    return True


def files_of(path: Path) -> list[Path]:
    """Return a folder's images in order, or the path itself if it is a file."""
    return list_images(path) if path.is_dir() else [path]


def stats_of(path: Path) -> list[tuple[str, os.stat_result]]:
    """Return the name and status of each file of an input.

    A single file gets an empty name, because renaming it changes nothing, whereas renaming frames may reorder them.
    """
    return [("" if file == path else file.name, file.stat()) for file in files_of(path)]


def listing_of(path: Path) -> Listing:
    """Return each file's name, size and modification time. These survive `cp -a`, but not an edit."""
    return [(name, status.st_size, status.st_mtime_ns) for name, status in stats_of(path)]
