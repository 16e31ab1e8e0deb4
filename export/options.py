"""What to export."""

from collections.abc import Sequence
from dataclasses import dataclass

from runtime.backends import check_device
from runtime.errors import UsageError
from runtime.files import StrPath
from runtime.spec import check_size

MAX_BATCH = 64
BACKENDS = ("auto", "tensorrt", "onnx", "torch")
RANGE_METHODS = ("minmax", "percentile", "entropy")


@dataclass(frozen=True)
class Options:
    """The options of `mam-export`. Without `ckpt`, the lite network's shipped weights are exported."""

    ckpt: StrPath | None = None
    out: StrPath = "."
    fp16: bool = False
    int8: bool = False
    share_deep: int = 1
    calib: Sequence[StrPath] = ()
    ranges: str = RANGE_METHODS[0]
    tolerance: float | None = None
    stream: bool = False
    motion: bool = False
    max_batch: int = 1
    size: int = 288
    backend: str = "auto"
    targets: Sequence[str] = ()
    backbone_file: StrPath | None = None
    device: str | None = None

    def __post_init__(self) -> None:
        check_size(self.size)
        check_device(self.device)
        inexact = "--int8" if self.int8 else "--share-deep" if self.share_deep > 1 else None
        faults = [
            (
                self.backend not in BACKENDS,
                f"There is no back end {self.backend!r}. Choose from {', '.join(BACKENDS)}.",
            ),
            (
                self.ranges not in RANGE_METHODS,
                f"There is no method {self.ranges!r}. Choose from {', '.join(RANGE_METHODS)}.",
            ),
            (self.share_deep not in (1, 2, 4), f"--share-deep is {self.share_deep}. Give 2 or 4."),
            (not 1 <= self.max_batch <= MAX_BATCH, f"--max-batch is {self.max_batch}. Give 1 to {MAX_BATCH}."),
            (
                self.max_batch * self.size**2 * (512 if self.motion else 256) >= 2**31,
                f"--max-batch {self.max_batch} at --size {self.size} makes tensors too large for TensorRT. Lower one.",
            ),
            (
                self.stream and self.share_deep > 1,
                "--share-deep shares within a clip, and --stream has no clips. Choose one.",
            ),
            (self.stream and self.max_batch > 1, "--stream takes one frame at a time. Leave --max-batch out."),
            (
                inexact and not self.calib,
                f"{inexact} needs real footage to be checked on. "
                "Add --calib with videos, frame folders or a labelled data set like those it will see.",
            ),
            (self.tolerance is not None and not inexact, "--tolerance is for --int8 and --share-deep. Leave it out."),
            (not 0 <= (self.tolerance or 0) <= 1, f"--tolerance is {self.tolerance}. Give 0 to 1."),
            (self.int8 and self.backend == "torch", "The torch back end has no INT8. Use --fp16, or another back end."),
            (
                self.targets and self.backend in ("onnx", "torch"),
                "--target is for a TensorRT plan. Leave it or --backend out.",
            ),
            (
                isinstance(self.calib, str) or isinstance(self.targets, str),
                "calib and targets are lists. Put the value in one.",
            ),
        ]
        for fault, message in faults:
            if fault:
                raise UsageError(message)

    @property
    def requires_plan(self) -> bool:
        return self.backend == "tensorrt" or bool(self.targets)

    @property
    def precision(self) -> str:
        return "int8" if self.int8 else "fp16" if self.fp16 else "fp32"
