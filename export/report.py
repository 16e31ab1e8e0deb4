"""What an export wrote, checked and could not check."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from runtime.spec import Spec

from .parity import Error

FORMAT = 1


@dataclass
class Written:
    path: Path
    checked: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)

    def compared(self, error: Error, how: str) -> None:
        self.checked.append(f"{error}, {how}")
        self.details["error"] = asdict(error)

    def __str__(self) -> str:
        notes = [f"  checked: {note}" for note in self.checked] + [f"  not checked: {note}" for note in self.unchecked]
        return "\n".join([f"Wrote {self.path}", *notes])


@dataclass
class Report:
    """The content of model.json. `checkpoint` is a path relative to it, or None for the starter weights."""

    spec: Spec
    checkpoint: str | None
    files: list[Written] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        tensors = {"inputs": self.spec.inputs, "outputs": self.spec.outputs}
        return {
            "mam_vsod_report": FORMAT,
            "checkpoint": self.checkpoint,
            "engine": asdict(self.spec),
            **{side: {name: asdict(tensor) for name, tensor in group.items()} for side, group in tensors.items()},
            "files": {
                file.path.name: {"checked": file.checked, "not_checked": file.unchecked, **file.details}
                for file in self.files
            },
        }
