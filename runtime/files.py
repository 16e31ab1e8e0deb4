"""Writing files so that a failure never leaves a broken one under the final name."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import InputError

StrPath = str | os.PathLike[str]


@contextmanager
def scratch_in(folder: Path, prefix: str = ".mam-") -> Iterator[Path]:
    """A hidden temporary folder inside `folder`, from where a rename is atomic."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=prefix, dir=folder))
    except OSError as error:
        raise InputError(f"Cannot write to the folder {folder} ({error.strerror}). Choose another.") from error
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path` if the block succeeds. Entering fails if `path` is unwritable."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give a file name.")
    with scratch_in(path.parent) as scratch:
        draft = scratch / path.name
        yield draft
        flush(draft)
        draft.replace(path)


def flush(path: Path) -> None:
    """Put a file on the disk, so that a power cut after its rename cannot leave it empty."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def cache_folder() -> Path:
    """Where timing caches, compiled kernels and activation ranges are kept. Deleting it only costs time."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mam-vsod"
