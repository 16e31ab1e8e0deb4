"""Each input's place in an output folder."""

import hashlib
import os
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..reading.locations import display_name, is_image, is_url, real_path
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


def name_outputs(
    places: Mapping[str, Path], folder: Path, settings: Settings, photos: Collection[str] = ()
) -> list[Task]:
    """`places` has each source's wish for a path in `folder`, without a suffix.

    Sources that would share a name, and those whose name is too long, each get a tag that is made from their own path.
    `photos` were found in folders. Each gives a picture and never a video, and leaves a shared name to another source.
    """
    folder = real_path(folder)

    def task(source: str, tag_length: int) -> Task:
        kind, place = settings.format_for(is_image(source)), folder / places[source]
        kind = "png" if source in photos and kind != "jsonl" else kind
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
        above = {_as_disks_compare(parent) for each in tasks for parent in each.output.parents}
        names = [_as_disks_compare(each.output) for each in tasks]
        uses = Counter(names)
        uses_without_photos = Counter(
            name for name, each in zip(names, tasks, strict=True) if each.source not in photos
        )
        tasks = [
            task(each.source, tag_length)
            if name in above or (uses if each.source in photos else uses_without_photos)[name] > 1
            else each
            for name, each in zip(names, tasks, strict=True)
        ]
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
