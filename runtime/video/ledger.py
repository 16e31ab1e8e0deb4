"""What each output in a folder was made from, so that a second run can tell done from stale."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import atomic, write_json
from ..images import list_images
from .discovery import is_local
from .naming import Task, short_hash
from .settings import Settings

FORMAT = 1


def _stamp(path: Path) -> list[int]:
    """The count, bytes and last change of a file, or of a folder's frames together."""
    stats = [file.stat() for file in (list_images(path) if path.is_dir() else [path])]
    return [len(stats), sum(stat.st_size for stat in stats), max((stat.st_mtime_ns for stat in stats), default=0)]


class Record:
    """A hidden file beside the outputs. It is written just before its output appears, and holds that output's stamp."""

    def __init__(self, task: Task, engine_digest: str, settings: Settings) -> None:
        self.output, self.key = task.output, short_hash(task.output.name, 16)
        self.path = task.output.parent / ".mam-run" / f"{self.key}.json"

        def stamp(name: str | None) -> list[int] | None:
            return _stamp(Path(name)) if name and is_local(name) and Path(name).exists() else None

        chosen = asdict(settings) | {
            "format": task.format,
            "background_file": stamp(settings.background),
            "hardware": None,
        }
        self._wanted: dict[str, Any] = {"engine": engine_digest, "settings": chosen, "input": stamp(task.source)}

    def write(self, draft: Path) -> None:
        with atomic(self.path) as file:
            write_json(file, {"format": FORMAT, **self._wanted, "output": _stamp(draft)})

    def staleness(self) -> str | None:
        """Why the existing output is not the one wanted, or None if it is."""
        try:
            stored = json.loads(self.path.read_bytes())
        except (OSError, ValueError):
            return "there is no record of how it was made"
        if stored["format"] > FORMAT:
            raise InputError(f"{self.path} is from a later release. Upgrade mam-vsod.")
        if stored["output"] != _stamp(self.output):
            return "it has changed since it was made"
        reasons = {
            "engine": "it was made with another engine",
            "settings": "it was made with other settings",
            "input": "it was made from another input",
        }
        return next(
            (reason for key, reason in reasons.items() if stored[key] != self._wanted[key] or not stored[key]), None
        )
