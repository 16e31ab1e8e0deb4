"""What an engine file says about itself, and the tensors that follow from that."""

import json
import mmap
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from .clips import CLIP_FRAMES
from .errors import InputError

FORMAT = 2
REPORT_FORMAT = 1  # Of model.json.
MAX_SIZE = 1024
PLAN_SUFFIXES = (".plan", ".engine", ".trt")
STATES = ("before", "current", "next")
_MARKER = "mam-vsod:"
_PATTERN = re.compile(_MARKER.encode() + rb"\{[^{}]{1,2000}\}")


def check_size(size: int, smallest: int = 32) -> None:
    if size % 32 or not smallest <= size <= MAX_SIZE:
        raise InputError(f"--size is {size}. Give a multiple of 32 from {smallest} to {MAX_SIZE}.")


@dataclass(frozen=True)
class TensorSpec:
    """The first axis of `shape` is the largest batch."""

    shape: tuple[int, ...]
    dtype: str = "float32"

    def at(self, batch: int) -> tuple[int, ...]:
        return (batch, *self.shape[1:])


@dataclass(frozen=True)
class Spec:
    """Stored inside every engine file, so that the file alone is enough."""

    size: int = 288
    max_batch: int = 1
    precision: str = "fp32"  # Or fp16, or int8.
    motion: bool = False
    state_size: int = 0  # Values that a stream engine keeps for each frame. Zero for a clip engine.
    share_deep: int = 1
    network: str = "paper"  # Or lite.
    backbone: str = ""
    weights: str = ""  # A digest of the checkpoint's tensors.
    drift: float = 0.0  # Of INT8 or shared features: the mean error against PyTorch on the probe clip, at export.
    cpu_only: bool = False  # The INT8 graph for CPUs, which TensorRT cannot build.
    bfloat16: bool = False  # Whether the export found that a CPU may compute its floating-point part in bfloat16.
    built_by: str = ""  # Of a plan: the module and its version.
    built_for: str = ""  # Of a plan: the GPUs.

    @property
    def stream(self) -> bool:
        return self.state_size > 0

    @property
    def exact(self) -> bool:
        """Whether it differs from the reference network by rounding alone."""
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
        counts = {"saliency": 1 if self.stream else CLIP_FRAMES}
        if self.motion:
            counts["motion"] = 1 if self.stream else CLIP_FRAMES - 1
        return {
            **{name: TensorSpec((self.max_batch, count, self.size, self.size)) for name, count in counts.items()},
            "check": TensorSpec((self.max_batch, sum(counts.values()) * self.size)),
            **({"next": self.inputs["current"]} if self.stream else {}),
        }

    def require_motion(self) -> None:
        if not self.motion:
            raise InputError("This engine has no motion head. Export it with --motion.")

    def dumps(self) -> str:
        return _MARKER + json.dumps({"format": FORMAT, **asdict(self)}, separators=(",", ":"))

    @staticmethod
    def find(content: bytes | mmap.mmap, source: Path) -> "Spec | None":
        """The description in `content`. It is plain text in all three kinds of file, so no library is needed."""
        found = _PATTERN.search(content, max(content.rfind(_MARKER.encode()), 0))
        if not found:
            return None
        try:
            fields = json.loads(found[0][len(_MARKER) :])
            version = fields.pop("format")
            if version <= FORMAT:
                return Spec(**fields)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{source} is damaged. Copy or export it again.") from error
        raise InputError(f"{source} has engine format {version}, and this release reads {FORMAT}. Upgrade mam-vsod.")


def find_spec(path: Path) -> Spec | None:
    if not path.is_file():
        raise InputError(f"There is no engine file at {path}. Check the path, or make one with mam-export.")
    if not path.stat().st_size:
        return None
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return Spec.find(content, path)


def find_reported_spec(plan: Path) -> Spec | None:
    """The description in the model.json beside a plan. It stands in where trtexec or Polygraphy built the plan."""
    path = plan.with_name("model.json")
    if not path.is_file():
        return None
    try:
        report = json.loads(path.read_bytes())
        if report["mam_vsod_report"] <= REPORT_FORMAT:
            return Spec(**report["engine"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is damaged, or not from this release's mam-export. Copy the one that came with the ONNX file."
        ) from error
    raise InputError(f"{path} is from a later release. Upgrade mam-vsod.")


def read_spec(path: Path) -> Spec:
    if spec := find_spec(path):
        return spec
    if path.suffix.lower() in PLAN_SUFFIXES:
        if spec := find_reported_spec(path):
            return spec
        raise InputError(
            f"{path} is truncated, or was built by another tool. Copy it again, or put the model.json that "
            "mam-export wrote beside it."
        )
    raise InputError(f"{path} is truncated, or was not made by mam-export. Copy or export it again.")


def has_description(path: Path) -> bool:
    """Whether any release of this toolkit wrote the file."""
    try:
        return find_spec(path) is not None
    except InputError:
        return True
