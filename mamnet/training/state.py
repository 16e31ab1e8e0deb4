"""Reads and writes `state.pt`, which holds everything that an interrupted run needs to resume."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec
from rich.progress import Progress

from runtime.errors import InputError
from runtime.migrations import migrate_training_state
from runtime.progress import counted

from ..disk import cache_name, content_checksum
from ..tensor_files import read_tensors, write_tensors
from .data import find_training_videos
from .recipe import Settings
from .teacher import Teacher

FORMAT = 2

# These options name the user's data. A state that has a checksum of the data stores the checksum in their place.
_DATA_OPTIONS = ("images", "videos")


class Position(msgspec.Struct):
    """How far the run has come. The names of the fields are stored in `state.pt`."""

    stage: int = 0
    step: int = 0  # Steps done in this stage.
    seconds: float = 0.0  # Time spent in this stage.
    best: float = -1.0  # The best held-out S-measure in this stage.
    total_steps: int = 0
    total_frames: int = 0
    first_minutes: float | None = None  # The --minutes that the run started with, which decided how much data it uses.
    rounds_holdout_down: bool = False  # If True, a small data set may have no held-out data.
    preparing: float = 0.0  # Seconds of the time budget that were spent on labelling and caching.
    before: dict[str, float] | None = None  # The held-out scores at the start of a fine-tuning run.
    after: dict[str, float] | None = None  # The held-out scores of best.pth.


class TrainingState(msgspec.Struct):
    """The run's position, and the state dicts of its network, optimisers and gradient scaler."""

    position: Position
    model_state_dict: Any
    optimisers: list[Any]
    scaler: Any
    data_checksum: str | None = None  # The result of `checksum_data`. States from release 0.2.0 and earlier have none.


def save_state(settings: Settings, state: TrainingState) -> None:
    content = msgspec.structs.asdict(state) | {"position": msgspec.structs.asdict(state.position)}
    options = {name: value for name, value in _fixed_settings(settings).items() if name not in _DATA_OPTIONS}
    write_tensors({"format": FORMAT, "settings": options, **content}, settings.out / "state.pt")


def load_state(settings: Settings) -> TrainingState | None:
    """Return the state of the run in `settings.out`, or None if there is no run to resume."""
    path = settings.out / "state.pt"
    if not path.exists():
        if (settings.out / "best.pth").exists():
            raise InputError(f"{settings.out} holds a best.pth that a new run would replace. Choose another --out.")
        return None
    content = read_tensors(path)
    if not isinstance(content, dict) or content.get("format") not in (1, FORMAT):
        raise InputError(
            f"{path} is not a training state of format {FORMAT} or earlier. Upgrade, or choose another --out."
        )
    content = migrate_training_state(content)
    for name, value in _fixed_settings(settings).items():
        stored_value = content["settings"].get(name)
        if stored_value != value and not (name in _DATA_OPTIONS and content.get("data_checksum")):
            stored_value, value = ("unset" if text in ("None", "") else text for text in (stored_value, value))
            raise InputError(
                f"{settings.out} holds a run with --{name.replace('_', '-')} {stored_value}, not {value}. "
                "Repeat its options to resume it, or choose another --out."
            )
    return msgspec.convert(content, TrainingState)


def checksum_data(settings: Settings, teacher: Teacher | None, bar: Progress) -> str:
    """Return a checksum of the content and order of the frames, labels and videos, and of the teacher's weights.

    Paths and modification times are left out, so a run still resumes after its data has been moved or copied.
    """
    stills = find_training_videos(settings.images)
    videos = teacher.find_footage() if teacher else find_training_videos(settings.videos)
    groups = [(source,) if isinstance(source, Path) else source.frames + source.labels for source in [*stills, *videos]]
    files = [file for group in groups for file in group]
    with ThreadPoolExecutor() as pool:
        results = pool.map(lambda file: content_checksum(file) if file else None, files)
        checksums = list(counted(results, len(files), "Checksumming the data", bar))
    return cache_name((len(stills), list(map(len, groups)), checksums, teacher.digest() if teacher else None))


def _fixed_settings(settings: Settings) -> dict[str, str]:
    """Return, as text, the settings that must not change when a run resumes: all but --out, --cache, --minutes."""

    def text(value: object) -> str:
        if isinstance(value, tuple):
            return " ".join(map(text, value))
        return str(value.resolve() if isinstance(value, Path) else value)

    return {name: text(value) for name, value in asdict(settings).items() if name not in ("out", "cache", "minutes")}
