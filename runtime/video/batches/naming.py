"""Each input's place in an output folder."""

import hashlib
import os
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...errors import InputError
from ...images import IMAGE_SUFFIXES
from ..reading.discovery import survey
from ..reading.locations import display_name, is_folder, is_image, is_local, is_url, real_path, stem_of
from ..settings import Format, Settings

LONGEST_NAME = 255  # Bytes, on nearly every file system.


@dataclass(frozen=True)
class Task:
    """Paths are absolute, so that a task means the same on another machine."""

    source: str = field(repr=False)  # It may be a URL with a password.
    output: Path
    format: Format

    @property
    def name(self) -> str:
        """The source as it may be shown."""
        return display_name(self.source)

    @property
    def is_folder(self) -> bool:
        return self.format == "png" and not is_image(self.source)


@dataclass(frozen=True)
class Plan:
    """`problems` says why some of the tasks cannot be done. `unused_photos` lie beside videos and are no input."""

    tasks: list[Task]
    problems: dict[Task, str]
    unused_photos: list[Path]


def plan_tasks(inputs: Sequence[str], folder: Path, settings: Settings) -> Plan:
    """A tree keeps its shape under `folder`."""
    places: dict[str, Path] = {}
    unreadable: dict[str, str] = {}
    photos: list[Path] = []
    for given in inputs:
        if not is_local(given):
            places[given] = Path(stem_of(given))
            continue
        root = Path(given).absolute()
        if real_path(root) == real_path(folder):
            raise InputError(f"In {folder}, outputs could not be told from inputs. Choose another output folder.")
        found = survey(root, skip=folder)
        photos += found.photos_beside_videos
        for path, problem in found.entries.items():
            source, within = _absolute(path), Path() if path == root else path.relative_to(root).parent
            places.setdefault(source, within / stem_of(str(path)))
            if problem:
                unreadable[source] = problem
    # What cannot be read gets no output, so it must not push another input off its plain name.
    tasks = name_outputs({source: places[source] for source in places if source not in unreadable}, folder, settings)
    problems = _clashes_with_inputs(tasks)
    for task in name_outputs({source: places[source] for source in unreadable}, folder, settings):
        problems[task] = unreadable[task.source]
        tasks.append(task)
    unused = [photo for photo in dict.fromkeys(photos) if _absolute(photo) not in places]
    return Plan(tasks, problems, unused)


def name_outputs(places: Mapping[str, Path], folder: Path, settings: Settings) -> list[Task]:
    """`places` has each source's wish for a path in `folder`, without a suffix.

    Sources that would share a name, and those whose name is too long, each get a tag that is made from their own path.
    """
    folder = real_path(folder)

    def task(source: str, tag_length: int) -> Task:
        kind, place = settings.format_for(is_image(source)), folder / places[source]
        suffix = "" if kind == "png" and not is_image(source) else f".{kind}"
        if not tag_length and len(os.fsencode(place.name + suffix)) > LONGEST_NAME:
            tag_length = 8
        stem, ending = place.name, (f"-{_tag(source)[:tag_length]}" if tag_length else "") + suffix
        while len(os.fsencode(stem + ending)) > LONGEST_NAME:
            stem = stem[:-1]
        return Task(source, place.with_name(stem + ending), kind)

    tasks = [task(source, 0) for source in places]
    for tag_length in (8, 16, 64):  # A tagged name may be another input's own.
        # A folder of frames must not be where other outputs lie.
        uses = Counter(_as_disks_compare(each.output) for each in tasks)
        uses.update({_as_disks_compare(parent) for each in tasks for parent in each.output.parents})
        tasks = [task(each.source, tag_length) if uses[_as_disks_compare(each.output)] > 1 else each for each in tasks]
    return tasks


def short_hash(text: str, length: int) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:length]


def _tag(source: str) -> str:
    if is_url(source):  # A slow hash, so that a file's name is of little use for trying out passwords.
        return hashlib.scrypt(os.fsencode(source), salt=b"mam-run", n=2**14, r=8, p=1).hex()
    return short_hash(source, 64)


def _as_disks_compare(path: Path) -> str:
    """Some file systems ignore case, and how an accent is encoded."""
    return unicodedata.normalize("NFD", str(path)).casefold()


def _absolute(path: Path) -> str:
    """A link to a file keeps its own name."""
    return str(real_path(path) if is_folder(str(path)) else real_path(path.parent) / path.name)


def _clashes_with_inputs(tasks: Sequence[Task]) -> dict[Task, str]:
    """No output may take the place of any input or of a folder above one, nor become a frame of one."""
    sources = {real_path(task.source) for task in tasks if is_local(task.source)}
    taken = {path for source in sources for path in (source, *source.parents)}
    return {
        task: f"Writing {task.output} would replace an input, or add to one. Choose another output folder."
        for task in tasks
        if (output := real_path(task.output)) in taken or (output.parent in sources and output.suffix in IMAGE_SUFFIXES)
    }
