"""The metadata that every engine file carries, and the input and output tensors that follow from it."""

import json
import mmap
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from . import checksum
from .clips import CLIP_FRAMES
from .errors import InputError, UsageError
from .migrations import migrate_engine_metadata

FORMAT = 4
REPORT_FORMAT = 1  # The version of model.json.
MAX_SIZE = 1024
PRECISION_BITS = {"fp32": 32, "fp16": 16, "int8": 8}
PLAN_SUFFIXES = (".plan", ".engine", ".trt")
STATES = ("before", "current", "next")  # The tensors that carry a stream engine's state from frame to frame.

_MAX_BATCH = 256  # This is above mam-export's limit, because mam-bench times its baselines on larger batches.
_MAX_STATE_PER_PIXEL = 256  # This is several times what any of the networks keeps.
_MARKER = "mam-vsod:"
# The metadata must stay within this length, or earlier releases would call a newer file damaged.
_METADATA = re.compile(_MARKER.encode() + rb"\{[^{}]{1,2000}\}")
_GET_IT_AGAIN = "Copy or export it again."

_PrintableText = Annotated[str, Meta(pattern=r"^[ -~]*\Z")]


def check_size(size: int, smallest: int = 32) -> None:
    if size % 32 or not smallest <= size <= MAX_SIZE:
        raise UsageError(f"--size is {size}. Give a multiple of 32 from {smallest} to {MAX_SIZE}.")


@dataclass(frozen=True)
class TensorSpec:
    """The shape and type of an input or output. The first axis of `shape` is the largest batch size."""

    shape: tuple[int, ...]
    dtype: str = "float32"

    def at(self, batch: int) -> tuple[int, ...]:
        """The shape at this batch size."""
        return (batch, *self.shape[1:])


@dataclass(frozen=True)
class Spec:
    """An engine's metadata. It is stored inside the engine file, so that the file alone is enough to run it.

    Buffers are sized and cache files are named from these values, so their limits are checked when a file is read.

    Attributes:
        size: The width and height of the network's input, in pixels.
        max_batch: The largest number of clips in one run.
        precision: "fp32", "fp16" or "int8".
        motion: Whether the engine has the motion head.
        state_size: The number of values that a stream engine keeps for each frame. It is zero for a clip engine.
        share_deep: The number of frames that share one run of the deep layers, from `--share-deep`.
        network: "paper" or "lite".
        backbone: The name of the pretrained encoder, such as "resnet101".
        weights: A hash of the checkpoint's tensors.
        drift: For INT8 and `--share-deep`, the mean error against PyTorch that the export measured.
        cpu_only: Whether this is the INT8 graph for CPUs, which TensorRT cannot build.
        gated_on_openvino: Whether that graph passed the accuracy gate on OpenVINO. If not, it was on ONNX Runtime.
        bfloat16: Whether the export found that a CPU may compute the floating-point layers in bfloat16.
        built_by: For a plan, the TensorRT module and version that built it.
        built_for: For a plan, the GPUs that it runs on.
        format: The version of the file that this was read from.
        non_commercial: Whether the weights are marked as not for commercial use.
        probe_outputs: Samples of the right outputs for the clips of `runtime.probe`. It is empty before format 4.
        probe_tolerance: How far a back end may be from those samples, in logits.
    """

    size: Annotated[int, Meta(ge=32, le=MAX_SIZE, multiple_of=32)] = 288
    max_batch: Annotated[int, Meta(ge=1, le=_MAX_BATCH)] = 1
    precision: Annotated[str, Meta(pattern=r"^(fp32|fp16|int8)\Z")] = "fp32"
    motion: bool = False
    state_size: Annotated[int, Meta(ge=0)] = 0
    share_deep: int = 1
    network: Annotated[str, Meta(pattern=r"^(paper|lite)\Z")] = "paper"
    backbone: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]{0,64}\Z")] = ""
    weights: _PrintableText = ""
    drift: Annotated[float, Meta(ge=0, le=1)] = 0.0
    cpu_only: bool = False
    gated_on_openvino: bool = False
    bfloat16: bool = False
    built_by: _PrintableText = ""
    built_for: _PrintableText = ""
    format: int = FORMAT
    non_commercial: bool = False
    probe_outputs: _PrintableText = field(default="", repr=False)
    probe_tolerance: Annotated[float, Meta(ge=0, le=1e6)] = 0.0

    @property
    def stream(self) -> bool:
        """Whether the engine takes one frame at a time, rather than clips."""
        return self.state_size > 0

    @property
    def exact(self) -> bool:
        """Whether the engine differs from the reference network by floating-point rounding alone."""
        return self.precision != "int8" and self.share_deep == 1

    @property
    def has_key_frames(self) -> bool:
        """Whether frames take their deep features from another frame of the clip, which must be of the same shot."""
        return self.share_deep > 1 or (self.network == "lite" and not self.stream)

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        if self.stream:
            state = TensorSpec((1, self.state_size))
            return {"frame": TensorSpec((1, 1, self.size, self.size, 3), "uint8"), "before": state, "current": state}
        return {"clips": TensorSpec((self.max_batch, CLIP_FRAMES, self.size, self.size, 3), "uint8")}

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        """The maps, `check` with the mean logit of each of their rows, and for a stream engine the new state."""
        counts = {"saliency": 1 if self.stream else CLIP_FRAMES}
        if self.motion:
            counts["motion"] = 1 if self.stream else CLIP_FRAMES - 1
        tensors = {name: TensorSpec((self.max_batch, count, self.size, self.size)) for name, count in counts.items()}
        tensors["check"] = TensorSpec((self.max_batch, sum(counts.values()) * self.size))
        if self.stream:
            tensors["next"] = self.inputs["current"]
        return tensors

    def require_motion(self) -> None:
        if not self.motion:
            raise InputError("This engine has no motion head. Export it with --motion.")

    def require_tensors(self, shapes: Mapping[str, Sequence[object]], name: str) -> None:
        """Fail unless the graph called `name` has our tensors. In its `shapes`, a dynamic axis is not an integer."""
        expected = {key: tensor.shape for key, tensor in (self.inputs | self.outputs).items()}
        if shapes.keys() != expected.keys() or not all(_shapes_match(shapes[key], expected[key]) for key in expected):
            raise InputError(f"{name} is damaged: its tensors are not those in its metadata. {_GET_IT_AGAIN}")

    def dumps(self) -> str:
        """The text to store in a file. `checksum.with_checksum` fills in its placeholder once the file is complete."""
        # The format comes first, since `has_metadata` recognises our files by that.
        fields = {"format": FORMAT, **asdict(replace(self, format=FORMAT)), checksum.FIELD: checksum.PLACEHOLDER}
        return _MARKER + json.dumps(fields, separators=(",", ":"))

    @staticmethod
    def find(content: bytes | mmap.mmap, source: Path) -> "Spec | None":
        """Read the metadata in the `content` of the file `source`, and verify the file's checksum.

        The metadata is plain text in ONNX files, plans and .pt2 files alike, so no library is needed to find it.
        """
        start = content.rfind(_MARKER.encode())
        if start < 0:
            return None
        damaged = InputError(f"{source} is damaged, or was changed after it was written. {_GET_IT_AGAIN}")
        found = _METADATA.match(content, start)
        if not found:
            raise damaged
        try:
            fields = json.loads(found[0][len(_MARKER) :])
        except (ValueError, RecursionError) as error:
            raise damaged from error
        fields.pop(checksum.FIELD, None)
        spec = _parse(fields, source, _GET_IT_AGAIN)
        if not checksum.checksum_matches(content, slice(*found.span())):
            raise damaged
        return spec


def _shapes_match(shape: Sequence[object], expected: Sequence[int]) -> bool:
    # A dynamic axis is never compared with a number, because PyTorch would then fix it at that number.
    return len(shape) == len(expected) and all(
        not isinstance(have, int) or have == want for have, want in zip(shape, expected, strict=True)
    )


def _parse(stored: dict[str, Any], source: Path, fix: str) -> Spec:
    """Turn the stored fields of any released format into a Spec. An error about damage ends with the advice `fix`."""
    version = stored.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise InputError(f"{source} has engine format {version}, and this release reads {FORMAT}. Upgrade mam-vsod.")
    fields = migrate_engine_metadata(stored)
    try:
        if mismatched := fields.keys() ^ asdict(Spec()).keys():
            raise ValueError(f"the field {min(mismatched)!a:.40} is missing or unknown")
        spec = msgspec.convert(fields, Spec)
        _check_combinations(spec)
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(f"{source} is damaged: its metadata is invalid ({error}). {fix}") from error
    return spec


def _check_combinations(spec: Spec) -> None:
    """Check the limits that depend on other fields."""
    is_valid = {
        "state_size": spec.state_size <= _MAX_STATE_PER_PIXEL * spec.size**2,
        "max_batch": spec.max_batch == 1 or not spec.stream,
        "share_deep": spec.share_deep in ((1,) if spec.stream else (1, 2, 4)),
        "cpu_only": spec.precision == "int8" or not spec.cpu_only,
    }
    for name, valid in is_valid.items():
        if not valid:
            raise ValueError(f"{name} is impossible for this engine")


@contextmanager
def _mapped(path: Path) -> Iterator[bytes | mmap.mmap]:
    """Map a file into memory."""
    if not path.is_file():
        raise InputError(f"There is no engine file at {path}. Check the path, or make one with mam-export.")
    if not path.stat().st_size:  # An empty file cannot be mapped.
        yield b""
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content


def find_spec(path: Path) -> Spec | None:
    """The metadata in the file itself, or None if it has none. A damaged file is an error."""
    with _mapped(path) as content:
        spec = Spec.find(content, path)
    if spec and path.suffix.lower() == ".pt2" and not checksum.archive_is_intact(path):
        raise InputError(f"{path} is damaged. {_GET_IT_AGAIN}")
    return spec


def read_spec(path: Path) -> Spec:
    """An engine file's metadata. A plan from another tool has none, and takes that of the model.json beside it."""
    if spec := find_spec(path):
        return spec
    if path.suffix.lower() not in PLAN_SUFFIXES:
        raise InputError(f"{path} is truncated, or was not made by mam-export. {_GET_IT_AGAIN}")
    report = path.with_name("model.json")
    if not report.is_file():
        raise InputError(
            f"{path} is truncated, or was built by another tool. Copy it again, or put the model.json that "
            "mam-export wrote beside it."
        )
    fix = "Copy the one that came with the ONNX file."
    match load_report(report):
        case {"mam_vsod_report": version} if version > REPORT_FORMAT:
            raise InputError(f"{report} is from a later release. Upgrade mam-vsod.")
        case {"files": {"model.plan": {"bytes": size}}} if size == path.stat().st_size:
            # A plan of exactly the reported size is the export's own, so it should have had metadata.
            raise InputError(f"{path} is damaged: it has lost its metadata. {_GET_IT_AGAIN}")
        case {"engine": dict(fields)}:
            return _parse(fields, report, fix)
    raise InputError(f"{report} is damaged, or not from this release's mam-export. {fix}")


def load_report(path: Path) -> dict[str, Any] | None:
    """The content of a model.json, or None unless some release of mam-export wrote it."""
    with suppress(ValueError, RecursionError):
        report = json.loads(path.read_bytes()) if path.is_file() else None
        if isinstance(report, dict) and type(report.get("mam_vsod_report")) is int:
            return report
    return None


def has_metadata(path: Path) -> bool:
    """Whether any release of this toolkit wrote the engine file. It may have been damaged since."""
    with suppress(InputError, OSError), _mapped(path) as content:
        return content.rfind(_MARKER.encode() + b'{"format":') >= 0
    return False
