"""`mam-eval`."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from runtime.command import command, progress_bar
from runtime.errors import InputError
from runtime.files import write_json

from .options import Backbone, Device, Json, json_draft
from .score_tables import print_scores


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
        draft = json_draft(stack, json)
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
