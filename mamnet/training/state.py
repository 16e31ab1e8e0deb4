"""`state.pt`: everything that a killed run needs to go on."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from runtime.errors import InputError

from ..tensor_files import read_tensors, write_tensors
from .recipe import Settings

FORMAT = 2


@dataclass
class Position:
    """How far the run is. `step`, `seconds` and `best` start anew with each stage."""

    stage: int = 0
    step: int = 0
    seconds: float = 0.0
    best: float = -1.0
    total_steps: int = 0
    total_frames: int = 0
    first_minutes: float | None = None  # The time budget at the start, which decided how much data is used.
    rounds_holdout_down: bool = True  # Then nothing may be held out. In format 1, fine-tunings did that too.
    preparing: float = 0.0  # Seconds of the time budget that went into labelling and caching.
    before: dict[str, float] | None = None  # The held-out scores at the start of a fine-tuning.
    after: dict[str, float] | None = None  # The held-out scores of best.pth.


def _as_text(settings: Settings) -> dict[str, str]:
    """The settings that shape the run. Its folders may move, and the time budget may change."""

    def text(value: object) -> str:
        if isinstance(value, tuple):
            return " ".join(map(text, value))
        return str(value.resolve() if isinstance(value, Path) else value)

    return {name: text(value) for name, value in asdict(settings).items() if name not in ("out", "cache", "minutes")}


def save_run(settings: Settings, content: dict[str, Any]) -> None:
    write_tensors({"format": FORMAT, "settings": _as_text(settings), **content}, settings.out / "state.pt")


def read_run(settings: Settings) -> dict[str, Any] | None:
    """The state of the run in `settings.out`, or None if that is a new one."""
    path = settings.out / "state.pt"
    if not path.exists():
        if (settings.out / "best.pth").exists():
            raise InputError(f"{settings.out} holds a best.pth that a new run would replace. Choose another --out.")
        return None
    content = read_tensors(path)
    if not isinstance(content, dict) or content.get("format") not in range(1, FORMAT + 1):
        raise InputError(
            f"{path} is not a training state of format {FORMAT} or earlier. Upgrade, or choose another --out."
        )
    for name, value in _as_text(settings).items():
        if (earlier := content["settings"].get(name, "None")) != value:  # Format 1 lacks the later options.
            earlier, value = ("unset" if text in ("None", "") else text for text in (earlier, value))
            raise InputError(
                f"{settings.out} holds a run with --{name.replace('_', '-')} {earlier}, not {value}. "
                "Repeat its options to resume it, or choose another --out."
            )
    return content
