"""Replacing an earlier export as a whole, or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runtime import InputError
from runtime.files import flush, scratch_in
from runtime.spec import has_description

NAMES = ("model.plan", "model.pt2", "model.trt.onnx", "model.onnx", "model.worst.png", "model.json")


@contextmanager
def publishing(folder: Path) -> Iterator[Path]:
    """Yield a staging folder, whose files replace the export in `folder` if the block succeeds."""
    if blocked := [folder / name for name in NAMES if (folder / name).is_dir()]:
        raise InputError(f"{blocked[0]} is a folder. Move it, or choose another --out.")
    with scratch_in(folder) as scratch:
        new, old = scratch / "new", scratch / "old"
        new.mkdir()
        old.mkdir()
        yield new
        fresh = [name for name in NAMES if (new / name).exists()]
        for name in fresh:
            flush(new / name)
        present = [name for name in NAMES if (folder / name).exists()]
        # Without an earlier export here, a file that we would not overwrite is someone else's.
        ours = any(has_description(folder / name) for name in present)
        try:
            for name in present if ours else set(present) & set(fresh):
                (folder / name).replace(old / name)
            for name in fresh:
                (new / name).replace(folder / name)
        except BaseException:
            for name in NAMES:
                if (old / name).exists():
                    (old / name).replace(folder / name)
                elif name in fresh and not (new / name).exists():
                    (folder / name).unlink()
            raise
