"""The folder in which a plan that failed its check is kept, with what it takes to run it again."""

import os
from contextlib import suppress
from pathlib import Path

from runtime import InputError

_SCRIPT = "reproduce.sh"
_FILES = ("model.plan", "model.onnx", "inputs.json", "expected.json", _SCRIPT)
_LAST_LINE = "# Written by mam-vsod, which removes the files of this failure once a plan passes.\n"


def evidence_folder(plan: Path) -> Path:
    return plan.with_suffix(".failed")


def check_evidence(folder: Path) -> None:
    """Fail if keeping a failure in `folder` would destroy something of someone else's."""
    in_the_way = [folder / name for name in _FILES] if folder.is_dir() else [folder]
    if not _is_ours(folder) and any(map(os.path.lexists, in_the_way)):
        raise InputError(f"{folder} was not written by mam-vsod, and a plan that fails would be kept there. Move it.")


def start_evidence(folder: Path, command: str) -> None:
    """Replace an earlier failure's files with the script that runs `command`. The other files follow it."""
    check_evidence(folder)
    clear_evidence(folder)
    folder.mkdir(exist_ok=True)
    (folder / _SCRIPT).write_text(f"{command}\n{_LAST_LINE}", encoding="utf-8")


def clear_evidence(folder: Path) -> None:
    """Remove what an earlier failure left, and nothing else."""
    if _is_ours(folder):
        with suppress(OSError):
            for name in _FILES:
                (folder / name).unlink(missing_ok=True)
            folder.rmdir()


def _is_ours(folder: Path) -> bool:
    with suppress(OSError):
        return (folder / _SCRIPT).is_file() and _LAST_LINE in (folder / _SCRIPT).read_text("utf-8", "replace")
    return False
