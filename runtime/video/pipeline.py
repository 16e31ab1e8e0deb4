"""Decoding, inference and encoding of one source, overlapped through bounded queues."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import av
import numpy as np

from ..engine import Engine
from ..errors import BackendError, InputError, MamError
from .picture import Picture
from .settings import Settings
from .sinks import BoxSink, PngSink, Sink
from .source import Source
from .threads import ahead
from .video_sink import SizeChange, VideoSink

DEPTH = 4

Progress = Callable[[int, int | None], None]


class Pipeline:
    """After `run`, `frames` counts what was written, and `lost` is why a live source ended by itself, if it failed."""

    def __init__(self, engine: Engine, settings: Settings, stop: threading.Event, progress: Progress) -> None:
        self.engine, self.settings, self.stop, self.progress = engine, settings, stop, progress
        on_gpu = settings.hardware and engine.device.startswith("cuda")
        self.gpu = int(engine.device.partition(":")[2]) if on_gpu else None
        self.frames = 0
        self.lost: MamError | None = None
        self._sink: Sink | None = None
        self._source: Source | None = None

    def run(self, source: str, path: Path, kind: str, folder: bool) -> None:
        with ExitStack() as stack:
            stack.callback(lambda: self._sink.abandon() if self._sink else None)
            pictures = stack.enter_context(closing(ahead(self._read(source, path, kind, folder), DEPTH, self.stop)))
            results = stack.enter_context(closing(ahead(self._infer(pictures), DEPTH)))
            # Without this, a failure below would wait for a stalled source's next frame.
            stack.push(lambda failure, *_: self.stop.set() if failure else None)
            try:
                self._write(results)
                if self.stop.is_set() and not (self._live and self.frames):
                    raise KeyboardInterrupt
                if self.lost and not self.frames:
                    raise self.lost
                assert self._sink
                self._sink.finish()
            except av.FFmpegError as error:
                if isinstance(error, OSError):
                    raise OSError(error.errno, error.strerror) from error
                raise BackendError(
                    f"FFmpeg cannot encode this as {kind} ({error.strerror}). Try another --format."
                ) from error

    @property
    def _live(self) -> bool:
        return bool(self._source and self._source.live)

    def _read(self, name: str, path: Path, kind: str, folder: bool) -> Iterator[tuple[Picture, np.ndarray]]:
        """The sink opens on the first picture, which gives its size. Audio from before that waits."""
        early: list[av.Packet] = []

        def on_audio(packet: av.Packet) -> None:
            (self._sink.audio if self._sink else early.append)(packet)

        with Source(name, self.settings.fps, self.gpu) as source:
            self._source = source
            try:
                for picture in source.pictures(on_audio):
                    if self._sink is None and not self.stop.is_set():
                        self._sink = self._open_sink(path, kind, folder, source, picture)
                        while early:
                            on_audio(early.pop(0))
                    yield picture, picture.for_network(self.engine.spec.size)
            except InputError as error:
                if not source.live:
                    raise
                self.lost = error

    def _open_sink(self, path: Path, kind: str, folder: bool, source: Source, first: Picture) -> Sink:
        if kind == "jsonl":
            return BoxSink(path)
        if kind == "png":
            return PngSink(path, self.settings, folder)
        return VideoSink(path, kind, self.settings, source, first, self.gpu)

    def _infer(self, pictures: Iterable[tuple[Picture, np.ndarray]]) -> Iterator[tuple[Picture, np.ndarray]]:
        waiting: deque[Picture] = deque()

        def frames() -> Iterator[np.ndarray]:
            for picture, pixels in pictures:
                waiting.append(picture)
                yield pixels

        stream = self.engine.stream_motion if self.settings.mode == "motion" else self.engine.stream
        for saliency in stream(frames()):
            yield waiting.popleft(), saliency

    def _write(self, results: Iterable[tuple[Picture, np.ndarray]]) -> None:
        for picture, saliency in results:
            assert self._source
            if self._sink is None or (self.stop.is_set() and not self._live):
                return
            try:
                self._sink.write(picture, saliency)
            except SizeChange as error:
                if not self._live:
                    raise
                self.lost = error
                self.stop.set()
                return
            self.frames += 1
            self.progress(self.frames, self._source.frames)
