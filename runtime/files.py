"""Writing files so that a failure never leaves a broken one under the final name, and two runs never clash."""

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
from typing import IO, Any

from .errors import ClosedPipeError, InputError

StrPath = str | os.PathLike[str]

STANDARD_STREAM = "-"  # In place of a file's name: standard input, or standard output.

_SCRATCH_PREFIX = ".mam-draft-"
_OWNER = ".mam-owner"  # In each scratch folder. Its run keeps it locked, and the system unlocks it when that run dies.
_CLAIM = re.compile(r"\.mam-[0-9a-f]{16}\.lock")
_DAY = 24 * 3600


class BusyError(InputError):
    """Another run is writing the same output."""


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """A hidden temporary folder inside `folder`, from where a rename is atomic. Those of dead runs are removed."""
    remove_leftovers(folder)
    with ExitStack() as stack:
        with _writing_in(folder):
            scratch = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=folder))
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            owner = stack.enter_context((scratch / _OWNER).open("xb", buffering=0))
            # Signed only once it is locked, and never on storage without locks: an unsigned folder is left alone.
            with suppress(OSError):
                if _try_lock(owner):
                    owner.write("\n".join(_this_machine()).encode())
        stack.callback(_empty, scratch)
        yield scratch


@contextmanager
def claim(path: Path) -> Iterator[None]:
    """Be the only run that writes `path`, or raise BusyError. The claim ends with the block or with the process."""
    key = hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]
    lock = path.parent / f".mam-{key}.lock"
    for _ in range(10):  # A run that clears leftovers holds the lock too, for an instant.
        with _writing_in(path.parent):
            file = lock.open("ab")
        with file:
            try:
                won = _try_lock(file) and _is_at(file, lock)
            except OSError:  # This storage has no locks. Each run still has a draft of its own.
                won = True
            if won:
                try:
                    yield
                finally:
                    with suppress(OSError):
                        lock.unlink()
                return
        time.sleep(0.01)
    raise BusyError(f"Another run is writing {path}. Let it finish, or choose another output.")


def remove_leftovers(folder: Path) -> None:
    """Remove the scratch folders and claims that killed runs left in `folder`."""
    try:
        names = os.listdir(folder)  # noqa: PTH208  Making a Path of each of many thousand outputs is slow.
    except OSError:
        return
    for name in names:
        with suppress(OSError):
            if name.startswith(_SCRATCH_PREFIX) and not (folder / name).is_symlink():
                _remove_if_dead(folder / name)
            elif _CLAIM.fullmatch(name) and (lock := folder / name).is_file() and not lock.lstat().st_size:
                with lock.open("rb+") as file:
                    if _try_lock(file) and _is_at(file, lock):
                        lock.unlink()


def _remove_if_dead(scratch: Path) -> None:
    with (scratch / _OWNER).open("rb+", buffering=0) as owner:
        machine = owner.read(1000).decode(errors="replace").splitlines()
        if not machine or not _try_lock(owner):
            return
        # Some shared storage keeps each machine's locks to that machine, so another's draft must also have gone quiet.
        if set(machine).isdisjoint(_this_machine()):
            changed = max(path.lstat().st_mtime for path in scratch.iterdir())
            if time.time() - changed < _DAY:
                return
        _empty(scratch)
    shutil.rmtree(scratch, ignore_errors=True)


def _empty(scratch: Path) -> None:
    """Remove all but the owner's file, so that a run that is killed meanwhile leaves a folder that is known as ours."""
    with suppress(OSError):
        for path in scratch.iterdir():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path, ignore_errors=True)
            elif path.name != _OWNER:
                path.unlink()


def _this_machine() -> list[str]:
    """The host's name outlasts a restart, and the kernel's boot number is the same in all of its containers."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return [socket.gethostname(), *(boot.read_text().split() if boot.exists() else [])]


def _try_lock(file: IO[bytes]) -> bool:
    from filelock import lock_descriptor  # An app that only runs an engine never needs it.

    return lock_descriptor(file.fileno(), blocking=False)


def _is_at(file: IO[bytes], path: Path) -> bool:
    """False if the lock's last holder removed the file after we had opened it."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


@contextmanager
def _writing_in(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(f"Cannot write to the folder {folder} ({error.strerror}). Choose another.") from error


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


def print_now(line: str) -> None:
    """Write a line to standard output, where the next program of a pipeline gets it at once."""
    try:
        print(line, flush=True)
    except BrokenPipeError:
        raise ClosedPipeError("Standard output was closed before all was written.") from None


def cache_folder() -> Path:
    """Where timing caches, compiled kernels and activation ranges are kept. Deleting it only costs time."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mam-vsod"
