"""What to export."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, get_args

from cyclopts import Parameter

from runtime.backends import check_device
from runtime.command import SEVERAL_VALUES
from runtime.errors import UsageError
from runtime.files import StrPath
from runtime.spec import check_size

Backend = Literal["auto", "tensorrt", "onnx", "torch"]
RangeMethod = Literal["minmax", "percentile", "entropy"]

# The command line gives the first type of a union. As a Path, an empty --ckpt is an error rather than the default.
_AnyPath = Path | StrPath

BACKENDS, RANGE_METHODS = get_args(Backend), get_args(RangeMethod)
MAX_BATCH = 64
_TENSORRT_MAX_ELEMENTS = 2**31


@dataclass(frozen=True)
class Options:
    """The options of `mam-export` and `export_model`.

    Args:
        ckpt: A .pth, .pt or .safetensors checkpoint, or the shipped weights `lite` or `starter`. By default lite.
        out: The folder for model.onnx, model.plan and model.json.
        fp16: Compute in FP16 on a GPU, and in bfloat16 on a CPU that has it, if that is accurate enough.
        int8: Compute in INT8. This needs --calib.
        share_deep: With 2 or 4, run the deep layers on only one frame in that many. This needs --calib.
        calib: Videos, folders of frames or a labelled data set, for calibration and for the accuracy gate.
        ranges: How the INT8 range of each tensor is chosen.
        tolerance: The loss of accuracy that the gate allows for --int8 and --share-deep. 1 accepts anything.
        stream: Make an engine that takes one frame at a time, and not clips of four.
        motion: Include the motion head.
        max_batch: The most clips that the engine runs at once.
        size: The network's input size in pixels, a multiple of 32.
        backend: What to write. `auto` writes ONNX, and also a plan if TensorRT works on this machine.
        targets: Build a TensorRT-RTX plan for these GPU architectures, such as sm89, or `current`.
        backbone_file: A local copy of the shipped weights' encoder, in place of the download.
        device: The GPU to build and verify on, as cuda:N, or cpu to use none. By default the first GPU.
        overwrite: Remove an earlier export's engines, even those that this export does not replace. Also replace the
            --worst-frames image.
        worst_frames: Write a PNG image of the --calib frames on which the accuracy gate found the largest errors.
    """

    ckpt: _AnyPath | None = None
    out: _AnyPath = "."
    fp16: bool = False
    int8: bool = False
    share_deep: int = 1
    calib: Annotated[Sequence[_AnyPath], SEVERAL_VALUES] = ()
    ranges: RangeMethod = "minmax"
    tolerance: float | None = None
    stream: bool = False
    motion: bool = False
    max_batch: int = 1
    size: int = 288
    backend: Backend = "auto"
    targets: Annotated[Sequence[str], SEVERAL_VALUES, Parameter(name="--target")] = ()
    backbone_file: _AnyPath | None = None
    device: str | None = None
    overwrite: bool = False
    worst_frames: _AnyPath | None = None

    def __post_init__(self) -> None:
        self._check_values()
        self._check_combinations()

    def _check_values(self) -> None:
        check_size(self.size)
        check_device(self.device)
        if self.backend not in BACKENDS:
            raise UsageError(f"There is no back end {self.backend!r}. Choose from {', '.join(BACKENDS)}.")
        if self.ranges not in RANGE_METHODS:
            raise UsageError(f"There is no method {self.ranges!r}. Choose from {', '.join(RANGE_METHODS)}.")
        if self.share_deep not in (1, 2, 4):
            raise UsageError(f"--share-deep is {self.share_deep}. Give 2 or 4.")
        if not 1 <= self.max_batch <= MAX_BATCH:
            raise UsageError(f"--max-batch is {self.max_batch}. Give 1 to {MAX_BATCH}.")
        if self.tolerance is not None and not 0 <= self.tolerance <= 1:
            raise UsageError(f"--tolerance is {self.tolerance}. Give 0 to 1.")
        if isinstance(self.calib, str) or isinstance(self.targets, str):
            raise UsageError("calib and targets are lists. Put the value in one.")

    def _check_combinations(self) -> None:
        elements_per_pixel = 512 if self.motion else 256  # In the largest tensor, for each pixel of one frame.
        if self.max_batch * self.size**2 * elements_per_pixel >= _TENSORRT_MAX_ELEMENTS:
            raise UsageError(
                f"--max-batch {self.max_batch} at --size {self.size} makes tensors too large for TensorRT. Lower one."
            )
        if self.stream and self.share_deep > 1:
            raise UsageError("--share-deep shares within a clip, and --stream has no clips. Choose one.")
        if self.stream and self.max_batch > 1:
            raise UsageError("--stream takes one frame at a time. Leave --max-batch out.")
        needs_gate = self.int8 or self.share_deep > 1
        if needs_gate and not self.calib:
            raise UsageError(
                f"{'--int8' if self.int8 else '--share-deep'} needs real footage to be checked on. "
                "Add --calib with videos, frame folders or a labelled data set like those it will see."
            )
        if self.tolerance is not None and not needs_gate:
            raise UsageError("--tolerance is for --int8 and --share-deep. Leave it out.")
        if self.worst_frames and not needs_gate:
            raise UsageError("--worst-frames is for --int8 and --share-deep. Leave it out.")
        if self.worst_frames and Path(self.worst_frames).suffix.lower() != ".png":
            raise UsageError(f"--worst-frames is {self.worst_frames}. Give a name that ends in .png.")
        if self.int8 and self.backend == "torch":
            raise UsageError("The torch back end has no INT8. Use --fp16, or another back end.")
        if self.targets and self.backend in ("onnx", "torch"):
            raise UsageError("--target is for a TensorRT plan. Leave it or --backend out.")

    @property
    def requires_plan(self) -> bool:
        return self.backend == "tensorrt" or bool(self.targets)

    @property
    def precision(self) -> str:
        return "int8" if self.int8 else "fp16" if self.fp16 else "fp32"
