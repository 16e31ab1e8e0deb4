"""A video file with the source's timestamps, pixel aspect and audio, and none of its tags."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import av

from ...errors import InputError
from ..picture import BT601, BT709, LIMITED, RGB
from ..reading.header import Header
from ..reading.sound import Sound
from ..settings import Settings
from ..stages import Mapped
from .audio import add_track
from .codecs import choose_codec, muxer_options, without_delay, without_reordering
from .painter import Painter
from .sinks import RegularFlush, Sink
from .webm_aspect import PLACEHOLDER, has_placeholder, set_pixel_aspect

_MILLISECOND = Fraction(1, 1000)


class VideoSink(Sink):
    """From a live source, the file plays at every moment while it is written."""

    def __init__(self, path: Path, settings: Settings, header: Header, gpu: int | None) -> None:
        super().__init__()
        kind, first = str(settings.format), header.first
        self._name, self._size = header.name, (first.frame.width, first.frame.height)
        self._shown = f"The crop of {header.name}" if settings.mode == "crop" else header.name
        codec = choose_codec(kind, settings.mode, *self._size, gpu)
        codec = without_delay(codec) if header.live else codec
        codec = without_reordering(codec) if header.has_pauses else codec
        matrix = BT709 if first.frame.colorspace in (RGB, BT709) else BT601
        self._paint = Painter(settings, codec.layout, matrix)
        self._origin, self._live = header.origin, header.live
        self._time_base = _MILLISECOND if kind == "webm" else first.time_base
        self._durations: dict[int, int] = {}
        self._last_pts: int | None = None
        self._webm_aspect = first.pixel_aspect if kind == "webm" else Fraction(1)
        self._cut_back_to: int | None = None

        self._container = av.open(f"file:{path}", "w", format=kind, container_options=muxer_options(kind, header.live))
        self._video: Any = self._container.add_stream(codec.name, header.rate, codec.options)
        self._video.time_base = self._time_base
        encoder: Any = self._video.codec_context
        encoder.width, encoder.height = self._size
        encoder.pix_fmt, encoder.time_base = codec.pixel_format or self._paint.pixel_format, self._time_base
        encoder.colorspace, encoder.color_range = matrix, LIMITED
        encoder.color_primaries, encoder.color_trc = first.frame.color_primaries, first.frame.color_trc
        encoder.sample_aspect_ratio, encoder.thread_type = first.pixel_aspect, "AUTO"
        if self._webm_aspect != 1:
            self._video.metadata["title"] = PLACEHOLDER
        self._tracks = {stream.index: add_track(self._container, stream, header) for stream in header.audio}
        self._container.start_encoding()
        # We keep the file open too, since a recording may be renamed while it runs.
        self._file = path.open("rb+", buffering=0)
        self._flush = RegularFlush(self._file) if header.live else None
        if self._webm_aspect != 1:
            set_pixel_aspect(self._file, *self._size, self._webm_aspect)

    def write_sound(self, sound: Sound) -> None:
        with self._whole_or_not_at_all():
            self._tracks[sound.track].write(sound.packet)

    def _write(self, mapped: Mapped) -> None:
        picture = mapped.picture
        if (size := (picture.frame.width, picture.frame.height)) != self._size:
            raise InputError(
                f"{self._shown} changes size from {self._size[0]}x{self._size[1]} to {size[0]}x{size[1]} at "
                f"{picture.seconds:.2f} s, and a video file has one size. Use --format png, or scale it first."
            )
        frame = self._paint(mapped)
        pts = round((picture.pts * picture.time_base - self._origin) / self._time_base)
        frame.pts = self._last_pts = pts if self._last_pts is None else max(pts, self._last_pts + 1)
        frame.time_base = self._time_base
        self._durations[frame.pts] = max(round(picture.duration * picture.time_base / self._time_base), 1)
        with self._whole_or_not_at_all():
            self._encode(frame)
            if self._live:
                for track in self._tracks.values():
                    track.keep_up(picture.seconds - self._origin)
        if self._flush:
            self._flush.when_due()

    def _encode(self, frame: av.VideoFrame | None) -> None:
        for packet in self._video.encode(frame):
            packet.duration = self._durations.pop(packet.pts, 0)
            self._container.mux(packet)

    @contextmanager
    def _whole_or_not_at_all(self) -> Iterator[None]:
        """If the disk fills within this block, the file is later cut back to what it was before."""
        size = os.fstat(self._file.fileno()).st_size
        try:
            yield
        except OSError:
            self._cut_back_to = self._cut_back_to or size
            raise

    def finish(self) -> None:
        with self._whole_or_not_at_all():
            self._encode(None)
            for track in self._tracks.values():
                track.finish()
            self._container.close()
        if self._webm_aspect != 1 and has_placeholder(self._file):  # FFmpeg has written the tracks once more.
            set_pixel_aspect(self._file, *self._size, self._webm_aspect)
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._paint.close()
        with suppress(av.FFmpegError):
            self._container.close()
        with self._file, suppress(OSError):
            if self._cut_back_to is not None:  # Half a fragment would make a recording a damaged file.
                self._file.truncate(self._cut_back_to)

    def notes(self) -> list[str]:
        return self._paint.notes() + [
            f"Audio track {number} of {self._name} {note}."
            for number, track in enumerate(self._tracks.values(), 1)
            for note in track.notes()
        ]
