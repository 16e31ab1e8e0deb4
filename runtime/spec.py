"""What an engine file says about itself, and the tensors that follow from that."""

import json
import mmap
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from . import digest
from .clips import CLIP_FRAMES
from .errors import InputError, UsageError

FORMAT = 3
REPORT_FORMAT = 1  # Of model.json.
MAX_SIZE = 1024
PRECISION_BITS = {"fp32": 32, "fp16": 16, "int8": 8}
PLAN_SUFFIXES = (".plan", ".engine", ".trt")
_MOST_CLIPS = 256  # In a batch. mam-bench's baselines go beyond what mam-export allows.
_MOST_STATE = 256  # Values for each pixel: several times what any of the networks keeps.
STATES = ("before", "current", "next")
_MARKER = "mam-vsod:"
_PATTERN = re.compile(_MARKER.encode() + rb"\{[^{}]{1,2000}\}")
# In an earlier format, or in the model.json of an earlier release.
_MAY_BE_MISSING = {"network", "bfloat16", "gated_on_openvino", "format"}
_GET_IT_AGAIN = "Copy or export it again."


def check_size(size: int, smallest: int = 32) -> None:
    if size % 32 or not smallest <= size <= MAX_SIZE:
        raise UsageError(f"--size is {size}. Give a multiple of 32 from {smallest} to {MAX_SIZE}.")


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
    gated_on_openvino: bool = False  # Whether that graph passed the accuracy gate there, or else on ONNX Runtime.
    bfloat16: bool = False  # Whether the export found that a CPU may compute its floating-point part in bfloat16.
    built_by: str = ""  # Of a plan: the module and its version.
    built_for: str = ""  # Of a plan: the GPUs.
    format: int = FORMAT  # Of the file that this was read from.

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

    def require_tensors(self, shapes: Mapping[str, Sequence[object]], name: str) -> None:
        """Hold the description against the `shapes` of a graph's inputs and outputs. A free axis is not a number."""
        described = {key: tensor.shape for key, tensor in (self.inputs | self.outputs).items()}
        if shapes.keys() != described.keys() or not all(_fits(shapes[key], described[key]) for key in described):
            raise InputError(f"{name} is damaged: its tensors are not those that it describes. {_GET_IT_AGAIN}")

    def dumps(self) -> str:
        """The description, with a blank that `digest.with_digest` fills in once the file is complete."""
        fields = {"format": FORMAT, **asdict(replace(self, format=FORMAT)), digest.FIELD: digest.BLANK}
        return _MARKER + json.dumps(fields, separators=(",", ":"))

    @staticmethod
    def find(content: bytes | mmap.mmap, source: Path) -> "Spec | None":
        """The description in `content`. It is plain text in all three kinds of file, so no library is needed.

        It is an error if its values are impossible, or if its digest is not that of `content`.
        """
        if (start := content.rfind(_MARKER.encode())) < 0:
            return None
        damaged = InputError(f"{source} is damaged, or was changed after it was written. {_GET_IT_AGAIN}")
        if not (found := _PATTERN.match(content, start)):
            raise damaged
        try:
            fields = json.loads(found[0][len(_MARKER) :])
            version = fields["format"]
        except (ValueError, KeyError, RecursionError) as error:
            raise damaged from error
        if type(version) is not int or version < 1:
            raise damaged
        if version > FORMAT:
            raise InputError(
                f"{source} has engine format {version}, and this release reads {FORMAT}. Upgrade mam-vsod."
            )
        fields.pop(digest.FIELD, None)
        spec = _checked(fields, source, _GET_IT_AGAIN)
        if not digest.digest_matches(content, slice(*found.span())):
            raise damaged
        return spec


def _fits(shape: Sequence[object], described: Sequence[int]) -> bool:
    # A free axis is never compared: PyTorch would take the comparison as fixing it.
    return len(shape) == len(described) and all(
        not isinstance(have, int) or have == want for have, want in zip(shape, described, strict=True)
    )


def _checked(fields: dict[str, Any], source: Path, fix: str) -> Spec:
    """Buffers are sized and cache files named from these values, so none is taken on trust."""

    def damaged(how: str) -> InputError:
        return InputError(f"{source} is damaged: its description {how}. {fix}")

    def impossible(name: str) -> InputError:
        return damaged(f"gives {name} as {fields[name]!a:.40}")

    defaults = asdict(Spec())
    if unknown := fields.keys() - defaults.keys():
        raise damaged(f"has the unknown field {min(unknown)!a:.40}")
    if missing := defaults.keys() - fields.keys() - _MAY_BE_MISSING:
        raise damaged(f"lacks {min(missing)}")
    for name, value in fields.items():
        # Tools that rewrite JSON turn 0.0 into 0.
        if type(value) is not type(defaults[name]) and not (name == "drift" and type(value) is int):
            raise impossible(name)
    spec = Spec(**fields)
    if "gated_on_openvino" not in fields:  # Before format 3, only these exports used OpenVINO.
        spec = replace(spec, gated_on_openvino=spec.cpu_only and (spec.network == "lite" or spec.bfloat16))
    possible = {
        "size": 32 <= spec.size <= MAX_SIZE and spec.size % 32 == 0,
        "state_size": 0 <= spec.state_size <= _MOST_STATE * spec.size**2,
        "max_batch": 1 <= spec.max_batch <= (1 if spec.stream else _MOST_CLIPS),
        "precision": spec.precision in ("fp32", "fp16", "int8"),
        "share_deep": spec.share_deep in ((1,) if spec.stream else (1, 2, 4)),
        "network": spec.network in ("paper", "lite"),
        "backbone": re.fullmatch(r"[\w.-]{0,64}", spec.backbone, re.ASCII),
        "drift": 0 <= spec.drift <= 1,
        "cpu_only": spec.precision == "int8" or not spec.cpu_only,
        **{name: fields[name].isprintable() for name in ("weights", "built_by", "built_for")},
    }
    for name, is_possible in possible.items():
        if not is_possible:
            raise impossible(name)
    return spec


@contextmanager
def _content_of(path: Path) -> Iterator[bytes | mmap.mmap]:
    if not path.is_file():
        raise InputError(f"There is no engine file at {path}. Check the path, or make one with mam-export.")
    if not path.stat().st_size:
        yield b""
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content


def find_spec(path: Path) -> Spec | None:
    """The description in the file itself. It is an error if the file is damaged."""
    with _content_of(path) as content:
        spec = Spec.find(content, path)
    if spec and path.suffix.lower() == ".pt2" and not digest.archive_is_whole(path):
        raise InputError(f"{path} is damaged. {_GET_IT_AGAIN}")
    return spec


def load_report(path: Path) -> dict[str, Any] | None:
    """The content of a model.json, or None unless some release of mam-export wrote it."""
    with suppress(ValueError, RecursionError):
        report = json.loads(path.read_bytes()) if path.is_file() else None
        if isinstance(report, dict) and type(report.get("mam_vsod_report")) is int:
            return report
    return None


def find_reported_spec(plan: Path) -> Spec | None:
    """The description in the model.json beside a plan. It stands in where trtexec or Polygraphy built the plan."""
    path, fix = plan.with_name("model.json"), "Copy the one that came with the ONNX file."
    if not path.is_file():
        return None
    match load_report(path):
        case {"mam_vsod_report": version} if version > REPORT_FORMAT:
            raise InputError(f"{path} is from a later release. Upgrade mam-vsod.")
        case {"files": {"model.plan": {"bytes": size}}} if size == plan.stat().st_size:
            raise InputError(f"{plan} is damaged: it has lost its description. {_GET_IT_AGAIN}")
        case {"engine": dict(fields)}:
            return _checked(fields, path, fix)
    raise InputError(f"{path} is damaged, or not from this release's mam-export. {fix}")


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
    raise InputError(f"{path} is truncated, or was not made by mam-export. {_GET_IT_AGAIN}")


def has_description(path: Path) -> bool:
    """Whether any release of this toolkit wrote the engine file. It may have been damaged since."""
    with suppress(InputError, OSError), _content_of(path) as content:
        return content.rfind(_MARKER.encode() + b'{"format":') >= 0
    return False
