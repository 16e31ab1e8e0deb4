"""`mam-run`."""

import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from .command import OPTIONAL_JSON_FILE, DeviceOption, ExitCode, LibraryOption, command, progress_bar, say
from .errors import UsageError
from .files import STANDARD_STREAM
from .video.settings import Format, Mode, Settings, mode_for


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


@contextmanager
def _frames_shown(hidden: bool) -> Iterator[Callable[[int, int | None], None]]:
    with progress_bar(quiet=hidden) as bar:
        task = bar.add_task("Frames", total=None)

        def progress(done: int, total: int | None) -> None:
            if done == 1:
                bar.reset(task)
            bar.update(task, completed=done, total=total and max(done, total))

        yield progress


@command
def main(
    inputs: Annotated[
        list[str],
        Argument(help="Videos, images, folders of frames or videos, camera:0, stream URLs, or - for standard input."),
    ],
    engine: Annotated[Path, Option(help="A .plan, .onnx or .pt2 file from mam-export.")],
    output: Annotated[
        str,
        Option("--output", "-o", metavar="FILE|DIR/|-", help="DIR/ names each output after its input. - prints boxes."),
    ],
    mode: Annotated[Mode | None, Option(help="[default: boxes for jsonl and -, or else overlay]")] = None,
    format: Annotated[Format | None, Option(help="[default: from FILE, or else the mode]")] = None,
    background: Annotated[
        str | None, Option(help="For replace: an image, a video or a colour. [default: a green screen]")
    ] = None,
    blur: Annotated[float | None, Option(metavar="STRENGTH", help="For blur: from 0.1 to 10. [default: 1]")] = None,
    aspect: Annotated[str | None, Option(metavar="W:H", help="For crop: the output's shape. [default: 9:16]")] = None,
    raw: Annotated[bool, Option("--raw", help="Use the network's own map, without refinement.")] = False,
    start: Annotated[float | None, Option(metavar="SECONDS", help="Begin this far into each input.")] = None,
    duration: Annotated[float | None, Option(metavar="SECONDS", help="Do no more than this of each input.")] = None,
    fps: Annotated[
        float | None, Option(help="Take a folder of pictures as a video at this rate. [default: 25]")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace an existing FILE, or stale outputs in DIR/.")
    ] = False,
    device: DeviceOption = None,
    threads: Annotated[
        int | None, Option(min=1, help="Cores for each CPU engine. [default: all; with --ray, 1]")
    ] = None,
    library: LibraryOption = None,
    hardware: Annotated[bool, Option(help="Use the GPU's codecs when the engine is on one.")] = True,
    ray: Annotated[str | None, Option(metavar="ADDRESS|local", help="Spread the inputs over a Ray cluster.")] = None,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Say nothing but warnings and errors.")] = False,
    json: Annotated[
        str | None, Option(metavar=OPTIONAL_JSON_FILE, help="Write the summary as JSON, to standard output or a file.")
    ] = None,
) -> None:
    """Turn videos into masks, overlays, cut-outs, crops or boxes. Ctrl-C ends a live source and keeps the recording."""
    from .engine import Engine
    from .video.batch import process_all
    from .video.job import VideoRun, format_in, log, settings_for
    from .video.reading.locations import location_of
    from .video.summary import Summary

    prints_boxes = output == STANDARD_STREAM
    is_batch = output.endswith(("/", os.sep)) or (Path(output).is_dir() and not prints_boxes)
    settings = Settings(
        mode=mode or mode_for(format or (None if is_batch else format_in(output))),
        format=format,
        background=background,
        fps=fps,
        hardware=hardware,
        raw=raw,
        blur=blur,
        aspect=aspect,
        start=start,
        duration=duration,
    )
    if json not in (None, STANDARD_STREAM) and not str(json).lower().endswith(".json"):
        raise UsageError(f"--json is {json}. Give a name that ends in .json, or none for standard output.")
    if prints_boxes and json == STANDARD_STREAM:
        raise UsageError("Boxes and the summary cannot share standard output. Give --json FILE.json.")
    if not is_batch:
        _require_one_input(inputs, output, ray)
        settings = settings_for(output, settings)

    summary = Summary(quiet)
    has_no_bar = quiet or bool(ray) or (prints_boxes and sys.stdout.isatty())
    with summary.saved_to(json), _warnings_shown(log), _frames_shown(has_no_bar) as progress:
        if is_batch:
            for outcome in process_all(
                inputs, output, engine, settings,
                overwrite=overwrite, device=device, threads=threads, ray=ray, progress=progress, library=library,
            ):  # fmt: skip
                summary.add(outcome)
        else:
            with Engine(engine, device, threads, library=library) as opened:
                run = VideoRun(source=location_of(inputs[0]), engine=opened, settings=settings, progress=progress)
                summary.add_only(run, output, overwrite)
    if is_batch:
        summary.say_totals()
    if summary.problems:
        raise Exit(ExitCode.BATCH_INCOMPLETE)


def _require_one_input(inputs: list[str], output: str, ray: str | None) -> None:
    from .video.reading.discovery import survey
    from .video.reading.locations import is_folder

    source = inputs[0]
    if len(inputs) > 1 or ray or (is_folder(source) and list(survey(Path(source)).entries) != [Path(source)]):
        folder = "DIR" if output == STANDARD_STREAM else output
        raise UsageError(f"Several inputs, or --ray, need a folder as output. Give -o {folder}/ with the slash.")
