"""What each output in a folder was made from, so that a second run can tell done from stale."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...errors import InputError
from ...files import atomic, claim, write_json
from ..reading.locations import is_file, is_folder, is_playlist
from ..reading.stamps import files_of, listing_of, stats_of
from ..settings import Settings
from .naming import Task, short_hash

FORMAT = 2
FOLDER = ".mam-run"

_OTHER_INPUT = "it was made from another input"


class Record:
    """A hidden file beside the outputs. It is written just before its output appears, and holds that output's stamp.

    An input is known by three digests: its `listing` of names, sizes and times, its `content`, and its `inodes`, which
    any rename, rewrite or copy changes. The content is read again only if the inodes alone differ.
    """

    def __init__(self, task: Task, engine_digest: str, settings: Settings) -> None:
        self._task, self._engine = task, engine_digest
        self.path = task.output.parent / FOLDER / f"{short_hash(task.output.name, 16)}.json"
        self._input = None if is_playlist(task.source) else _on_disk(task.source)
        self._settings = _what_shapes_the_output(settings) | {"format": task.format}

    def stamp_input(self) -> dict[str, str] | None:
        """Taken before the input is read, so that any later change makes the output stale."""
        if self._input is None:
            return None
        return {"listing": _listing(self._input), "inodes": _inodes(self._input), "content": _content(self._input)}

    def write(self, input_stamp: dict[str, str] | None, output: Path) -> None:
        self._write(self._settings, input_stamp, output)

    def _write(self, settings: dict[str, Any], input_stamp: dict[str, str] | None, output: Path) -> None:
        made_from = {"engine": self._engine, "settings": settings, "input": input_stamp}
        with atomic(self.path) as file:
            write_json(file, {"format": FORMAT, **made_from, "output": _listing(output)})

    def staleness(self) -> str | None:
        """Why the existing output is not the one wanted, or None if it is."""
        if (stored := self._read()) is None:
            return "there is no record of how it was made"
        is_first_format = stored["format"] == 1
        if stored["output"] != (_totals if is_first_format else _listing)(self._task.output):
            return "it has changed since it was made"
        if stored["engine"] != self._engine:
            return "it was made with another engine"
        # A record from before refinement does not say `raw`. Its output is finished work, with or without --raw.
        if {"raw": self._settings["raw"]} | _given(stored["settings"]) != self._settings:
            return "it was made with other settings"
        if self._input is None:
            return "a camera, URL or playlist cannot be compared with what it gave before"
        if is_first_format:
            if stored["input"] != _totals(self._input) or not self._frames_have_their_names(self._input):
                return _OTHER_INPUT
            self._renew(stored, self.stamp_input())
            return None
        then = stored["input"]
        if not isinstance(then, dict) or then.get("listing") != _listing(self._input):
            return _OTHER_INPUT
        if then.get("inodes") != _inodes(self._input):
            now = self.stamp_input()
            if not now or now["content"] != then.get("content"):
                return _OTHER_INPUT
            self._renew(stored, now)
        return None

    def _read(self) -> dict[str, Any] | None:
        try:
            stored = json.loads(self.path.read_bytes())
        except (OSError, ValueError, RecursionError):
            return None
        if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
            return None
        if stored["format"] > FORMAT:
            raise InputError(f"{self.path} is from a later release. Upgrade mam-vsod.")
        is_whole = {"engine", "input", "output"} <= stored.keys() and isinstance(stored.get("settings"), dict)
        return stored if is_whole else None

    def _frames_have_their_names(self, source: Path) -> bool:
        """Format 1 holds no names, but a folder of PNG frames that was made from a folder does."""
        if not (source.is_dir() and self._task.is_folder):
            return True
        return {file.stem for file in files_of(source)} == {file.stem for file in files_of(self._task.output)}

    def _renew(self, stored: dict[str, Any], input_stamp: dict[str, str] | None) -> None:
        """Spare the next run the reading of the input. The folder may be read-only, or in use by another run."""
        with suppress(OSError, InputError), claim(self._task.output):
            if self._read() == stored:
                self._write(stored["settings"], input_stamp, self._task.output)


def _what_shapes_the_output(settings: Settings) -> dict[str, Any]:
    """Settings that give the same output are described alike, such as the aspects 9:16 and 18:32."""
    background = _on_disk(settings.background)
    described = {
        "mode": settings.mode,
        "background": settings.background,
        "background_file": background and _totals(background),
        "fps": settings.fps,
        "raw": settings.raw or settings.mode in ("boxes", "motion"),
        "blur": None if settings.blur == 1 else settings.blur,
        "aspect": str(settings.aspect_ratio) if settings.mode == "crop" else None,
        "start": settings.start or None,
        "duration": settings.duration,
    }
    return _given(described)


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    """An option that was not given is as one that did not exist yet."""
    return {name: value for name, value in settings.items() if value is not None}


def _on_disk(name: str | None) -> Path | None:
    """A plain file or a folder. What a pipe gives cannot be read twice."""
    return Path(name) if name and (is_file(name) or is_folder(name)) else None


def _totals(path: Path) -> list[int]:
    """The count, bytes and last change of a file, or of a folder's frames together."""
    listing = listing_of(path)
    return [len(listing), sum(size for _, size, _ in listing), max((time for *_, time in listing), default=0)]


def _listing(path: Path) -> str:
    return short_hash(json.dumps(listing_of(path)), 64)


def _inodes(path: Path) -> str:
    return short_hash(json.dumps([(stat.st_ino, stat.st_ctime_ns) for _, stat in stats_of(path)]), 64)


def _content(path: Path) -> str:
    digest = hashlib.sha256()
    for name in filter(Path.is_file, files_of(path)):
        with name.open("rb") as file:
            while block := file.read(2**20):
                digest.update(block)
    return digest.hexdigest()
