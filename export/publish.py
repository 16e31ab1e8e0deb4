"""Replacing an earlier export as a whole, or not at all."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from runtime.files import claim, flush, scratch_in

from .ownership import is_ours, refuse_foreign

NAMES = ("model.plan", "model.pt2", "model.trt.onnx", "model.onnx", "model.worst.png", "model.json")


@contextmanager
def publishing(folder: Path, planned: Collection[str] = ()) -> Iterator[Path]:
    """Yield a staging folder, whose files replace the export in `folder` if the block succeeds.

    Nobody else's file is replaced or removed. If one has a name that is `planned`, the block does not start.
    """
    with claim(folder / "model.json"), scratch_in(folder) as scratch:
        refuse_foreign([folder / name for name in planned], "--out")
        new, old = scratch / "new", scratch / "old"
        new.mkdir()
        old.mkdir()
        yield new
        fresh = [name for name in NAMES if (new / name).exists()]
        for name in fresh:
            flush(new / name)
        refuse_foreign([folder / name for name in fresh], "--out")  # One may have appeared meanwhile.
        earlier = [name for name in NAMES if is_ours(folder / name)]
        try:
            for name in earlier:
                (folder / name).replace(old / name)
            for name in fresh:
                (new / name).replace(folder / name)
        except BaseException:
            for name in NAMES:
                if os.path.lexists(old / name):
                    (old / name).replace(folder / name)
                elif name in fresh and not (new / name).exists():
                    (folder / name).unlink()
            raise
