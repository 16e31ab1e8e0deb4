"""Planning a batch: find the inputs under the given paths, and give each one an output path of its own."""

import hashlib
import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...errors import InputError
from ...images import IMAGE_SUFFIXES, list_images
from ..reading.discovery import is_image, is_sequence, not_a_plain_file, survey
from ..reading.locations import display_name, is_file, is_folder, is_local, is_url, real_path, stem_of
from ..settings import Format, Settings

MAX_NAME_BYTES = 255  # This is the limit of nearly every file system.
TAG_LENGTHS = (8, 16, 64)  # A tag is the start of a hash of the input's path. It makes an output's name unique.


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
    tasks: list[Task]
    errors: dict[Task, str]  # These tasks cannot be done, for the given reasons.
    ignored: list[Path]  # These files look like media, but are of a kind that is not taken from a folder.


def plan_batch(inputs: Sequence[str], folder: Path, settings: Settings, is_done: Callable[[Task], bool]) -> BatchPlan:
    """List the tasks for `inputs`. A folder tree keeps its structure under the output `folder`.

    A folder of images becomes one task if they are a video's frames, or if `is_done` says that its output as a whole
    is up to date. Otherwise each image is a photo with a task of its own.
    """
    # `stems` and `photo_stems` map each input to its preferred output path, relative to `folder` and without a suffix.
    stems: dict[str, Path] = {}
    photo_stems: dict[str, Path] = {}
    unreadable: dict[str, str] = {}
    ignored: list[Path] = []
    for given in inputs:
        if not is_local(given):
            stems[given] = Path(stem_of(given))
            continue
        root = Path(given).absolute()
        if real_path(root) == real_path(folder):
            raise InputError(f"In {folder}, outputs could not be told from inputs. Choose another output folder.")
        found = survey(root, skip=folder)
        ignored += found.passed_over
        for path in found.photos_beside_videos:
            photo_stems.setdefault(_absolute(path), _relative_stem(path, root))
        for path, problem in found.entries.items():
            stems.setdefault(_absolute(path), _relative_stem(path, root))
            if problem:
                unreadable[_absolute(path)] = problem

    # Unreadable inputs are named separately. They get no output, so they must not force a tag on another input.
    failing = name_outputs({source: stems.pop(source) for source in unreadable}, folder, settings)
    for task in name_outputs(stems, folder, settings):
        if is_folder(task.source) and not is_done(task):
            photos = _photos_in(Path(task.source), settings)
            if photos:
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
    return BatchPlan(tasks + failing, errors, [path for path in ignored if _absolute(path) not in stems])


def _relative_stem(path: Path, root: Path) -> Path:
    parent = Path() if path == root else path.relative_to(root).parent
    return parent / stem_of(str(path))


def _photos_in(folder: Path, settings: Settings) -> list[Path]:
    """Return the folder's images, or an empty list if they are the frames of a video."""
    images = list_images(folder)
    video_wanted = settings.fps is not None or settings.format in ("mp4", "mov", "webm")
    return [] if is_sequence(images, video_wanted) else images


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
    """Give each input a unique output path. Inputs whose names would collide or be too long get a tag.

    Args:
        stems: Maps each input to its preferred output path, relative to `folder` and without a suffix.
        folder: The output folder.
        settings: They determine the format, and so the suffix.
        photos: The inputs that are single photos found in a folder. A photo never becomes a video. If it collides with
            another kind of input, only the photo gets a tag.
    """
    folder = real_path(folder)

    def make_task(source: str, tag_length: int = 0) -> Task:
        output_format = settings.format_for(is_image(source))
        if source in photos and output_format != "jsonl":
            output_format = "png"
        suffix = "" if output_format == "png" and not is_image(source) else f".{output_format}"
        preferred = folder / stems[source]
        return Task(source, preferred.with_name(_file_name(source, preferred.name, suffix, tag_length)), output_format)

    tasks = [make_task(source) for source in stems]
    for tag_length in TAG_LENGTHS:  # A tagged name can collide again, with another input that happens to have it.
        parents = {_collision_key(parent) for task in tasks for parent in task.output.parents}
        keys = {task.source: _collision_key(task.output) for task in tasks}
        counts = Counter(keys.values())
        counts_without_photos = Counter(key for source, key in keys.items() if source not in photos)
        for index, (source, key) in enumerate(keys.items()):
            count = counts[key] if source in photos else counts_without_photos[key]
            if count > 1 or key in parents:  # A folder of frames must not be a folder that holds other outputs.
                tasks[index] = make_task(source, tag_length)
    return tasks


def _file_name(source: str, stem: str, suffix: str, tag_length: int) -> str:
    """Join the stem, tag and suffix. A name that is too long is shortened, and always gets a tag."""
    if not tag_length and len(os.fsencode(stem + suffix)) > MAX_NAME_BYTES:
        tag_length = TAG_LENGTHS[0]
    ending = f"-{_tag(source)[:tag_length]}{suffix}" if tag_length else suffix
    while len(os.fsencode(stem + ending)) > MAX_NAME_BYTES:
        stem = stem[:-1]
    return stem + ending


def _tag(source: str) -> str:
    if is_url(source):  # A URL may contain a password. A slow hash makes it hard to guess that from the file name.
        return hashlib.scrypt(os.fsencode(source), salt=b"mam-run", n=2**14, r=8, p=1).hex()
    return short_hash(source)


def short_hash(text: str, length: int | None = None) -> str:
    """Return the first `length` hexadecimal digits of the text's SHA-256, or all of them."""
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:length]


def _collision_key(path: Path) -> str:
    """Some file systems ignore case and Unicode normalisation, so paths are compared without either."""
    return unicodedata.normalize("NFD", str(path)).casefold()
