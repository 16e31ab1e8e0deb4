"""`mam-run`."""

import logging
import os
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from .command import ExitCode, command, progress_bar, say
from .errors import InputError
from .video.settings import Format, Mode, Settings


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"warning: {record.getMessage()}")


@contextmanager
def _warnings_shown(log: logging.Logger) -> Iterator[None]:
    log.addHandler(handler := _Warnings())
    try:
        with warnings.catch_warnings():
            # Pillow warns of tags that we do not use, and of sizes that we refuse anyway.
            warnings.filterwarnings("ignore", module=r"PIL\.")
            yield
    finally:
        log.removeHandler(handler)


@command
def main(
    inputs: Annotated[
        list[str], Argument(help="Videos, images, folders of frames or videos, camera:0, or stream URLs.")
    ],
    engine: Annotated[Path, Option(help="A .plan, .onnx or .pt2 file from mam-export.")],
    output: Annotated[
        str, Option("--output", "-o", metavar="FILE|DIR/", help="DIR/ names each output after its input.")
    ],
    mode: Mode = "overlay",
    format: Annotated[Format | None, Option(help="[default: from FILE, or else the mode]")] = None,
    background: Annotated[
        str | None, Option(help="For replace: an image, a video or a colour. [default: a green screen]")
    ] = None,
    blur: Annotated[float | None, Option(metavar="STRENGTH", help="For blur: from 0.1 to 10. [default: 1]")] = None,
    aspect: Annotated[str | None, Option(metavar="W:H", help="For crop: the output's shape. [default: 9:16]")] = None,
    raw: Annotated[bool, Option("--raw", help="Use the network's own map, without refinement.")] = False,
    fps: Annotated[
        float | None, Option(help="Take a folder of pictures as a video at this rate. [default: 25]")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace an existing FILE, or stale outputs in DIR/.")
    ] = False,
    device: Annotated[
        str | None, Option(help="cpu, cuda or cuda:N. [default: a GPU if the engine can use one]")
    ] = None,
    threads: Annotated[
        int | None, Option(min=1, help="Cores for each CPU engine. [default: all; with --ray, 1]")
    ] = None,
    hardware: Annotated[bool, Option(help="Use the GPU's codecs when the engine is on one.")] = True,
    ray: Annotated[str | None, Option(metavar="ADDRESS|local", help="Spread the inputs over a Ray cluster.")] = None,
) -> None:
    """Turn videos into masks, overlays, cut-outs or boxes. Ctrl-C ends a live source and keeps the recording."""
    from .engine import Engine
    from .video.batch import process_all
    from .video.job import log, process
    from .video.reading.discovery import survey
    from .video.reading.locations import is_folder

    settings = Settings(mode, format, background, fps, hardware, raw=raw, blur=blur, aspect=aspect)
    with _warnings_shown(log), progress_bar() as bar:
        frames_bar = bar.add_task("Frames", total=None, visible=not ray)

        def progress(done: int, total: int | None) -> None:
            if done == 1:
                bar.reset(frames_bar)
            bar.update(frames_bar, completed=done, total=total and max(done, total))

        if not output.endswith(("/", os.sep)) and not Path(output).is_dir():
            source = inputs[0]
            if len(inputs) > 1 or ray or (is_folder(source) and list(survey(Path(source)).entries) != [Path(source)]):
                raise InputError(
                    f"Several inputs, or --ray, need a folder as output. Give -o {output}/ with the slash."
                )
            with Engine(engine, device, threads) as opened:
                start = time.perf_counter()
                frames = process(source, output, opened, settings, overwrite, progress)
            rate = frames / (time.perf_counter() - start)
            say(f"Wrote {output}: {frames} frames at {rate:.1f} FPS on {opened.device}")
            return

        counts: Counter[str] = Counter()
        problems, damaged = [], []
        for outcome in process_all(inputs, output, engine, settings, overwrite, device, threads, ray, progress):
            counts[outcome.status] += 1
            if outcome.status == "done":
                say(f"Wrote {outcome.task.output}: {outcome.frames} frames")
                if outcome.damaged_frames:
                    damaged.append(outcome.damaged_frames)
                if outcome.message:
                    log.warning(outcome.message)
            elif outcome.status != "skipped":
                name = outcome.task.name
                named = name in outcome.message or outcome.status == "stale"
                problems.append(f"error: {outcome.message}" if named else f"error: {name}: {outcome.message}")
    summary = ", ".join(f"{counts[status]} {status}" for status in ("done", "skipped", "stale", "failed"))
    if damaged:
        summary += f". Damaged frames: {sum(damaged)}, in {len(damaged)} of those done"
    say("\n".join([*problems, summary]))
    if problems:
        raise Exit(ExitCode.BATCH_INCOMPLETE)
