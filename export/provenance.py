"""Where an export came from, told without the folders of the machine that made it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from calibration.footage import Footage
from runtime import InputError
from runtime.files import StrPath, atomic, cache_folder
from runtime.spec import Spec, load_report

FORMAT = 1


def _note_for(spec: Spec) -> Path:
    return cache_folder() / f"checkpoints-v{FORMAT}" / sha256(spec.weights.encode()).hexdigest()[:32]


def note_checkpoint(ckpt: StrPath | None, spec: Spec) -> str | None:
    """The name of the checkpoint's file, or None for shipped weights. Its folder goes only into this user's cache."""
    if not ckpt or not Path(ckpt).is_file():
        return None
    with suppress(OSError, InputError), atomic(_note_for(spec)) as draft:  # Without it, mam-bench asks for --ckpt.
        draft.write_bytes(bytes(Path(ckpt).resolve()))
    return Path(ckpt).name


def find_checkpoint(engine: Path, spec: Spec) -> Path | None:
    """The file that an engine was made from, which may be gone. None if the report beside it names none."""
    named = (load_report(engine.with_name("model.json")) or {}).get("checkpoint")
    if not isinstance(named, str):
        return None
    with suppress(OSError):
        if (noted := Path(os.fsdecode(_note_for(spec).read_bytes()))).is_file():
            return noted
    return engine.parent / named


def describe_footage(footage: Footage, paths: Sequence[StrPath]) -> dict[str, Any]:
    """The digest is of the chosen clips' pixels, so two exports that saw the same footage show the same."""
    samples, digest = footage.calibration + footage.gate, sha256()
    for sample in samples:
        digest.update(sample.pixels.tobytes())
    return {
        "names": [Path(path).resolve().name for path in paths],
        "videos": len({sample.source for sample in samples}),
        "calibration_clips": len(footage.calibration),
        "gate_clips": len(footage.gate),
        "sha256": digest.hexdigest(),
    }
