"""`mam-train`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from runtime.command import command, progress_bar, say
from runtime.errors import require

from .recipe import Settings

LINES_PER_RUN = 50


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
    backbone: Annotated[
        Literal["resnet18", "resnet34", "resnet50", "resnet101"] | None, Option(help="[default: resnet101]")
    ] = None,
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
    require("py_sod_metrics")
    from torch.utils.tensorboard import SummaryWriter

    from .loop import Step, train

    with ExitStack() as stack:
        bar = stack.enter_context(progress_bar())
        task = bar.add_task("Starting", total=1000, unit="‰/s")
        writer: SummaryWriter | None = None
        losses: list[float] = []
        lines = 0

        def report(step: Step) -> None:
            nonlocal writer, lines
            count = step.position.total_steps
            writer = writer or stack.enter_context(SummaryWriter(str(out / "log"), purge_step=count))
            figures = step.score.figures() if step.score else {}
            for name, value in {"loss": step.loss, "lr": step.lr, **figures}.items():
                writer.add_scalar(name, value, count)
            losses.append(step.loss)
            status = f"stage {step.position.stage + 1}, step {count}, loss {sum(losses) / len(losses):.3f}"
            bar.update(task, completed=int(1000 * step.progress), description=status)
            if figures or int(step.progress * LINES_PER_RUN) > lines:
                scores = "".join(f", held-out {name} {value:.4f}" for name, value in figures.items())
                say(f"{step.progress:4.0%} {status}, {step.position.total_frames} frames{scores}")
                lines = int(step.progress * LINES_PER_RUN)
                losses.clear()

        best = train(settings, report, say)
    if writer or best.exists():
        say(f"Done: {best}")


if __name__ == "__main__":
    main()
