"""What an export wrote, checked and could not check."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from runtime.errors import AccuracyError, MamError, first_line, message_for
from runtime.spec import REPORT_FORMAT, Spec

from .parity import Difference

NON_COMMERCIAL = "Not for commercial use: these are the shipped weights, or were fine-tuned from or taught by them."
OPSET = 20  # The newest that TensorRT 10.3 reads.
RESIZE_RULE = {
    "frames": "uint8 RGB, stretched to the square size with no crop or padding, and not normalised",
    "maps": "stretched back to the frame's size",
    "interpolation": "bilinear, with pixel centres at one half and no antialiasing, as OpenCV's INTER_LINEAR",
}


@dataclass
class Written:
    """A file, and what is known of it. It is at `draft` until it has passed its checks, and then at `path`."""

    path: Path
    draft: Path
    facts: list[str] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)

    def compared(self, difference: Difference, how: str) -> None:
        self.checked.append(f"{difference}, {how}")
        self.details["error"] = asdict(difference)

    @contextmanager
    def unless_it_cannot_run(self, what: str) -> Iterator[None]:
        """A check that finds wrong results raises its AccuracyError. Any other failure leaves `what` not checked."""
        try:
            yield
        except AccuracyError:
            raise
        except Exception as error:  # The GPU libraries' errors share no base class.
            cause = message_for(error) if isinstance(error, MamError | ImportError) else f"{first_line(error)}."
            self.unchecked.append(f"{what}. {cause}")

    def __str__(self) -> str:
        notes = [f"checked: {note}" for note in self.checked] + [f"not checked: {note}" for note in self.unchecked]
        return "\n  ".join([f"Wrote {self.path}", *self.facts, *notes])


@dataclass
class Report:
    """The content of model.json. `checkpoint` is a file's name, or None for shipped weights.

    `not_written` gives the cause for each file that was tried and could not be made.
    """

    spec: Spec
    checkpoint: str | None
    files: list[Written] = field(default_factory=list)
    not_written: dict[str, str] = field(default_factory=dict)
    non_commercial: bool = False
    footage: dict[str, Any] | None = None

    def to_json(self, private: Sequence[Path] = ()) -> dict[str, Any]:
        """The causes of failures may quote paths. These lose the `private` folders, Python's own and the home."""
        folders = [*private, Path(sys.prefix), Path(os.environ.get("HOME", ""))]
        prefixes = {f"{path}{os.sep}" for folder in folders for path in (folder, folder.resolve()) if path.name}

        def public(cause: str) -> str:
            for prefix in sorted(prefixes, key=len, reverse=True):
                cause = cause.replace(prefix, "")
            return cause

        tensors = {"inputs": self.spec.inputs, "outputs": self.spec.outputs}
        return {
            "mam_vsod_report": REPORT_FORMAT,
            "toolkit": version("mam-vsod"),
            "opset": OPSET if any(file.path.suffix == ".onnx" for file in self.files) else None,
            "resize": RESIZE_RULE,
            "checkpoint": self.checkpoint,
            "calibrated_on": self.footage,
            "non_commercial": self.non_commercial,
            "terms": NON_COMMERCIAL if self.non_commercial else None,
            "engine": asdict(self.spec),
            **{side: {name: asdict(tensor) for name, tensor in group.items()} for side, group in tensors.items()},
            "files": {
                file.path.name: {"checked": file.checked, "not_checked": [*map(public, file.unchecked)], **file.details}
                for file in self.files
            },
            "not_written": {name: public(cause) for name, cause in self.not_written.items()},
        }
