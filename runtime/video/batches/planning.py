"""Planning a batch: find the inputs under the given paths, and assign each one a unique output path."""

import hashlib
import os
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...errors import InputError
from ...images import IMAGE_SUFFIXES
from ..reading.discovery import have_one_size, is_batch_output, is_image, not_a_plain_file, search_tree
from ..reading.locations import display_name, is_file, is_folder, is_local, is_url, real_path, stem_of, url_hash
from ..settings import Format, Settings

MAX_NAME_BYTES = 255  # This is the limit of nearly every file system.
# To make an output's name unique, a hash of the input's path is appended, as in a-3f9c01d2.mp4. These numbers of
# hexadecimal digits are tried in turn.
HASH_LENGTHS = (8, 16, 64)


@dataclass(frozen=True)
class Task:
    """One input and its output. The paths are absolute, so that they mean the same on another machine."""

    source: str = field(repr=False)  # It is left out of the repr because it may be a URL with a password.
    output: Path
    format: Format

    @property
    def name(self) -> str:
        """The source without any password, for use in messages."""
        return display_name(self.source)

    @property
    def is_folder(self) -> bool:
        """Whether the output is a folder of PNG frames."""
        return self.format == "png" and not is_image(self.source)


@dataclass(frozen=True)
class BatchPlan:
    """What a batch will do, and what it leaves out.

    Attributes:
        tasks: One task for each input.
        errors: Maps each task that is already known to fail to its error message.
        earlier_videos: The tasks whose input is a folder of images that an earlier run read as a video, although this
            run does not ask for one. Their outputs are checked, but never written.
        unsupported: Files in the input folders that look like media, but are not a supported video or image.
        earlier_outputs: Files and folders in the input folders that another batch wrote.
    """

    tasks: list[Task]
    errors: dict[Task, str]
    earlier_videos: set[Task]
    unsupported: list[Path]
    earlier_outputs: list[Path]


def plan_batch(inputs: Sequence[str], folder: Path, settings: Settings) -> BatchPlan:
    """List the tasks for `inputs`. A folder tree keeps its structure under the output `folder`.

    Each image is a photo with a separate task. But if the settings ask for a video, a folder that contains images of
    one size and no video file is a single task.
    """
    # `stems` and `photo_stems` map each input to its preferred output path, relative to `folder` and without a suffix.
    stems: dict[str, Path] = {}
    photo_stems: dict[str, Path] = {}
    image_folders: dict[str, list[Path]] = {}
    unreadable: dict[str, str] = {}
    unsupported: list[Path] = []
    earlier_outputs: list[Path] = []
    for given in inputs:
        if not is_local(given):
            stems[given] = Path(stem_of(given))
            continue
        root = Path(given).absolute()
        if real_path(root) == real_path(folder):
            raise InputError(f"In {folder}, outputs could not be told from inputs. Choose another output folder.")
        found = search_tree(root, skip=folder)
        unsupported += found.unsupported
        earlier_outputs += found.earlier_outputs
        for image_folder, images in found.images.items():
            if image_folder in found.inputs:
                image_folders[_absolute(image_folder)] = images
            else:  # Images beside a video are always photos.
                for path in images:
                    photo_stems.setdefault(_absolute(path), _relative_stem(path, root))
        for path, problem in found.inputs.items():
            stems.setdefault(_absolute(path), _relative_stem(path, root))
            if problem:
                unreadable[_absolute(path)] = problem

    # Unreadable inputs write nothing, so they are kept out of the search for collisions between output names.
    failing = name_outputs({source: stems.pop(source) for source in unreadable}, folder, settings)
    earlier_videos = set()  # An existing video made from a folder must not be silently redone as photos.
    for task in name_outputs(stems, folder, settings):
        photos = image_folders.get(task.source)
        if not photos:
            continue
        if is_batch_output(task.output):
            if not settings.video_fps:
                earlier_videos.add(task.source)
        elif not (settings.video_fps and have_one_size(photos)):
            parent = stems.pop(task.source)
            photo_stems |= {_absolute(path): parent / stem_of(str(path)) for path in photos}
    photo_stems = {source: stem for source, stem in photo_stems.items() if source not in stems}
    for source in list(photo_stems):
        if not is_file(source):  # It may be a named pipe, and opening that would block for ever.
            unreadable[source] = not_a_plain_file(source)
            failing += name_outputs({source: photo_stems.pop(source)}, folder, settings)

    tasks = name_outputs(stems | photo_stems, folder, settings, photo_stems)
    errors = _conflicts_with_inputs(tasks, {Path(source).parent for source in photo_stems})
    errors |= {task: unreadable[task.source] for task in failing}
    sources = {task.source for task in tasks}  # A file that a search left out may also have been named as an input.
    return BatchPlan(
        tasks + failing,
        errors,
        earlier_videos={task for task in tasks if task.source in earlier_videos},
        unsupported=[path for path in dict.fromkeys(unsupported) if _absolute(path) not in sources],
        earlier_outputs=[path for path in dict.fromkeys(earlier_outputs) if _absolute(path) not in sources],
    )


def _relative_stem(path: Path, root: Path) -> Path:
    parent = Path() if path == root else path.relative_to(root).parent
    return parent / stem_of(str(path))


def _absolute(path: Path) -> str:
    """Resolve the links in a path, except that a link to a file keeps its own name."""
    return str(real_path(path) if is_folder(str(path)) else real_path(path.parent) / path.name)


def _conflicts_with_inputs(tasks: Sequence[Task], photo_folders: set[Path]) -> dict[Task, str]:
    """Find the outputs that would replace an input or a folder above one, or add an image to an input folder."""
    sources = {real_path(task.source) for task in tasks if is_local(task.source)} | photo_folders
    protected = {path for source in sources for path in (source, *source.parents)}
    errors = {}
    for task in tasks:
        output = real_path(task.output)
        if output in protected or (output.parent in sources and output.suffix in IMAGE_SUFFIXES):
            errors[task] = f"Writing {task.output} would replace an input, or add to one. Choose another output folder."
    return errors


def name_outputs(
    stems: Mapping[str, Path], folder: Path, settings: Settings, photos: Collection[str] = ()
) -> list[Task]:
    """Return a task with a unique output path for each input. A name that collides or is too long gets a hash.

    Args:
        stems: Maps each input to its preferred output path, relative to `folder` and without a suffix.
        folder: The output folder.
        settings: The settings, which determine each output's format and suffix.
        photos: The inputs that are single photos found in a folder. A photo never becomes a video. If it collides with
            another kind of input, only the photo's name gets a hash.
    """
    folder = real_path(folder)

    def make_task(source: str, hash_length: int = 0) -> Task:
        output_format = settings.format_for(is_image(source))
        if source in photos and output_format != "jsonl":
            output_format = "png"
        suffix = "" if output_format == "png" and not is_image(source) else f".{output_format}"
        preferred = folder / stems[source]
        return Task(source, preferred.with_name(_file_name(source, preferred.name, suffix, hash_length)), output_format)

    tasks = [make_task(source) for source in stems]
    for hash_length in HASH_LENGTHS:  # A name with a hash may still equal another input's name.
        parents = {_collision_key(parent) for task in tasks for parent in task.output.parents}
        keys = {task.source: _collision_key(task.output) for task in tasks}
        counts = Counter(keys.values())
        counts_without_photos = Counter(key for source, key in keys.items() if source not in photos)
        for index, (source, key) in enumerate(keys.items()):
            count = counts[key] if source in photos else counts_without_photos[key]
            # An output also collides with a folder that other outputs go into, since writing it would replace them.
            if count > 1 or key in parents:
                tasks[index] = make_task(source, hash_length)
    return tasks


def _file_name(source: str, stem: str, suffix: str, hash_length: int) -> str:
    """Join the stem, the source's hash and the suffix. A name that is too long is shortened, and always gets a hash."""
    if not hash_length and len(os.fsencode(stem + suffix)) > MAX_NAME_BYTES:
        hash_length = HASH_LENGTHS[0]
    ending = f"-{_hash_source(source)[:hash_length]}{suffix}" if hash_length else suffix
    while len(os.fsencode(stem + ending)) > MAX_NAME_BYTES:
        stem = stem[:-1]
    return stem + ending


def _hash_source(source: str) -> str:
    return url_hash(source) if is_url(source) else short_hash(source)


def short_hash(text: str, length: int | None = None) -> str:
    """Return the first `length` hexadecimal digits of the text's SHA-256, or all of them."""
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:length]


def _collision_key(path: Path) -> str:
    """Return the path without differences of case or Unicode normalisation, which some file systems ignore."""
    return unicodedata.normalize("NFD", str(path)).casefold()
