"""An export's folder: telling our files from other people's, and replacing an earlier export whole or not at all."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from runtime import InputError
from runtime.files import claim, flush, scratch_in
from runtime.spec import PLAN_SUFFIXES, find_spec, has_metadata, load_report

PLAN = "model.plan"
PREVIOUS_PLAN = "model.previous.plan"
# Releases before 0.3.0 wrote this image of the user's footage. It is removed with the export that it belongs to.
WORST_FRAMES = "model.worst.png"
NAMES = (PLAN, "model.pt2", "model.trt.onnx", "model.onnx", WORST_FRAMES, "model.json")

_PNG_START = b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR"  # The next four bytes are the image's width.


@contextmanager
def publishing(folder: Path, planned: Collection[str], overwrite: bool = False) -> Iterator[Path]:
    """Yield a staging folder, whose files replace the export in `folder` if the block succeeds.

    No one else's file is replaced or removed. If such a file has one of the `planned` names, the block does not start.
    Nor does it start if an earlier engine would be removed without a replacement, unless `overwrite` is set.
    If an expected plan was not made, the earlier one is renamed, so that it is neither lost nor taken for a new one.
    """
    with claim(folder / "model.json"), scratch_in(folder) as scratch:
        refuse_foreign([folder / name for name in planned], "--out")
        for name in (PLAN, "model.onnx", "model.pt2"):  # A new model.onnx replaces an INT8 model.trt.onnx too.
            if name not in planned and is_ours(folder / name) and not overwrite:
                raise InputError(
                    f"This export would remove {folder / name} and write none in its place. "
                    "Add --overwrite to allow that, or choose another --out."
                )
        staging, backup = scratch / "new", scratch / "old"
        staging.mkdir()
        backup.mkdir()
        yield staging

        new = [name for name in NAMES if (staging / name).exists()]
        for name in new:
            flush(staging / name)
        moves = [(folder / name, backup / name) for name in NAMES if is_ours(folder / name)]
        if PLAN in planned and PLAN not in new and is_ours(folder / PLAN):
            new.append(PREVIOUS_PLAN)
            moves.append((backup / PLAN, staging / PREVIOUS_PLAN))
            if is_ours(folder / PREVIOUS_PLAN):
                moves.append((folder / PREVIOUS_PLAN, backup / PREVIOUS_PLAN))
        refuse_foreign([folder / name for name in new], "--out")  # Someone may have made one during the export.
        _move_all_or_none(moves + [(staging / name, folder / name) for name in new])


def _move_all_or_none(moves: list[tuple[Path, Path]]) -> None:
    """Rename each source to its target, which must not exist by then. After an error or Ctrl-C, undo the renames."""
    started = []
    try:
        for source, target in moves:
            started.append((source, target))
            source.replace(target)
    except BaseException:
        for source, target in reversed(started):
            if not os.path.lexists(source):
                target.replace(source)
        raise


def refuse_foreign(paths: Iterable[Path], option: str) -> None:
    """Fail if writing `paths` would destroy a file that is not ours. `option` is the one that chooses another place."""
    for path in paths:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Move it, or choose another {option}.")
        if os.path.lexists(path) and not is_ours(path):
            raise InputError(
                f"{path} was not written by mam-vsod, or is too damaged to tell, so it is not replaced. "
                f"Move or delete it, or choose another {option}."
            )


def foreign_plans(folder: Path) -> list[Path]:
    """The plans that other tools built. `Engine` takes their metadata from the model.json in `folder`."""
    plans = (path for path in sorted(folder.iterdir()) if path.suffix.lower() in PLAN_SUFFIXES)
    return [plan for plan in plans if plan.is_file() and not is_ours(plan)]


def is_ours(path: Path) -> bool:
    """Whether any release of this toolkit wrote the file, judged by its content."""
    with suppress(OSError):
        if path.name == "model.json":
            return load_report(path) is not None
        return _is_worst_frames_image(path) if path.name == WORST_FRAMES else has_metadata(path)
    return False


def _is_worst_frames_image(path: Path) -> bool:
    """The image has no metadata. It is ours if it is four frames wide and lies beside an export that was gated."""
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
            if precision == "int8" or sharing != 1:
                sizes.append(size)
    for name in ("model.onnx", "model.pt2"):
        with suppress(InputError):
            spec = find_spec(folder / name)
            if spec and not spec.exact:
                sizes.append(spec.size)
    return sizes
