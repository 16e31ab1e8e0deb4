"""Manifests record what each output was made from, so that a later run can tell whether it is up to date."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from ...errors import InputError
from ...files import atomic, claim, write_json
from ...migrations import migrate_manifest
from ..reading.discovery import files_of, listing_of, manifest_path, stats_of
from ..reading.locations import is_file, is_folder, is_playlist
from ..settings import DEFAULT_FPS, Settings
from .planning import Task, short_hash

FORMAT = 2

_READ_BLOCK_BYTES = 2**20

Totals = list[int]  # The number of files, their total size, and their latest modification time.


class Fingerprint(msgspec.Struct):
    """Three checksums of an input. The slow one, `content`, is compared only if `inodes` alone differs."""

    listing: str  # It covers the files' names, sizes and modification times.
    inodes: str  # It covers the inode numbers and change times, so any rename, rewrite or copy alters it.
    content: str


class _Versioned(msgspec.Struct):
    format: int


class _Record(_Versioned):
    """The contents of a manifest file. Only a record that was migrated from format 1 has `Totals`."""

    engine: str  # The checksum of the engine file.
    settings: dict[str, Any]
    input: Fingerprint | Totals | None  # None for an input that cannot be read twice, such as a camera.
    output: str | Totals  # The checksum of the output's listing.


class Manifest:
    """The manifest of one task: a JSON file in a hidden folder beside the output."""

    def __init__(self, task: Task, engine_checksum: str, settings: Settings) -> None:
        self.path = manifest_path(task.output)
        self._task = task
        self._engine_checksum = engine_checksum
        self._settings = _normalised_settings(settings) | {"format": task.format}
        self._input = None if is_playlist(task.source) else _path_on_disk(task.source)

    def fingerprint_input(self) -> Fingerprint | None:
        """Return the input's checksums. Call this before processing, so that a change meanwhile is noticed later."""
        if self._input is None:
            return None
        return Fingerprint(_listing_checksum(self._input), _inode_checksum(self._input), _content_checksum(self._input))

    def write(self, fingerprint: Fingerprint | None, output: Path) -> None:
        """Record the input's `fingerprint` and the finished `output`, which may still have its temporary name."""
        record = _Record(FORMAT, self._engine_checksum, self._settings, fingerprint, _listing_checksum(output))
        with atomic(self.path) as temporary:
            write_json(temporary, msgspec.to_builtins(record))

    def stale_reason(self) -> str | None:
        """Return why the existing output is out of date, or None if it is up to date."""
        record = self._read()
        if record is None:
            return "there is no record of how it was made"
        describe_output = _listing_checksum if isinstance(record.output, str) else _totals
        if record.output != describe_output(self._task.output):
            return "it has changed since it was made"
        if record.engine != self._engine_checksum:
            return "it was made with another engine"
        if {"fps": DEFAULT_FPS} | record.settings != {"fps": DEFAULT_FPS} | self._settings:
            return "it was made with other settings"
        if self._input is None:
            return "a camera, URL or playlist cannot be compared with what it gave before"
        if not self._input_is_unchanged(self._input, record):
            return "it was made from another input"
        return None

    def _input_is_unchanged(self, source: Path, record: _Record) -> bool:
        stored = record.input
        if isinstance(stored, Fingerprint):
            if stored.listing != _listing_checksum(source):
                return False
            if stored.inodes == _inode_checksum(source):
                return True
        elif stored != _totals(source) or not self._frame_names_match(source):
            return False
        current = self.fingerprint_input()
        if isinstance(stored, Fingerprint) and current and current.content != stored.content:
            return False
        # Store the current fingerprint, so that the next run need not read the input again. It does no harm if that
        # fails because the folder is read-only or another run has locked the output.
        with suppress(OSError, InputError), claim(self._task.output):
            if self._read() == record:
                self.write(current, self._task.output)
        return True

    def _frame_names_match(self, source: Path) -> bool:
        """Return whether PNG outputs still have their input frames' names. `Totals` do not reveal a renamed frame."""
        if not (source.is_dir() and self._task.is_folder):
            return True
        return {file.stem for file in files_of(source)} == {file.stem for file in files_of(self._task.output)}

    def _read(self) -> _Record | None:
        """Return the stored record, or None if the manifest is missing or damaged."""
        try:
            # msgspec's JSON parser would refuse the name of a background file that is not valid UTF-8.
            stored = json.loads(self.path.read_bytes())
            if msgspec.convert(stored, _Versioned).format <= FORMAT:
                return msgspec.convert(migrate_manifest(stored), _Record)
        except (OSError, ValueError, RecursionError, msgspec.ValidationError):
            return None
        raise InputError(f"{self.path} is from a later release. Upgrade mam-vsod.")


def _normalised_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings in a form in which equivalent values, such as the aspects 9:16 and 18:32, are equal."""
    background_file = _path_on_disk(settings.background)
    values = {
        "mode": settings.mode,
        "background": settings.background,
        "background_file": background_file and _totals(background_file),
        "fps": settings.fps,
        "raw": settings.raw or settings.mode in ("boxes", "motion"),
        "blur": None if settings.blur == 1 else settings.blur,
        "aspect": str(settings.aspect_ratio) if settings.mode == "crop" else None,
        "start": settings.start or None,
        "duration": settings.duration,
    }
    # Drop None values, so that adding an option does not make old manifests stale.
    return {name: value for name, value in values.items() if value is not None}


def _path_on_disk(name: str | None) -> Path | None:
    """Return the path of a regular file or a folder, or None for an input such as a pipe."""
    return Path(name) if name and (is_file(name) or is_folder(name)) else None


def _totals(path: Path) -> Totals:
    listing = listing_of(path)
    total_size = sum(size for _, size, _ in listing)
    latest_change = max((modified for _, _, modified in listing), default=0)
    return [len(listing), total_size, latest_change]


def _listing_checksum(path: Path) -> str:
    return short_hash(json.dumps(listing_of(path)))


def _inode_checksum(path: Path) -> str:
    return short_hash(json.dumps([(stat.st_ino, stat.st_ctime_ns) for _, stat in stats_of(path)]))


def _content_checksum(path: Path) -> str:
    checksum = hashlib.sha256()
    for name in filter(Path.is_file, files_of(path)):
        with name.open("rb") as file:
            while block := file.read(_READ_BLOCK_BYTES):
                checksum.update(block)
    return checksum.hexdigest()
