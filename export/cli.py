"""`mam-export` and `mam-build`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from runtime.command import FIELDS_AS_OPTIONS, POSITIONAL, SEVERAL_VALUES, Command, say
from runtime.streams import show

from .options import Options

_DEFAULTS = Options()


@Command
def export_main(*, options: Annotated[Options, FIELDS_AS_OPTIONS] = _DEFAULTS) -> None:
    """Turn a checkpoint into verified ONNX and TensorRT engines."""
    from .pipeline import export_model

    report = export_model(options, say, bars=True)
    for file in report.files:
        print(file)
    for name, cause in report.not_written.items():
        show(f"Did not write {Path(options.out, name)}. {cause}")
    show(f"Wrote {Path(options.out, 'model.json')}")


@Command
def build_main(
    onnx: Annotated[Path, POSITIONAL],
    /,
    *,
    output: Annotated[Path | None, Parameter(alias="-o")] = None,
    target: Annotated[Sequence[str], SEVERAL_VALUES] = (),
    device: str | None = None,
) -> None:
    """Build a TensorRT plan on the machine that will run it. This needs no PyTorch.

    Args:
        onnx: model.onnx from mam-export, or model.trt.onnx for INT8.
        output: The plan to write. By default model.plan, beside the ONNX file.
        target: Build a TensorRT-RTX plan for these GPU architectures, such as sm89, or `current`.
        device: The GPU to build and verify on, as cuda:N, or cpu to use none. By default the first GPU.
    """
    from .build import build

    print(build(onnx, output, target, device))
