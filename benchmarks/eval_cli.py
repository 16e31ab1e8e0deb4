"""`mam-eval`."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from runtime.command import DeviceOption, LibraryOption, command, progress_bar
from runtime.errors import UsageError
from runtime.files import write_json

from .options import Backbone, Json, json_draft
from .score_tables import difference, print_scores


@command
def eval_main(
    data: Annotated[Path, Option(help="A labelled data set.")],
    engine: Annotated[list[Path] | None, Option(metavar="FILE...", help="Engine files, to compare.")] = None,
    ckpt: Annotated[Path | None, Option(help="A checkpoint, `lite` or `starter`, run in PyTorch.")] = None,
    pred: Annotated[Path | None, Option(help="A folder of <video>/<frame>.png.")] = None,
    refine: Annotated[bool, Option("--refine", help="Score refined maps, as mam-run draws them.")] = False,
    split: Annotated[str, Option(help="The list to use in DAVIS's layout.")] = "val",
    size: Annotated[int, Option(help="The input size for --ckpt.")] = 288,
    device: DeviceOption = None,
    library: LibraryOption = None,
    backbone_file: Backbone = None,
    json: Json = None,
) -> None:
    """Score with the authors' S-measure, MAE and max F, and with boundary F and flicker.

    An engine's motion head is scored too.
    """
    if not (engine or ckpt or pred):
        raise UsageError("There is nothing to score. Give --engine, --ckpt or --pred.")
    if refine and not (engine or ckpt):
        raise UsageError("--refine runs the network again, so it cannot improve --pred. Give --engine or --ckpt.")
    from mamnet.datasets import find_videos
    from runtime import Engine

    from . import accuracy

    videos = find_videos(data, split)
    with ExitStack() as stack:
        draft = json_draft(stack, json)
        engines = [stack.enter_context(Engine(path, device, library=library)) for path in engine or ()]
        networks = list(zip(engine or (), engines, strict=True))
        if ckpt:
            networks.append((ckpt, stack.enter_context(accuracy.checkpoint_engine(ckpt, size, device, backbone_file))))
        field = [(path, refine, accuracy.from_engine(opened, refine)) for path, opened in networks]
        if pred:
            field.append((pred, False, accuracy.from_folder(pred, videos)))
        moving = accuracy.with_motion_labels(videos)
        with_motion = {index: opened for index, opened in enumerate(engines) if opened.spec.motion and moving}
        frames = sum(len(video.frames) for video in len(field) * videos + len(with_motion) * moving)
        with progress_bar() as bar:
            advance = partial(bar.advance, bar.add_task("Frames", total=frames))
            results: list[dict[str, Any]] = [
                {"name": str(name), "refined": refined, **accuracy.evaluate(videos, source, advance)}
                for name, refined, source in field
            ]
            for result, (_, opened) in zip(results, networks, strict=False):
                result["library"] = opened.backend.library
            for index, opened in with_motion.items():
                results[index]["motion"] = accuracy.evaluate_motion(moving, opened, advance)
        for other in results[1:]:
            other["difference"] = difference(other, results[0])
        print_scores(results)
        if draft:
            write_json(draft, {"mam_vsod_scores": accuracy.FORMAT, **results[0], "others": results[1:]})
