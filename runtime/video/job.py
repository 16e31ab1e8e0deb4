"""One input to one output. It appears under its name when it is complete, or from the start if it is a recording."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

import av

from ..engine import Engine
from ..errors import BackendError, MamError, UsageError
from ..files import STANDARD_STREAM, StrPath, claim, remove_leftovers, scratch_in
from .cuts import with_cuts_confirmed
from .reading.header import Header
from .reading.items import Items, open_input
from .reading.locations import location_of
from .reading.sound import Sound
from .reframing.look_ahead import reframed, window_for
from .settings import Format, Settings, mode_for
from .stages import Mapped, add_maps, gpu_for_codecs
from .threads import Stopped, interruptibly
from .writing.boxes import BoxPrinter, BoxSink
from .writing.sinks import PngSink, Sink
from .writing.target import Target
from .writing.video_sink import VideoSink

Progress = Callable[[int, int | None], None]

log = logging.getLogger(__package__)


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
    """Turn a video, image, folder of frames, camera or URL into the file `output`, and return the number of frames.

    With the format png, an `output` that does not end in .png is a folder of frames. The text "-" is standard input as
    `source`, and standard output as the `output` of boxes. Ctrl-C or `stop` ends a live source and keeps the
    recording. For any other source they raise KeyboardInterrupt and leave nothing.
    What had to be concealed or left out, such as damaged frames or audio, is logged as a warning.
    """
    run = VideoRun(
        source=location_of(source), engine=engine, settings=settings_for(output, settings), progress=progress
    )
    return run.to(output, overwrite, stop).frames


def format_in(output: StrPath) -> str:
    """The format that an output's name asks for, which may be none of ours."""
    return "jsonl" if output == STANDARD_STREAM else Path(output).suffix.lower().removeprefix(".")


def settings_for(output: StrPath, settings: Settings | None) -> Settings:
    """With the format that the name of a single `output` implies, and without `settings`, the mode too."""
    suffix = format_in(output)
    settings = settings or Settings(mode_for(suffix))
    if output == STANDARD_STREAM and settings.mode != "boxes":
        raise UsageError("Only boxes are written to standard output. Give --mode boxes, or a file as -o.")
    if settings.format not in (None, "png", suffix):
        raise UsageError(f"{output} does not end in .{settings.format}. Change its name or the format.")
    return replace(settings, format=settings.format or cast(Format, suffix))  # Settings checks it.


@dataclass(frozen=True)
class RunResult:
    """`notes` say what was left out or changed on the way."""

    frames: int
    notes: list[str]
    damaged_frames: int


def _result_of(header: Header, sink: Sink) -> RunResult:
    return RunResult(sink.frames, header.notes() + sink.notes(), header.damaged_frames())


class _Stopped(Exception):
    """Ctrl-C or `stop` came before there was anything to keep."""


def _until_stopped(work: Callable[[Stopped], RunResult], stop: threading.Event | None) -> RunResult:
    """Ctrl-C is held back while `work` ends in good order, and then passed on if that kept nothing."""
    try:
        return interruptibly(work, stop)
    except _Stopped:
        raise KeyboardInterrupt from None


@dataclass(frozen=True, kw_only=True)
class VideoRun:
    """One input on its way through the engine. `settings` has a format."""

    source: str
    engine: Engine
    settings: Settings
    progress: Progress = no_progress

    def to(self, output: StrPath, overwrite: bool, stop: threading.Event | None = None) -> RunResult:
        """As `process`."""
        if output == STANDARD_STREAM:
            written = _until_stopped(self._print_boxes, stop)
        else:
            path = Path(output)
            is_folder = self.settings.format == "png" and path.suffix.lower() != ".png"
            conversion = Conversion(self, Target(path, is_folder, overwrite))
            remove_leftovers(path.parent)
            conversion.check()  # Before the claim, which makes a file beside the output.
            with claim(path):
                written = conversion.write(stop)
        for note in written.notes:
            log.warning(note)
        return written

    @property
    def gpu(self) -> int | None:
        return gpu_for_codecs(self.engine, self.settings)

    def open(self, scratch: Path, stopped: Stopped) -> tuple[Header, Items]:
        """The header's first picture has the output's size."""
        if not (opened := open_input(self.source, self.settings, gpu=self.gpu, scratch=scratch, stopped=stopped)):
            raise _Stopped
        header, items = opened
        if self.settings.mode == "crop":
            header = replace(header, first=window_for(header.first, self.settings).cut_out(header.first, 0))
        return header, items

    def fill(self, sink: Sink, header: Header, items: Items, stopped: Stopped) -> None:
        """If `stopped`, only a live source's frames count as an output."""
        with closing(add_maps(items, self.engine, self.settings, stopped)) as mapped:
            results: Iterator[Mapped | Sound] = mapped
            if self.settings.mode in ("boxes", "crop"):
                results = with_cuts_confirmed(results)
            if self.settings.mode == "crop":
                results = reframed(results, self.settings, header)
            for result in results:
                if stopped() and not header.live:
                    break
                if isinstance(result, Sound):
                    sink.write_sound(result)
                else:
                    sink.write(result)
                    self.progress(sink.frames, header.frames)
        if not sink.frames or (stopped() and not header.live):
            raise _Stopped

    def _print_boxes(self, stopped: Stopped) -> RunResult:
        with TemporaryDirectory() as scratch:
            header, items = self.open(Path(scratch), stopped)
            self.fill(sink := BoxPrinter(header.origin), header, items, stopped)
        return _result_of(header, sink)


@dataclass(frozen=True)
class Conversion:
    """A run into a file or folder. `on_complete` is given the finished output, a draft just before it gets its name."""

    run: VideoRun
    target: Target
    on_complete: Callable[[Path], None] = lambda output: None

    def check(self) -> None:
        self.target.check([self.run.source, self.run.settings.background])
        if self.run.settings.mode == "motion":
            self.run.engine.spec.require_motion()

    def write(self, stop: threading.Event | None = None) -> RunResult:
        """The caller holds the claim to the output."""
        self.check()
        with scratch_in(self.target.path.parent) as scratch:
            return _until_stopped(lambda stopped: self._write(scratch, stopped), stop)

    def _write(self, scratch: Path, stopped: Stopped) -> RunResult:
        header, items = self.run.open(scratch, stopped)
        return (self._record if header.live else self._convert)(header, items, scratch, stopped)

    def _convert(self, header: Header, items: Items, scratch: Path, stopped: Stopped) -> RunResult:
        draft = scratch / "draft"
        with self._writing(), closing(self._open_sink(draft, header, items)) as sink:
            self.run.fill(sink, header, items, stopped)
            sink.finish()
        self.check()
        self.on_complete(draft)
        self.target.publish(draft, scratch)
        return _result_of(header, sink)

    def _record(self, header: Header, items: Items, scratch: Path, stopped: Stopped) -> RunResult:
        """A live source cannot be read again, so it is written under its own name, and kept whatever ends it."""
        path, sink = self.target.path, None
        self.check()
        self.target.make_way(scratch)
        try:
            with self._writing(), closing(self._open_sink(path, header, items)) as sink:
                try:
                    self.run.fill(sink, header, items, stopped)
                except BaseException:
                    with suppress(Exception):  # The first failure is the one to report.
                        sink.finish()
                    raise
                sink.finish()
        except BaseException as error:
            if not (sink and sink.frames):
                self.target.put_back(scratch)
            elif isinstance(error, MamError):
                raise type(error)(f"{error} The {sink.frames} frames before that are in {path}.") from None
            elif isinstance(error, OSError) and error.strerror:
                raise OSError(error.errno, f"{error.strerror}. The recording so far is kept", str(path)) from error
            raise
        self.on_complete(path)
        return _result_of(header, sink)

    def _open_sink(self, path: Path, header: Header, items: Items) -> Sink:
        """If this fails, no reader will take `items` over, so they are closed here."""
        settings = self.run.settings
        try:
            if settings.format == "jsonl":
                return BoxSink(path, header.live, header.origin)
            if settings.format == "png":
                return PngSink(path, settings, self.target.is_folder, header.live)
            return VideoSink(path, settings, header, self.run.gpu)
        except BaseException:
            items.close()
            raise

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Errors name the output, and not its draft."""
        try:
            yield
        except OSError as error:
            if not error.strerror:
                raise
            raise OSError(error.errno, error.strerror, str(self.target.path)) from error
        except av.FFmpegError as error:
            raise BackendError(
                f"FFmpeg cannot encode this as {self.run.settings.format} ({error.strerror}). Try another --format."
            ) from error
