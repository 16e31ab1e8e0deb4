"""Each input's place in an output folder."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from .discovery import find_inputs, is_local, stem_of
from .job import is_image
from .settings import Settings


@dataclass(frozen=True)
class Task:
    """Paths are absolute, so that a task means the same on another machine."""

    source: str
    output: Path
    format: str

    @property
    def is_folder(self) -> bool:
        return self.format == "png" and not is_image(self.source)


def plan_tasks(inputs: Sequence[str], folder: Path, settings: Settings) -> list[Task]:
    """A tree keeps its shape under `folder`. Inputs that would share a name each get a tag from their own path."""
    places: dict[str, Path] = {}
    for given in inputs:
        if not is_local(given):
            places[given] = Path(stem_of(given))
            continue
        root = Path(given)
        if root.resolve() == folder.resolve():
            raise InputError(f"In {folder}, outputs could not be told from inputs. Choose another output folder.")
        try:
            found = find_inputs(root, skip=folder)
        except InputError:
            found = [root]  # It fails as a task of its own, and the rest go on.
        for path in found:
            within = Path() if path == root else path.relative_to(root).parent
            places.setdefault(
                str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name), within / stem_of(str(path))
            )

    def task(source: str, tag: str = "") -> Task:
        kind, place = settings.format_for(is_image(source)), folder.resolve() / places[source]
        suffix = "" if kind == "png" and not is_image(source) else f".{kind}"
        return Task(source, place.with_name(place.name + tag + suffix), kind)

    # Some file systems ignore case, and a folder of frames must not be where other outputs lie.
    plain = {source: task(source).output for source in places}
    uses = Counter(str(output).casefold() for output in plain.values())
    uses.update({str(parent).casefold() for output in plain.values() for parent in output.parents})
    return [
        task(source, f"-{short_hash(source)}" if uses[str(plain[source]).casefold()] > 1 else "") for source in places
    ]


def short_hash(text: str, length: int = 8) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:length]
