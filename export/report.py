"""The results of an export's checks, the files that they belong to, and model.json, which records them."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from enum import Enum, auto
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any

from runtime.errors import AccuracyError, BackendError, InputError, MamError
from runtime.files import StrPath, atomic, cache_folder
from runtime.spec import REPORT_FORMAT, Spec, load_report
from runtime.streams import printable

NON_COMMERCIAL = "Not for commercial use: these are the shipped weights, or were fine-tuned from or taught by them."
OPSET = 20  # This is the newest ONNX opset that TensorRT 10.3 reads.
RESIZE_RULE = {
    "frames": "uint8 RGB, stretched to the square size with no crop or padding, and not normalised",
    "maps": "stretched back to the frame's size",
    "interpolation": "bilinear, with pixel centres at one half and no antialiasing, as OpenCV's INTER_LINEAR",
}


class Status(Enum):
    PASSED = auto()
    SKIPPED = auto()  # This machine cannot run the check, which says nothing about the file.
    INACCURATE = auto()  # The maps are too far from the reference. More layers in FP32 may cure that.
    CRASHED = auto()  # The file does not load or run on a GPU that should run it.
    UNSUPPORTED = auto()  # The installed TensorRT cannot make a plan of this graph for this GPU.


@dataclass(frozen=True)
class Check:
    """The result of one check of a file.

    Attributes:
        status: How it ended.
        text: What to tell the user. For a failure, this is an error message.
        details: Figures for model.json.
        worst_frames: From the accuracy gate, a PNG image of the frames that differ most.
        batch: For a failure on a GPU, a number of synthetic clips that reproduces it, if there is one.
    """

    status: Status
    text: str
    details: dict[str, Any] = field(default_factory=dict)
    worst_frames: bytes | None = None
    batch: int | None = None

    @property
    def failed(self) -> bool:
        return self.status not in (Status.PASSED, Status.SKIPPED)

    def as_error(self, context: str) -> MamError:
        """The exception for a failure. Its message begins with the sentence `context`."""
        kind = AccuracyError if self.status is Status.INACCURATE else BackendError
        return kind(f"{context} {self.text}".strip())


@dataclass
class OutputFile:
    """A file and its checks. It is written to `temporary`, and moves to `path` when it is published."""

    path: Path
    temporary: Path
    facts: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)

    def add(self, *checks: Check) -> None:
        for check in checks:
            self.checks.append(check)
            self.details |= check.details

    @property
    def checked(self) -> list[str]:
        return [check.text for check in self.checks if check.status is Status.PASSED]

    @property
    def unchecked(self) -> list[str]:
        return [check.text for check in self.checks if check.status is Status.SKIPPED]

    @property
    def failure(self) -> Check | None:
        """The first check that failed."""
        return next((check for check in self.checks if check.failed), None)

    def extend_failure(self, sentences: str) -> None:
        """Append an explanation to the message of the check that failed."""
        self.checks = [replace(each, text=f"{each.text} {sentences}") if each.failed else each for each in self.checks]

    def __str__(self) -> str:
        notes = [f"checked: {note}" for note in self.checked] + [f"not checked: {note}" for note in self.unchecked]
        return "\n  ".join(map(printable, [f"Wrote {self.path}", *self.facts, *notes]))


@dataclass
class Report:
    """The content of model.json.

    Attributes:
        spec: The metadata of the file that TensorRT builds from, or of the .pt2 file.
        checkpoint: The checkpoint's file name, or None for the shipped weights.
        files: The engine files that were written.
        not_written: The cause, by name, for each file that was tried and could not be made.
        footage: A summary of the `--calib` footage, if there was any.
    """

    spec: Spec
    checkpoint: str | None
    files: list[OutputFile] = field(default_factory=list)
    not_written: dict[str, str] = field(default_factory=dict)
    footage: dict[str, Any] | None = None

    def to_json(self, private: Sequence[Path] = ()) -> dict[str, Any]:
        """Error messages may quote paths, so the `private` folders, Python's and the home folder are cut from them."""
        folders = [*private, Path(sys.prefix), Path(os.environ.get("HOME", ""))]
        prefixes = {f"{path}{os.sep}" for folder in folders for path in (folder, folder.resolve()) if path.name}

        def redact(message: str) -> str:
            for prefix in sorted(prefixes, key=len, reverse=True):
                message = message.replace(prefix, "")
            return message

        files = {
            file.path.name: {
                "checked": file.checked,
                "not_checked": [redact(note) for note in file.unchecked],
                "failed": redact(file.failure.text) if file.failure else None,
                **file.details,
            }
            for file in self.files
        }
        return {
            "mam_vsod_report": REPORT_FORMAT,
            "toolkit": version("mam-vsod"),
            "opset": OPSET if any(file.path.suffix == ".onnx" for file in self.files) else None,
            "resize": RESIZE_RULE,
            "checkpoint": self.checkpoint,
            "calibrated_on": self.footage,
            "non_commercial": self.spec.non_commercial,
            "terms": NON_COMMERCIAL if self.spec.non_commercial else None,
            "engine": asdict(self.spec),
            "inputs": {name: asdict(tensor) for name, tensor in self.spec.inputs.items()},
            "outputs": {name: asdict(tensor) for name, tensor in self.spec.outputs.items()},
            "files": files,
            "not_written": {name: redact(cause) for name, cause in self.not_written.items()},
        }


def remember_checkpoint(ckpt: StrPath | None, spec: Spec) -> str | None:
    """Return the checkpoint's file name for the report, or None for the shipped weights.

    The report is passed on to others, so the full path goes only into this user's cache, where mam-bench finds it.
    """
    if not ckpt or not Path(ckpt).is_file():
        return None
    # If the cache cannot be written, mam-bench asks for --ckpt.
    with suppress(OSError, InputError), atomic(_cache_entry(spec)) as temporary:
        temporary.write_bytes(bytes(Path(ckpt).resolve()))
    return Path(ckpt).name


def find_checkpoint(engine: Path, spec: Spec) -> Path | None:
    """The checkpoint that an engine was made from, which may no longer exist. None if its report names none."""
    name = (load_report(engine.with_name("model.json")) or {}).get("checkpoint")
    if not isinstance(name, str):
        return None
    with suppress(OSError):
        remembered = Path(os.fsdecode(_cache_entry(spec).read_bytes()))
        if remembered.is_file():
            return remembered
    return engine.parent / name


def _cache_entry(spec: Spec) -> Path:
    return cache_folder() / "checkpoints-v1" / sha256(spec.weights.encode()).hexdigest()[:32]
