"""`mam-train`."""

import os
from contextlib import closing
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from runtime.command import command, progress_bar, say
from runtime.errors import require

from .recipe import Backbone, Settings


@command
def main(
    out: Annotated[Path, Option(help="Folder for best.pth, the resumable state and TensorBoard's log.")],
    images: Annotated[list[Path] | None, Option(metavar="DIR...", help="Sets of labelled still images.")] = None,
    videos: Annotated[
        list[Path] | None, Option(metavar="DIR...", help="Sets of labelled videos. With --teacher, any footage.")
    ] = None,
    network: Annotated[
        Literal["paper", "lite"] | None, Option(help="[default: that of --ckpt, or lite with --teacher, or paper]")
    ] = None,
    teacher: Annotated[Path | None, Option(help="A checkpoint, `lite` or `starter`, that labels --videos.")] = None,
    teacher_backbone_file: Annotated[
        Path | None, Option(help="A shipped teacher's encoder, in place of the download.")
    ] = None,
    recipe: Annotated[Literal["paper", "quick"], Option(help="quick suits a frozen backbone on a CPU.")] = "paper",
    backbone: Annotated[Backbone | None, Option(help="[default: resnet101]")] = None,
    backbone_file: Annotated[Path | None, Option(help="The ResNet or lite's DINOv2, in place of the download.")] = None,
    shallow_file: Annotated[Path | None, Option(help="A new lite's MobileNet, in place of the download.")] = None,
    ckpt: Annotated[Path | None, Option(help="Fine-tune this checkpoint, `lite` or `starter`.")] = None,
    freeze_backbone: Annotated[bool, Option("--freeze-backbone", help="Leave the encoders as they are.")] = False,
    stage: Annotated[int | None, Option(min=1, max=2, help="Only stage 1 (stills) or 2 (clips).")] = None,
    size: Annotated[int, Option(help="Input size, a multiple of 32.")] = 288,
    epochs: Annotated[float | None, Option(help="Epochs of each stage. [default: 16, then 12; lite 6]")] = None,
    batch: Annotated[int | None, Option(help="Stills or clips for each GPU. [default: 18, then 4; lite 12]")] = None,
    lr: Annotated[float | None, Option(help="Learning rate outside the encoders. [default: the recipe's]")] = None,
    minutes: Annotated[float | None, Option(help="Fit the whole run into this much time.")] = None,
    holdout: Annotated[float, Option(help="Share of the videos kept for choosing best.pth.")] = 0.1,
    cache: Annotated[Path | None, Option(help="Folder for features and labels. [default: OUT/cache]")] = None,
    seed: int = 0,
) -> None:
    """Train a network. Run the same command again to resume, or under torchrun for several GPUs."""
    settings = Settings(
        out=out, images=tuple(images or ()), videos=tuple(videos or ()), recipe=recipe, backbone=backbone,
        backbone_file=backbone_file, ckpt=ckpt, freeze_backbone=freeze_backbone, stage=stage, size=size,
        epochs=epochs, batch=batch, lr=lr, minutes=minutes, holdout=holdout, seed=seed, network=network,
        teacher=teacher, teacher_backbone_file=teacher_backbone_file, shallow_file=shallow_file, cache=cache,
    )  # fmt: skip
    require("tensorboard")  # First, since only its error names the train extra, which brings all the rest.
    require("py_sod_metrics")  # Without it, the run would fail only at the end of its first epoch.
    from .loop import train
    from .step_log import StepLog

    with progress_bar() as bar, closing(StepLog(out / "log", bar)) as log:
        best = train(settings, log.add, say, bar)
    if best.exists() and int(os.environ.get("RANK", 0)) == 0:  # torchrun numbers its processes in RANK.
        say(f"Done: {best}")


if __name__ == "__main__":
    main()
