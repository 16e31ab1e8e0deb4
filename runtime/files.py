"""Safe file writing: a failure never leaves a partial file under the final name, and two runs never write one file.

Both guarantees rely on file locks, which the operating system releases when a process dies.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import InputError

if TYPE_CHECKING:
    from filelock import BaseFileLock

StrPath = str | os.PathLike[str]

STANDARD_STREAM = "-"  # As a file name, this means standard input or standard output.

_SCRATCH_PREFIX = ".mam-draft-"
_OWNER_FILE = ".mam-owner"  # Each temporary folder has this lock file. It contains the host name of the owning run.
_CLAIM_FILE = re.compile(r"\.mam-[0-9a-f]{16}\.lock")
# `claim` waits this many seconds for a lock. It must wait, because `remove_leftovers` also takes it for an instant.
_CLAIM_TIMEOUT = 0.1
_SECONDS_PER_DAY = 24 * 3600

_ENTRIES_LISTED_PER_CLEANUP = 100
_cleanups_to_skip: dict[Path, int] = {}  # See `remove_leftovers`.


class BusyError(InputError):
    """Another run is writing the same output."""


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` if the block succeeds. An unwritable `path` fails at once."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give a file name.")
    with scratch_in(path.parent) as scratch:
        temporary = scratch / path.name
        yield temporary
        flush(temporary)
        temporary.replace(path)


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """Yield a hidden temporary folder inside `folder`, so that a rename from it into `folder` is atomic."""
    remove_leftovers(folder)
    with ExitStack() as stack:
        with _writing_in(folder):
            scratch = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=folder))
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        # Cleanup skips folders without a host name. The name is written only after locking, so cleanup removes
        # neither a folder that is just being created nor one on a file system without locks.
        lock = _file_lock(scratch / _OWNER_FILE, on_acquired=lambda file: os.write(file, socket.gethostname().encode()))
        with suppress(OSError):
            stack.enter_context(lock)
        stack.callback(_remove_contents, scratch)
        yield scratch


@contextmanager
def claim(path: Path) -> Iterator[None]:
    """Lock the output `path` against other runs for the duration of the block, or raise BusyError."""
    from filelock import Timeout

    name_hash = hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]
    lock_path = path.parent / f".mam-{name_hash}.lock"
    with _writing_in(path.parent):
        lock_path.touch()
    lock = _file_lock(lock_path)
    try:
        lock.acquire(timeout=_CLAIM_TIMEOUT, poll_interval=_CLAIM_TIMEOUT / 10)
    except Timeout:
        raise BusyError(f"Another run is writing {path}. Let it finish, or choose another output.") from None
    except OSError:
        pass  # The file system has no locks. Two runs may then repeat work, but in separate temporary folders.
    try:
        yield
    finally:
        with suppress(OSError):
            lock_path.unlink()  # This must precede the release, or it could remove a file that another run has locked.
        lock.release()


def remove_leftovers(folder: Path) -> None:
    """Remove the temporary folders and lock files that killed runs left in `folder`.

    This is called for every output, so listing a large folder each time would take quadratic time. After a listing,
    the process therefore skips one call for this folder for every hundred entries that it found.
    """
    skips = _cleanups_to_skip.pop(folder, 0)
    if skips:
        _cleanups_to_skip[folder] = skips - 1
        return
    try:
        names = os.listdir(folder)  # noqa: PTH208  Creating a Path for each of many thousand entries is slow.
    except OSError:
        return
    if len(names) >= _ENTRIES_LISTED_PER_CLEANUP:
        _cleanups_to_skip[folder] = len(names) // _ENTRIES_LISTED_PER_CLEANUP
    for name in names:
        with suppress(OSError):  # This includes filelock's Timeout, which means that the owner is still running.
            if name.startswith(_SCRATCH_PREFIX):
                _remove_abandoned_scratch(folder / name)
            elif _CLAIM_FILE.fullmatch(name):
                _remove_abandoned_claim(folder / name)


def _remove_abandoned_scratch(scratch: Path) -> None:
    owner_file = scratch / _OWNER_FILE
    if scratch.is_symlink() or not owner_file.stat().st_size:
        return
    # Some shared file systems, such as mounted object stores, do not show one host's locks to the others. A free lock
    # then proves nothing, so another host's folder must also have been unchanged for a day.
    if socket.gethostname().encode() not in owner_file.read_bytes().split():
        last_change = max((path.lstat().st_mtime for path in scratch.iterdir()), default=0)
        if time.time() - last_change < _SECONDS_PER_DAY:
            return
    with _file_lock(owner_file):
        _remove_contents(scratch)
    shutil.rmtree(scratch, ignore_errors=True)


def _remove_abandoned_claim(lock_path: Path) -> None:
    if lock_path.is_file() and not lock_path.lstat().st_size:  # Our lock files are empty. Any other file is the user's.
        with _file_lock(lock_path):
            lock_path.unlink()


def _remove_contents(scratch: Path) -> None:
    """Remove everything except the owner file. If this run is killed meanwhile, cleanup still recognises the folder."""
    with suppress(OSError):
        for path in scratch.iterdir():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path, ignore_errors=True)
            elif path.name != _OWNER_FILE:
                path.unlink()


def _file_lock(path: Path, **options: Any) -> BaseFileLock:
    """Return a lock that does not wait. It never falls back to a soft lock, which could outlive a killed run."""
    from filelock import FileLock  # Imported late, so that an app that only runs an engine does not need filelock.

    return FileLock(path, timeout=0, thread_local=False, fallback_to_soft=False, **options)


@contextmanager
def _writing_in(folder: Path) -> Iterator[None]:
    """Create `folder`, and turn an OSError in the block into an error that names it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(f"Cannot write to the folder {folder} ({error.strerror}). Choose another.") from error


def flush(path: Path) -> None:
    """Force a file's data onto the disk, so that a power cut after renaming it cannot leave it empty."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def cache_folder() -> Path:
    """Return the folder for timing caches, compiled kernels and activation ranges. Deleting it only costs time."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mam-vsod"
