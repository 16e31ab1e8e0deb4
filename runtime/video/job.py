"""Processing one input into one output.

An output gets its name only when it is complete. The exception is a recording, which is the output of a live source.
Such a source cannot be read again, so a recording is written under its final name and kept whatever ends it.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

import av

from ..engine import Engine
from ..errors import BackendError, MamError, UsageError, raise_if_out_of_memory
from ..files import STANDARD_STREAM, StrPath, claim, remove_leftovers, scratch_in
from .reading.locations import location_of
from .reading.source import Header, Items, open_input
from .reframing import reframed, window_for
from .settings import Format, Settings, mode_for
from .stages import add_maps
from .threads import StopRequest, run_with_graceful_stop
from .writing.boxes import BoxPrinter, BoxSink
from .writing.sinks import PngSink, Sink
from .writing.target import Target, may_be_live
from .writing.video_sink import VideoSink

Progress = Callable[[int, int | None], None]

log = logging.getLogger(__package__)

_TEMPORARY_NAME = "unfinished"  # An output has this name in the temporary folder until it is complete.


@dataclass(frozen=True)
class RunResult:
    frames: int
    notes: list[str]  # These are sentences for the user about what was left out or changed.
    damaged_frames: int
    stopped: bool = False  # Whether Ctrl-C ended the run before its live source ended.


def kept_despite(error: BaseException) -> RunResult:
    """Return what `run` had recorded or printed before it raised `error`. Any other output is deleted on failure."""
    return getattr(error, "kept_result", RunResult(0, [], 0))


def no_progress(done: int, total: int | None) -> None:
    pass


def process(
    source: StrPath,
    output: StrPath,
    engine: Engine,
    settings: Settings | None = None,
    overwrite: bool = False,
    progress: Progress = no_progress,
    stop: threading.Event | None = None,
) -> int:
    """Turn one input into one output, as `mam-run` does. Damaged frames and dropped audio are logged as warnings.

    Args:
        source: A video, an image, a folder of images, a camera, a URL, or "-" for standard input.
        output: The file to write, or "-" to print boxes. With the format png, a name that does not end in .png is a
            folder of frames.
        engine: An open engine.
        settings: The mode and the other options. By default, the suffix of `output` decides the mode and the format.
        overwrite: Whether an existing `output` may be replaced.
        progress: Called after each frame with the number of frames done and the total, or None if that is unknown.
        stop: Setting this event acts like Ctrl-C. Both end a live source and keep the recording. For any other source,
            they raise KeyboardInterrupt and leave no output.

    Returns:
        The number of frames that were written.
    """
    source = location_of(source)
    settings = settings_for(output, settings)
    with claim_output(source, output, engine, settings, overwrite) as target:
        result = run(source, target, engine, settings, progress=progress, stop=StopRequest(stop))
    for note in result.notes:
        log.warning(note)
    return result.frames


def run(
    source: str,
    target: Target | None,
    engine: Engine,
    settings: Settings,
    *,
    progress: Progress = no_progress,
    stop: StopRequest | None = None,
    on_complete: Callable[[Path], None] = lambda output: None,
) -> RunResult:
    """Do the work of `process`, for a caller that has locked `target`. A `target` of None means standard output.

    `settings` must have a format. `on_complete` is called with the finished output, just before it gets its final name.
    Ctrl-C on a live source sets `stop` and raises nothing.
    """
    stop = stop or StopRequest()
    if target:
        _check_request(source, target, engine, settings)
    gpu = int(engine.device.partition(":")[2]) if settings.hardware and engine.device.startswith("cuda") else None
    with scratch_in(target.path.parent) if target else TemporaryDirectory() as folder:
        scratch = Path(folder)
        opened = open_input(source, settings, gpu=gpu, scratch=scratch, stopped=stop.is_set)
        if not opened:
            raise KeyboardInterrupt
        header, items = opened
        write = partial(_write, source, header, items, target, engine, settings, progress, stop, scratch, gpu)
        if target and header.live:
            result = run_with_graceful_stop(write, stop)
            on_complete(target.path)
            return result

        # Only a recording must be finished after Ctrl-C. Anything else is written on this thread, where Ctrl-C also
        # interrupts a long step, such as a write to a pipe that nobody reads.
        result = write()
        if target:
            target.check([source, settings.background])  # Files may have changed during the run.
            on_complete(scratch / _TEMPORARY_NAME)
            target.publish(scratch / _TEMPORARY_NAME, scratch)
        return result


def _write(
    source: str,
    header: Header,
    items: Items,
    target: Target | None,
    engine: Engine,
    settings: Settings,
    progress: Progress,
    stop: StopRequest,
    scratch: Path,
    gpu: int | None,
) -> RunResult:
    """Open the sink, write every frame of the open input to it, and close both."""
    sink = Sink()
    try:
        with ExitStack() as stack:
            try:
                if settings.mode == "crop":  # The sink takes its size from the header's first frame.
                    header = replace(header, first=window_for(header.first, settings).cut_out(header.first, 0))
                if target is None:
                    sink = BoxPrinter(header.origin)
                elif header.live:
                    target.check([source, settings.background])
                    sink = stack.enter_context(_recording(target, scratch, settings, header, gpu))
                else:
                    sink = stack.enter_context(_file_sink(scratch / _TEMPORARY_NAME, target, settings, header, gpu))
            except BaseException:
                items.close()  # From `add_maps` on, the reader thread closes the input.
                raise

            frames = stack.enter_context(closing(add_maps(items, engine, settings, stop.is_set, sink.write_audio)))
            try:
                for frame in reframed(frames, settings, header) if settings.mode == "crop" else frames:
                    if stop.is_set() and not header.live:
                        break
                    sink.write(frame)
                    progress(sink.frames, header.frames)
            except KeyboardInterrupt:
                stop.set()
            if not sink.frames or (stop.is_set() and not header.live):
                raise KeyboardInterrupt
    except BaseException as error:
        if header.live or target is None:
            vars(error)["kept_result"] = RunResult(sink.frames, [], header.damaged_frames())  # See `kept_despite`.
        raise
    stopped = header.live and stop.is_set()
    return RunResult(sink.frames, header.notes() + sink.notes(), header.damaged_frames(), stopped)


@contextmanager
def _file_sink(path: Path, target: Target, settings: Settings, header: Header, gpu: int | None) -> Iterator[Sink]:
    """Yield a sink that writes to `path`, and finish it if the block succeeds. Errors name `target`, not `path`."""
    try:
        if settings.format == "jsonl":
            sink: Sink = BoxSink(path, header.live, header.origin)
        elif settings.format == "png":
            sink = PngSink(path, settings, header, target.is_folder)
        else:
            sink = VideoSink(path, settings, header, gpu)
        with closing(sink):
            try:
                yield sink
            except BaseException:
                if header.live:  # A recording must stay playable after a failure.
                    with suppress(Exception):  # The first failure is the one to report.
                        sink.finish()
                raise
            sink.finish()
    except OSError as error:
        if isinstance(error, av.BlockingIOError):  # FFmpeg could not start a thread.
            raise_if_out_of_memory(error)
        if not error.strerror:
            raise
        raise OSError(error.errno, error.strerror, str(target.path)) from error
    except av.FFmpegError as error:
        raise_if_out_of_memory(error)
        raise BackendError(
            f"FFmpeg cannot encode this as {settings.format} ({error.strerror}). Try another --format."
        ) from error


@contextmanager
def _recording(target: Target, scratch: Path, settings: Settings, header: Header, gpu: int | None) -> Iterator[Sink]:
    """Yield a sink that writes under the final name. A failure before the first frame restores the previous output."""
    sink = None
    target.make_way(scratch)
    try:
        with _file_sink(target.path, target, settings, header, gpu) as sink:
            yield sink
    except BaseException as error:
        if not (sink and sink.frames):
            target.put_back(scratch)
        elif isinstance(error, MamError):
            raise type(error)(f"{error} The {sink.frames} frames before that are in {target.path}.") from None
        elif isinstance(error, OSError) and error.strerror:
            raise OSError(error.errno, f"{error.strerror}. The recording so far is kept", str(target.path)) from error
        raise


@contextmanager
def claim_output(
    source: str, output: StrPath, engine: Engine, settings: Settings, overwrite: bool
) -> Iterator[Target | None]:
    """Lock a single `output` against other runs, and yield the `target` for `run`."""
    if output == STANDARD_STREAM:
        yield None
        return
    path = Path(output)
    is_folder = settings.format == "png" and path.suffix.lower() != ".png"
    target = Target(path, is_folder, overwrite, may_be_live(source))
    target.check_frame_names(source)
    remove_leftovers(path.parent)
    _check_request(source, target, engine, settings)  # Check first, because the claim creates a file beside the output.
    with claim(path):
        yield target


def _check_request(source: str, target: Target, engine: Engine, settings: Settings) -> None:
    target.check([source, settings.background])
    if settings.mode == "motion":
        engine.spec.require_motion()


def format_in(output: StrPath) -> str:
    """Return the format that an output's name implies. It may be an unsupported one."""
    return "jsonl" if output == STANDARD_STREAM else Path(output).suffix.lower().removeprefix(".")


def settings_for(output: StrPath, settings: Settings | None) -> Settings:
    """Fill in the format from the name of a single `output`. Without `settings`, choose the mode from it too."""
    suffix = format_in(output)
    settings = settings or Settings(mode_for(suffix))
    if output == STANDARD_STREAM and settings.mode != "boxes":
        raise UsageError("Only boxes are written to standard output. Give --mode boxes, or a file as -o.")
    if not suffix and not settings.format:
        raise UsageError(f"{output} has no suffix such as .mp4. Add one, or give -o {output}/ for a folder.")
    if settings.format not in (None, "png", suffix):
        raise UsageError(f"{output} does not end in .{settings.format}. Change its name or the format.")
    return replace(settings, format=settings.format or cast(Format, suffix))  # Settings refuses an unknown format.
