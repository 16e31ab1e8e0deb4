"""`mam-run`: checking its arguments, and starting either one job or a batch."""

import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from .backends import Library
from .command import FIELDS_AS_OPTIONS, POSITIONAL, Command, Count, ExitCode, LogPrinter, progress_bar
from .errors import UsageError
from .files import STANDARD_STREAM
from .streams import discard
from .video.settings import Mode, Settings, mode_for


@dataclass(frozen=True)
class _GivenSettings(Settings):
    """`Settings` as the user gave them. They are validated later, because the default mode depends on the output."""

    mode: Mode | None = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        pass


_NONE_GIVEN = _GivenSettings()


def _run(
    *inputs: Annotated[str, POSITIONAL, Parameter(required=True)],
    engine: Path,
    output: Annotated[str, Parameter(alias="-o")],
    given: Annotated[_GivenSettings, FIELDS_AS_OPTIONS] = _NONE_GIVEN,
    overwrite: bool = False,
    device: str | None = None,
    threads: Count = None,
    library: Library | None = None,
    ray: str | None = None,
    workers_per_gpu: Count = None,
    quiet: Annotated[bool, Parameter(alias="-q")] = False,
    json: str | None = None,
) -> None:
    """Turn videos into masks, overlays, cut-outs, crops or boxes. Ctrl-C ends a live source and keeps the recording.

    Args:
        inputs: Videos, images, folders of either, camera:0, stream URLs, or - for standard input.
        engine: A .plan, .onnx or .pt2 file from mam-export.
        output: A file, or DIR/ with the slash to name each output after its input, or - to print boxes.
        given: What to make of each input.
        overwrite: Replace an existing file, or stale outputs in DIR/.
        device: cpu, cuda or cuda:N. By default a GPU, if the engine can use one.
        threads: CPU cores for each engine. By default all, or 1 with --ray.
        library: The library that runs an .onnx file. By default the faster one.
        ray: Spread the inputs over the Ray cluster at this address. Give `local` for this machine.
        workers_per_gpu: With --ray, how many videos each GPU works on at once. By default 4, or fewer on few cores.
        quiet: Print nothing but warnings and errors.
        json: Write a summary as JSON to this .json file, or without a name to standard output.
    """
    from .engine import Engine
    from .video.batch import process_all
    from .video.job import claim_output, format_in, log, run, settings_for
    from .video.reading.locations import display_name, location_of
    from .video.summary import Summary
    from .video.threads import StopRequest

    prints_boxes = output == STANDARD_STREAM
    # Only the spelling decides. If an existing folder did, a rerun would write elsewhere than the run that created it.
    is_batch = bool(output) and os.path.basename(output) in ("", os.curdir, os.pardir)  # noqa: PTH119
    output_format = given.format or (None if is_batch else format_in(output))
    with_mode = replace(given, mode=given.mode or mode_for(output_format))
    settings = Settings(**asdict(with_mode))
    if json not in (None, STANDARD_STREAM) and not _is_json_name(str(json)):
        raise UsageError(f"--json is {json}. Give a name that ends in .json, or none for standard output.")
    if prints_boxes and json == STANDARD_STREAM:
        raise UsageError("Boxes and the summary cannot share standard output. Give --json FILE.json.")
    if workers_per_gpu and not ray:
        raise UsageError("--workers-per-gpu needs Ray. Add --ray local, or leave it out.")
    summary = Summary(quiet, json)
    hide_bar = quiet or bool(ray) or (prints_boxes and sys.stdout.isatty())

    if is_batch:
        with summary.saving_json(), _print_warnings(log):
            try:
                with _show_progress(hide_bar) as progress:
                    for outcome in process_all(
                        inputs, output, engine, settings, overwrite=overwrite, device=device, threads=threads, ray=ray,
                        progress=progress, library=library, workers_per_gpu=workers_per_gpu,
                        on_plan=summary.begin_batch,
                    ):  # fmt: skip
                        summary.add(outcome)
            finally:
                summary.say_totals()
        if summary.problems:
            sys.exit(ExitCode.BATCH_INCOMPLETE)
        return

    source = location_of(inputs[0])
    name = display_name(source)
    passed_over = _check_single_input(source, inputs[1:], output, ray)
    settings = settings_for(output, settings)
    with summary.saving_json(), summary.single_input(name, output, passed_over), _print_warnings(log):
        with (
            _show_progress(hide_bar) as progress,
            Engine(engine, device, threads, library=library) as opened,
            claim_output(source, output, opened, settings, overwrite) as target,
        ):
            start, stop = time.perf_counter(), StopRequest()
            try:
                result = run(source, target, opened, settings, progress=progress, stop=stop)
            finally:
                if prints_boxes and stop.is_set():
                    discard(sys.stdout)  # Ctrl-C may have left a line in the buffer, for which the exit would wait.
            seconds, used_device = time.perf_counter() - start, opened.device
        summary.add_single(name, output, result, seconds, used_device)


def _check_single_input(source: str, other_inputs: Sequence[str], output: str, ray: str | None) -> list[Path]:
    """Raise if the inputs need a batch. Return the unsupported media files, if `source` is a folder that has some."""
    from .video.reading.discovery import search_tree
    from .video.reading.locations import is_folder

    found = search_tree(Path(source), skip=Path(output)) if is_folder(source) else None
    if other_inputs or ray or (found and list(found.inputs) != [Path(source)]):
        folder = "DIR" if output == STANDARD_STREAM else output
        raise UsageError(f"Several inputs, or --ray, need a folder as output. Give -o {folder}/ with the slash.")
    return found.unsupported if found else []


@contextmanager
def _print_warnings(log: logging.Logger) -> Iterator[None]:
    handler = LogPrinter("warning: ")
    log.addHandler(handler)
    try:
        with warnings.catch_warnings():
            # Pillow warns about tags that we do not use, and about image sizes that we refuse anyway.
            warnings.filterwarnings("ignore", module=r"PIL\.")
            yield
    finally:
        log.removeHandler(handler)


@contextmanager
def _show_progress(hidden: bool) -> Iterator[Callable[[int, int | None], None]]:
    with progress_bar(quiet=hidden) as bar:
        task = bar.add_task("Frames", total=None)

        def progress(done: int, total: int | None) -> None:
            if done == 1:  # A new input has started.
                bar.reset(task)
            bar.update(task, completed=done, total=total and max(done, total))

        yield progress


def _is_json_name(name: str) -> bool:
    return name.lower().endswith(".json")


def _complete_bare_json(arguments: Sequence[str]) -> list[str]:
    """Make `--json` mean standard output, unless the next argument is the name of a .json file."""
    return [
        f"--json={STANDARD_STREAM}" if argument == "--json" and not _is_json_name(following) else argument
        for argument, following in zip(arguments, [*arguments[1:], ""], strict=False)
    ]


main = Command(_run, rewrite=_complete_bare_json)
