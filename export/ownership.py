"""Telling the files that this toolkit wrote from other people's files of the same names."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from runtime import InputError
from runtime.spec import PLAN_SUFFIXES, find_spec, has_description, load_report

_PNG_START = b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR"  # The picture's width comes next.


def is_ours(path: Path) -> bool:
    """Whether any release wrote it, judged by its content."""
    with suppress(OSError):
        if path.name == "model.json":
            return load_report(path) is not None
        return _is_gates_picture(path) if path.name == "model.worst.png" else has_description(path)
    return False


def refuse_foreign(paths: Iterable[Path], option: str) -> None:
    """Fail if writing `paths` would destroy something of someone else's. `option` chooses another place."""
    for path in paths:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Move it, or choose another {option}.")
        if os.path.lexists(path) and not is_ours(path):
            raise InputError(
                f"{path} was not written by mam-vsod, or is too damaged to tell, so it is not replaced. "
                f"Move or delete it, or choose another {option}."
            )


def foreign_plans(folder: Path) -> list[Path]:
    """Those of other tools, which `Engine` would open by the model.json in `folder`."""
    plans = (path for path in sorted(folder.iterdir()) if path.suffix.lower() in PLAN_SUFFIXES)
    return [plan for plan in plans if plan.is_file() and not is_ours(plan)]


def _is_gates_picture(path: Path) -> bool:
    """It has no mark of its own. It lies beside an export that went through the gate, and is four frames wide."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(len(_PNG_START) + 4)
    width = int.from_bytes(start[len(_PNG_START) :], "big")
    return start.startswith(_PNG_START) and width / 4 in _sizes_of_gated_exports(path.parent)


def _sizes_of_gated_exports(folder: Path) -> list[int]:
    sizes = []
    match load_report(folder / "model.json"):
        case {"engine": {"size": size, "precision": precision, "share_deep": sharing}}:
            sizes += [size] if precision == "int8" or sharing != 1 else []
    for name in ("model.onnx", "model.pt2"):
        with suppress(InputError):
            if (spec := find_spec(folder / name)) and not spec.exact:
                sizes.append(spec.size)
    return sizes
