"""`mam-bench` and `mam-eval`."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from runtime.command import command, progress_bar, say
from runtime.errors import AccuracyError, InputError
from runtime.files import atomic, write_json

from .tables import print_scores, print_speed

Json = Annotated[Path | None, Option("--json", metavar="FILE", help="Record the result.")]
Backbone = Annotated[Path | None, Option(help="The shipped weights' encoder, in place of the download.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. [default: a GPU if the engine can use one]")]


def _draft(stack: ExitStack, json: Path | None) -> Path | None:
    """Opened before the work, so that an unwritable folder fails at once."""
    if json and json.exists() and json.suffix.lower() != ".json":
        raise InputError(f"--json would replace {json}. Give a name that ends in .json.")
    return stack.enter_context(atomic(json)) if json else None


@command
def bench_main(
    engine: Annotated[list[Path], Option(metavar="FILE...", help="Engine files made from one checkpoint.")],
    ckpt: Annotated[Path | None, Option(help="That checkpoint. [default: the one that model.json names]")] = None,
    batch: Annotated[list[int] | None, Option(metavar="N...", help="More batch sizes to measure FPS at.")] = None,
    runs: Annotated[int | None, Option(min=1, help="Timed runs. [default: 10 on a CPU, 200 on a GPU]")] = None,
    device: Device = None,
    compile: Annotated[bool, Option(help="On a GPU, include torch.compile, which tunes for minutes.")] = True,
    memory: Annotated[bool, Option(help="Measure peak memory, in a fresh process for each row.")] = True,
    backbone_file: Backbone = None,
    json: Json = None,
) -> None:
    """Print the paper's MACs and latency table for this machine. Exits with 1 if an engine's results are off."""
    from .speed import benchmark

    with ExitStack() as stack:
        draft = _draft(stack, json)
        result = benchmark(engine, ckpt, batch or (), runs, device, compile, memory, say, backbone_file)
        print_speed(result)
        if draft:
            write_json(draft, result)
    advice = "Export or build it again."
    if failed := [row for row in result["rows"] if row["parity"] is False]:
        raise AccuracyError(
            " ".join(f"{row['name']} is too far from PyTorch. {row.get('second_opinion', advice)}" for row in failed)
        )


@command
def eval_main(
    data: Annotated[Path, Option(help="A labelled data set.")],
    engine: Annotated[list[Path] | None, Option(metavar="FILE...", help="Engine files, to set side by side.")] = None,
    ckpt: Annotated[Path | None, Option(help="A checkpoint, `lite` or `starter`, run in PyTorch.")] = None,
    pred: Annotated[Path | None, Option(help="A folder of <video>/<frame>.png.")] = None,
    split: Annotated[str, Option(help="The list to use in DAVIS's layout.")] = "val",
    size: Annotated[int, Option(help="The input size for --ckpt.")] = 288,
    device: Device = None,
    backbone_file: Backbone = None,
    json: Json = None,
) -> None:
    """Score with S-measure, MAE and max F, by the authors' protocol. An engine's motion head is scored too."""
    if not (engine or ckpt or pred):
        raise InputError("There is nothing to score. Give --engine, --ckpt or --pred.")
    from mamnet.datasets import find_videos
    from runtime import Engine

    from . import accuracy

    videos = find_videos(data, split)
    with ExitStack() as stack:
        draft = _draft(stack, json)
        engines = [stack.enter_context(Engine(path, device)) for path in engine or ()]
        field = [(path, accuracy.from_engine(opened)) for path, opened in zip(engine or (), engines, strict=True)]
        if ckpt:
            field.append((ckpt, accuracy.from_engine(accuracy.checkpoint_engine(ckpt, size, device, backbone_file))))
        if pred:
            field.append((pred, accuracy.from_folder(pred, videos)))
        moving = accuracy.with_motion_labels(videos)
        with_motion = {index: opened for index, opened in enumerate(engines) if opened.spec.motion and moving}
        frames = sum(len(video.frames) for video in len(field) * videos + len(with_motion) * moving)
        with progress_bar() as bar:
            advance = partial(bar.advance, bar.add_task("Frames", total=frames))
            results = [{"name": str(name), **accuracy.evaluate(videos, source, advance)} for name, source in field]
            for index, opened in with_motion.items():
                results[index]["motion"] = accuracy.evaluate_motion(moving, opened, advance)
        print_scores(results)
        if draft:
            write_json(draft, {"mam_vsod_scores": accuracy.FORMAT, **results[0], "others": results[1:]})
