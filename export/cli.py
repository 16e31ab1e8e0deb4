"""`mam-export` and `mam-build`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from runtime.command import command, say

from .options import Options

Targets = Annotated[
    list[str] | None,
    Option("--target", metavar="SM...", help="GPUs for a TensorRT-RTX plan, such as sm89, or current."),
]
Device = Annotated[
    str | None, Option(help="The GPU to build and check on, as cuda:N, or cpu to use none. [default: the first]")
]


@command
def export_main(
    ckpt: Annotated[
        Path | None, Option(help="A .pth, .pt or .safetensors file, `lite` or `starter`. [default: lite]")
    ] = None,
    fp16: Annotated[bool, Option("--fp16", help="Compute in FP16 on a GPU.")] = False,
    int8: Annotated[bool, Option("--int8", help="Compute in INT8. Needs --calib.")] = False,
    share_deep: Annotated[
        int, Option(metavar="2|4", help="Run deep layers on one frame in 2 or 4. Needs --calib.")
    ] = 1,
    calib: Annotated[list[Path] | None, Option(metavar="PATH...", help="Videos, frame folders or a data set.")] = None,
    ranges: Annotated[
        Literal["minmax", "percentile", "entropy"], Option(help="How INT8 ranges are chosen.")
    ] = "minmax",
    tolerance: Annotated[float | None, Option(help="The accuracy gate's limit. 1 accepts anything.")] = None,
    stream: Annotated[bool, Option("--stream", help="An engine that takes one frame at a time.")] = False,
    motion: Annotated[bool, Option("--motion", help="Include the motion head.")] = False,
    max_batch: Annotated[int, Option(help="Clips that run at once.")] = 1,
    size: Annotated[int, Option(help="The network's input size, a multiple of 32.")] = 288,
    backend: Annotated[
        Literal["auto", "tensorrt", "onnx", "torch"],
        Option(help="auto writes ONNX, and a plan if TensorRT works here."),
    ] = "auto",
    target: Targets = None,
    device: Device = None,
    backbone_file: Annotated[
        Path | None, Option(help="The shipped weights' encoder, in place of the download.")
    ] = None,
    out: Annotated[Path, Option(help="Folder for model.onnx, model.plan and model.json.")] = Path(),
) -> None:
    """Turn a checkpoint into checked ONNX and TensorRT engines."""
    options = Options(
        ckpt=ckpt, out=out, fp16=fp16, int8=int8, share_deep=share_deep, calib=calib or (), ranges=ranges,
        tolerance=tolerance, stream=stream, motion=motion, max_batch=max_batch, size=size, backend=backend,
        targets=target or (), backbone_file=backbone_file, device=device,
    )  # fmt: skip
    from .pipeline import export_model

    report = export_model(options, say, bars=True)
    for file in report.files:
        print(file)
    for name, cause in report.not_written.items():
        print(f"Did not write {out / name}. {cause}")
    print(f"Wrote {out / 'model.json'}")


@command
def build_main(
    onnx: Annotated[Path, Argument(help="model.onnx from mam-export, or with INT8 model.trt.onnx.")],
    output: Annotated[Path | None, Option("--output", "-o", help="[default: model.plan beside it]")] = None,
    target: Targets = None,
    device: Device = None,
) -> None:
    """Build a TensorRT plan on the machine that will run it. Needs no torch."""
    from .build import build

    print(build(onnx, output, target or (), device))
