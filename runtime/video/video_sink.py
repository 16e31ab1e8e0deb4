"""A video file with the source's timestamps, pixel aspect and audio, and none of its tags."""

import math
import threading
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from ..errors import InputError
from .codecs import choose_codec
from .picture import BT601, BT709, LIMITED, RGB, Picture
from .render import Renderer
from .settings import Settings
from .sinks import Sink
from .source import Source
from .webm_aspect import PLACEHOLDER, set_pixel_aspect

_MILLISECOND = Fraction(1, 1000)
# Containers also accept codecs that players then cannot play from them.
_COPIED = {
    "mp4": ("aac", "mp3", "ac3", "eac3", "alac", "flac", "opus"),
    "mov": ("aac", "mp3", "ac3", "eac3", "alac", "pcm_s16", "pcm_s24", "pcm_s32", "pcm_f32", "pcm_u8"),
    "webm": ("opus", "vorbis"),
}


class SizeChange(InputError):
    pass


class VideoSink(Sink):
    def __init__(
        self, path: Path, kind: str, settings: Settings, source: Source, first: Picture, gpu: int | None
    ) -> None:
        self._name, self._size = source.name, (first.frame.width, first.frame.height)
        codec = choose_codec(kind, settings.mode, *self._size, gpu)
        matrix = BT709 if first.frame.colorspace in (RGB, BT709) else BT601
        self._render = Renderer(settings, codec.layout, matrix)
        # A camera's clock starts when the machine did.
        self._origin = first.pts * first.time_base if source.live else Fraction(0)
        self._time_base = _MILLISECOND if kind == "webm" else first.time_base
        self._durations: dict[int, int] = {}
        self._audio_dts: dict[int, int] = {}
        self._last_pts: int | None = None
        self._lock, self._closed = threading.Lock(), False

        options = {} if kind == "webm" else {"movflags": "+faststart", "movie_timescale": "90000"}
        self._container = av.open(f"file:{path}", "w", format=kind, options=options)
        self._video: Any = self._container.add_stream(codec.name, source.rate, codec.options)
        self._video.time_base = self._time_base
        encoder: Any = self._video.codec_context
        encoder.width, encoder.height = self._size
        encoder.pix_fmt, encoder.time_base = codec.pixel_format or self._render.pixel_format, self._time_base
        encoder.colorspace, encoder.color_range = matrix, LIMITED
        encoder.color_primaries, encoder.color_trc = first.frame.color_primaries, first.frame.color_trc
        encoder.sample_aspect_ratio, encoder.thread_type = first.pixel_aspect, "AUTO"
        self._path, self._webm_aspect = path, first.pixel_aspect if kind == "webm" else Fraction(1)
        if self._webm_aspect != 1:
            self._video.metadata["title"] = PLACEHOLDER
        self._audio = {stream.index: self._add_audio(stream, kind) for stream in source.audio}
        self._container.start_encoding()

    def _add_audio(self, source: av.AudioStream, kind: str) -> tuple[Any, bool]:
        """The output stream, and whether packets are copied into it."""
        if source.codec_context is None:
            raise InputError(f"{self._name} has audio that this FFmpeg cannot read. Remove or transcode that track.")
        stream: Any
        if copied := source.codec_context.codec.canonical_name.startswith(_COPIED[kind]):
            stream = self._container.add_stream_from_template(source, opaque=True)
        else:
            stream = self._container.add_stream("libopus" if kind == "webm" else "aac", 48000)
            stream.layout = {1: "mono", 6: "5.1", 8: "7.1"}.get(source.channels, "stereo")
            stream.bit_rate = 96000 * stream.channels
        if source.language:
            stream.metadata["language"] = source.language
        return stream, copied

    def audio(self, packet: Any) -> None:
        with self._lock:
            if self._closed or packet.dts is None:
                return
            stream, copied = self._audio[packet.stream.index]
            shift = round(self._origin / packet.time_base)
            packet.dts, packet.pts = packet.dts - shift, (packet.dts if packet.pts is None else packet.pts) - shift
            if copied:
                # Recorders repeat a timestamp now and then, which muxers refuse.
                late = max(self._audio_dts.get(stream.index, -math.inf) + 1 - packet.dts, 0)
                packet.dts, packet.pts = packet.dts + late, packet.pts + late
                self._audio_dts[stream.index] = packet.dts
                packet.stream = stream
                self._container.mux(packet)
            else:
                for frame in packet.decode():
                    self._container.mux(stream.encode(frame))

    def write(self, picture: Picture, saliency: np.ndarray) -> None:
        if (size := (picture.frame.width, picture.frame.height)) != self._size:
            raise SizeChange(
                f"{self._name} changes size from {self._size[0]}x{self._size[1]} to {size[0]}x{size[1]} at "
                f"{picture.seconds:.2f} s, and a video file has one size. Use --format png, or scale it first."
            )
        frame = self._render(picture, saliency)
        pts = round((picture.pts * picture.time_base - self._origin) / self._time_base)
        frame.pts = self._last_pts = pts if self._last_pts is None else max(pts, self._last_pts + 1)
        frame.time_base = self._time_base
        self._durations[frame.pts] = max(round(picture.duration * picture.time_base / self._time_base), 1)
        self._encode(frame)

    def _encode(self, frame: av.VideoFrame | None) -> None:
        for packet in self._video.encode(frame):
            packet.duration = self._durations.pop(packet.pts, 0)
            with self._lock:
                self._container.mux(packet)

    def finish(self) -> None:
        self._encode(None)
        with self._lock:
            self._closed = True
            for stream, copied in self._audio.values():
                if not copied:
                    self._container.mux(stream.encode(None))
            self._container.close()
        if self._webm_aspect != 1:
            set_pixel_aspect(self._path, *self._size, self._webm_aspect)

    def abandon(self) -> None:
        with self._lock, suppress(av.FFmpegError):
            self._closed = True
            self._container.close()
