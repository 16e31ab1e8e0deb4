"""One input to one output. It appears under its name when it is complete, or from the start if it is a recording."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import av

from ..engine import Engine
from ..errors import BackendError, InputError, MamError
from ..files import StrPath, claim, remove_leftovers, scratch_in
from .reading.locations import location_of
from .reading.sound import Sound
from .reading.source import Header
from .settings import Format, Settings
from .stages import Items, add_maps, gpu_for_codecs, open_input
from .threads import Stopped, interruptibly
from .writing.sinks import BoxSink, PngSink, Sink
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

    With the format png, an `output` that does not end in .png is a folder of frames. Ctrl-C or `stop` ends a live
    source and keeps the recording. For any other source they raise KeyboardInterrupt and leave nothing.
    What had to be concealed or left out, such as damaged frames or audio, is logged as a warning.
    """
    settings, path = settings or Settings(), Path(output)
    suffix = path.suffix.lower().removeprefix(".")
    is_folder = settings.format == "png" and suffix != "png"
    if not is_folder:
        if settings.format not in (None, suffix):
            raise InputError(f"{path} does not end in .{settings.format}. Change its name or the format.")
        settings = replace(settings, format=cast(Format, suffix))  # Settings checks it.
    conversion = Conversion(location_of(source), Target(path, is_folder, overwrite), engine, settings, progress)
    remove_leftovers(path.parent)
    conversion.check()  # Before the claim, which makes a file beside the output.
    with claim(path):
        written = conversion.run(stop)
    for note in written.notes:
        log.warning(note)
    return written.frames


@dataclass(frozen=True)
class Written:
    """`notes` say what was left out or changed on the way."""

    frames: int
    notes: list[str]
    damaged_frames: int


def _written(header: Header, sink: Sink) -> Written:
    return Written(sink.frames, header.notes() + sink.notes(), header.damaged_frames())


class _Stopped(Exception):
    """Ctrl-C or `stop` came before there was anything to keep."""


@dataclass(frozen=True)
class Conversion:
    """`settings` has a format. `on_complete` is given the finished output, a draft just before it gets its name."""

    source: str
    target: Target
    engine: Engine
    settings: Settings
    progress: Progress = no_progress
    on_complete: Callable[[Path], None] = lambda output: None

    def check(self) -> None:
        self.target.check([self.source, self.settings.background])
        if self.settings.mode == "motion":
            self.engine.spec.require_motion()

    def run(self, stop: threading.Event | None = None) -> Written:
        """The caller holds the claim to the output."""
        self.check()
        with scratch_in(self.target.path.parent) as scratch:
            try:
                return interruptibly(lambda stopped: self._run(scratch, stopped), stop)
            except _Stopped:
                raise KeyboardInterrupt from None

    def _run(self, scratch: Path, stopped: Stopped) -> Written:
        gpu = gpu_for_codecs(self.engine, self.settings)
        if not (opened := open_input(self.source, self.settings, gpu, scratch, stopped)):
            raise _Stopped
        header, items = opened
        return (self._record if header.live else self._convert)(header, items, scratch, stopped)

    def _convert(self, header: Header, items: Items, scratch: Path, stopped: Stopped) -> Written:
        draft = scratch / "draft"
        with self._writing(), closing(self._open_sink(draft, header, items)) as sink:
            self._write(sink, header, items, stopped)
            if stopped():
                raise _Stopped
            sink.finish()
        self.check()
        self.on_complete(draft)
        self.target.publish(draft, scratch)
        return _written(header, sink)

    def _record(self, header: Header, items: Items, scratch: Path, stopped: Stopped) -> Written:
        """A live source cannot be read again, so it is written under its own name, and kept whatever ends it."""
        path, sink = self.target.path, None
        self.check()
        self.target.make_way(scratch)
        try:
            with self._writing(), closing(self._open_sink(path, header, items)) as sink:
                try:
                    self._write(sink, header, items, stopped)
                except BaseException:
                    with suppress(Exception):  # The first failure is the one to report.
                        sink.finish()
                    raise
                if not sink.frames:
                    raise _Stopped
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
        return _written(header, sink)

    def _open_sink(self, path: Path, header: Header, items: Items) -> Sink:
        """If this fails, no reader will take `items` over, so they are closed here."""
        try:
            if self.settings.format == "jsonl":
                return BoxSink(path, header.live, header.origin)
            if self.settings.format == "png":
                return PngSink(path, self.settings, self.target.is_folder, header.live)
            return VideoSink(path, self.settings, header, gpu_for_codecs(self.engine, self.settings))
        except BaseException:
            items.close()
            raise

    def _write(self, sink: Sink, header: Header, items: Items, stopped: Stopped) -> None:
        with closing(add_maps(items, self.engine, self.settings, stopped)) as results:
            for result in results:
                if stopped() and not header.live:
                    return
                if isinstance(result, Sound):
                    sink.write_sound(result)
                else:
                    sink.write(result.picture, result.saliency)
                    self.progress(sink.frames, header.frames)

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
                f"FFmpeg cannot encode this as {self.settings.format} ({error.strerror}). Try another --format."
            ) from error
