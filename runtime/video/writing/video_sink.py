"""Encoding an MP4, MOV or WebM file with the source's timestamps, pixel aspect ratio, `Tags` and audio."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
from av.codec.codec import UnknownCodecError
from av.codec.hwaccel import HWAccel

from ...cuda.driver import Device
from ...errors import BackendError, InputError
from ..frame import BT601, BT709, LIMITED, RGB, SMPTE_170M
from ..reading.audio import Audio
from ..reading.source import Header
from ..reading.tags import Tags
from ..settings import MAP_MODES, Settings
from ..stages import MappedFrame
from . import track_header
from .audio import add_audio_track
from .rendering import Renderer
from .sinks import PeriodicSync, Sink, describe_lost_tags

X264 = {"preset": "veryfast", "crf": "18"}
# A saliency map is flat except at its edges, so a motion search gains little and would take cores from a CPU engine.
X264_MAPS = {"preset": "ultrafast", "crf": "18", "x264-params": "cabac=1:deblock=0,0"}
# This is constant quality with no target bit rate. NVENC defaults to the Main profile, so ask for High, as x264 uses.
NVENC = {"preset": "p4", "profile": "high", "rc": "vbr", "cq": "19", "b": "0"}
VP9 = {"crf": "24", "b": "0", "deadline": "realtime", "cpu-used": "6", "row-mt": "1"}
# A fixed quantiser skips the ProRes encoder's slow search for a bit rate.
PRORES = {"profile": "4444", "flags": "+qscale", "global_quality": "472"}
# A live recording turns off the encoder's buffering, since buffered frames are lost if the process is killed.
LOW_LATENCY = {
    "libx264": {"tune": "zerolatency"},
    "h264_nvenc": {"bf": "0", "delay": "0"},
    "libvpx-vp9": {"lag-in-frames": "0"},
}

MAX_TIMECODE_RATE = 255  # A timecode track stores its frames per second in one byte.

# Before PyAV 18, `add_stream` has no `hwaccel` argument, so FFmpeg creates a CUDA context for each NVENC encoder.
CAN_SHARE_CUDA_CONTEXT = int(av.__version__.partition(".")[0]) >= 18


@dataclass(frozen=True)
class _Codec:
    name: str
    layout: str  # The pixel format to render in.
    options: dict[str, str]
    pixel_format: str | None = None  # The encoder's pixel format, if it does not accept the rendered one.


class VideoSink(Sink):
    """Writes a video file. With a live source, the file is playable at every moment while it is being written.

    `gpu` is the index of the GPU whose NVENC encoder to try for H.264, or None to encode on the CPU.
    """

    def __init__(self, path: Path, settings: Settings, header: Header, gpu: int | None) -> None:
        super().__init__()
        first = header.first
        is_webm = settings.format == "webm"
        self._path, self._settings, self._header = path, settings, header
        self._size = (first.av_frame.width, first.av_frame.height)
        self._matrix = BT709 if first.av_frame.colorspace in (RGB, BT709) else BT601
        self._time_base = Fraction(1, 1000) if is_webm else first.time_base
        # The BT.601 matrix has two numbers, and the output declares the same number as the input.
        self._matrix_tag = SMPTE_170M if (self._matrix, header.tags.matrix) == (BT601, SMPTE_170M) else self._matrix
        self._tags = _storable_tags(header, settings)
        self._header_fields = (
            track_header.webm_fields(*self._size, first.pixel_aspect, self._tags)
            if is_webm
            else track_header.mp4_fields(self._tags)
        )
        self._durations: dict[int, int] = {}  # Maps the timestamp of each frame inside the encoder to its duration.
        self._last_pts: int | None = None
        self._last_good_size: int | None = None  # The file's size before a write failed.
        self._encoder_notes: list[str] = []
        # NVENC allocates GPU memory. Inside `with device`, that cannot break a CUDA graph capture in another thread.
        self._device: Device | nullcontext[None] = nullcontext()

        codec = _software_codec(settings, *self._size)
        self._renderer = Renderer(settings, header, codec.layout, self._matrix)
        uses_nvenc = gpu is not None and codec.name == "libx264" and self._try_nvenc(gpu)
        if not uses_nvenc:
            self._open_encoder(codec)
        try:
            if self._header_fields:
                self._stream.metadata["title"] = track_header.placeholder_for(self._header_fields, is_webm)
            if self._tags.timecode:
                self._stream.metadata["timecode"] = self._tags.timecode
            self._audio = {stream.index: add_audio_track(self._container, stream, header) for stream in header.audio}
            self._container.start_encoding()
            # Keep a second handle to the file, because a live recording may be renamed while it is being written.
            self._file = path.open("rb+", buffering=0)
        except BaseException:
            self._close_encoder()
            raise
        self._sync = PeriodicSync(self._file) if header.live else None
        if is_webm or header.live:  # Any other file has no header yet.
            self._patch_header()

    def _patch_header(self) -> None:
        if self._header_fields:
            patch = track_header.patch_webm if self._settings.format == "webm" else track_header.patch_mp4
            patch(self._file, self._header_fields)

    def _try_nvenc(self, gpu: int) -> bool:
        """Open NVENC in the inference engine's CUDA context. If that fails, note the cause and return False."""
        width, height = self._size
        fallback = f"{self._header.name} was encoded in software, because NVENC"
        if width % 2 or height % 2:
            self._encoder_notes.append(f"{fallback} is only used for even sizes, and the output is {width}x{height}.")
            return False
        # `current_ctx` borrows the context that is current in this thread. FFmpeg's `primary_ctx` would fail, because
        # it insists on scheduling flags that the engine's primary context, which is already active, does not have.
        hwaccel = HWAccel("cuda", str(gpu), options={"current_ctx": "1"})
        codec = _Codec("h264_nvenc", "yuv420p", NVENC | {"gpu": str(gpu)})
        try:
            with Device(gpu) as device:
                self._open_encoder(codec, **({"hwaccel": hwaccel} if CAN_SHARE_CUDA_CONTEXT else {}))
        except UnknownCodecError:
            cause = "is missing from this build of FFmpeg. Install PyAV's wheel, or give --no-hardware."
        except BackendError as error:
            cause = f"needs CUDA. {error}"
        except av.FFmpegError as error:
            cause = (
                f"did not open on cuda:{gpu} ({error.strerror}). Check that the GPU has an encoder that supports "
                f"{width}x{height} and has a free session, or give --no-hardware."
            )
        else:
            self._device = device
            return True
        self._encoder_notes.append(f"{fallback} {cause}")
        return False

    def _open_encoder(self, codec: _Codec, **stream_arguments: Any) -> None:
        """Create the container and open its video encoder. No file exists yet, so a failed attempt leaves nothing."""
        header, first = self._header, self._header.first
        options = dict(codec.options)
        if header.live:
            options |= LOW_LATENCY.get(codec.name, {})
        if header.has_pauses:
            options["bf"] = "0"  # With B-frames at a variable frame rate, an MP4's durations do not sum to its length.
        container_format = str(self._settings.format)
        muxer_options = _muxer_options(container_format, header.live)
        container = av.open(f"file:{self._path}", "w", format=container_format, container_options=muxer_options)
        stream: Any = container.add_stream(codec.name, header.rate, options, **stream_arguments)
        encoder = stream.codec_context
        stream.time_base = encoder.time_base = self._time_base
        encoder.width, encoder.height = self._size
        encoder.pix_fmt = codec.pixel_format or self._renderer.pixel_format
        self._set_colour_tags(encoder)
        encoder.sample_aspect_ratio = first.pixel_aspect
        encoder.thread_type = "AUTO"
        encoder.open()
        self._container, self._stream = container, stream

    def _set_colour_tags(self, target: av.VideoFrame | av.VideoCodecContext) -> None:
        """Tag the encoder or a frame. Both need it, because ProRes takes its tags from each frame."""
        first = self._header.first.av_frame
        target.colorspace, target.color_range = self._matrix_tag, LIMITED
        target.color_primaries, target.color_trc = first.color_primaries, first.color_trc

    def write_audio(self, audio: Audio) -> None:
        with self._rollback_on_error():
            self._audio[audio.track].write(audio.packet)

    def _write(self, mapped: MappedFrame) -> None:
        frame, header = mapped.frame, self._header
        height, width = frame.shape
        if (width, height) != self._size:
            name = f"The crop of {header.name}" if self._settings.mode == "crop" else header.name
            raise InputError(
                f"{name} changes size from {self._size[0]}x{self._size[1]} to {width}x{height} at "
                f"{frame.seconds:.2f} s, and a video file has one size. Use --format png, or scale it first."
            )
        rendered = self._renderer.render(frame, mapped.saliency)
        self._set_colour_tags(rendered)
        pts = round((frame.pts * frame.time_base - header.origin) / self._time_base)
        if self._last_pts is not None:
            pts = max(pts, self._last_pts + 1)  # Timestamps must still increase after rounding.
        rendered.pts = self._last_pts = pts
        rendered.time_base = self._time_base
        self._durations[pts] = max(round(frame.duration * frame.time_base / self._time_base), 1)
        with self._rollback_on_error():
            self._encode(rendered)
            if header.live:
                for track in self._audio.values():
                    track.fill_dropout(frame.seconds - header.origin)
        if self._sync:
            self._sync.sync_if_due()

    def _encode(self, frame: av.VideoFrame | None) -> None:
        """Encode and write a frame. None flushes the encoder."""
        with self._device:
            packets = self._stream.encode(frame)
        for packet in packets:
            packet.duration = self._durations.pop(packet.pts, 0)
            self._container.mux(packet)

    @contextmanager
    def _rollback_on_error(self) -> Iterator[None]:
        """If a write in this block fails, as on a full disk, make `close` truncate the file to its present size."""
        size = os.fstat(self._file.fileno()).st_size
        try:
            yield
        except OSError:
            self._last_good_size = self._last_good_size or size
            raise

    def finish(self) -> None:
        with self._rollback_on_error():
            self._encode(None)
            for track in self._audio.values():
                track.finish()
            self._container.close()
        self._patch_header()  # When FFmpeg closes the file it may write the header again, with the placeholder.
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._close_encoder()
        with self._file, suppress(OSError):
            if self._last_good_size is not None:  # A partial fragment would make a live recording a damaged file.
                self._file.truncate(self._last_good_size)

    def _close_encoder(self) -> None:
        self._renderer.close()
        with suppress(av.FFmpegError):
            self._container.close()
        # PyAV frees an encoder with its last reference. NVENC has few sessions, and must not outlive its CUDA context.
        with self._device:
            self._stream = None

    def notes(self) -> list[str]:
        notes = (
            self._encoder_notes + self._renderer.notes() + describe_lost_tags(self._header, self._settings, self._tags)
        )
        for number, track in enumerate(self._audio.values(), 1):
            notes += [f"Audio track {number} of {self._header.name} {note}." for note in track.notes()]
        return notes


def _storable_tags(header: Header, settings: Settings) -> Tags:
    """Return the tags that are still true of the output, and that its container can store."""
    tags = header.tags if 1 <= header.rate <= MAX_TIMECODE_RATE else replace(header.tags, timecode=None)
    if settings.mode == "crop":  # A crop is neither a whole sphere nor a pair of views.
        return replace(tags, projection=None, stereo=None)
    stereo_modes = track_header.WEBM_STEREO_MODES if settings.format == "webm" else track_header.MP4_STEREO_MODES
    return replace(
        tags,
        projection=tags.projection if tags.projection and tags.projection.kind in track_header.PROJECTIONS else None,
        stereo=tags.stereo if tags.stereo in stereo_modes else None,
    )


def _software_codec(settings: Settings, width: int, height: int) -> _Codec:
    if settings.format == "webm":
        return _Codec("libvpx-vp9", "yuv420p", VP9)
    if settings.mode == "cutout":
        return _Codec("prores_ks", "yuv444p", PRORES, "yuva444p10le")
    layout = "yuv444p" if width % 2 or height % 2 else "yuv420p"  # H.264 needs even sides for subsampled chroma.
    return _Codec("libx264", layout, X264_MAPS if settings.mode in MAP_MODES else X264)


def _muxer_options(container_format: str, live: bool) -> dict[str, str]:
    """Return the muxer's options. A live recording gets one-second fragments, which play without a final index."""
    # The muxer waits at most half a second for an audio track that has stopped, and writes each packet at once.
    low_latency = {"flush_packets": "1", "max_interleave_delta": "500000"}
    if container_format == "webm":  # WebM is always flushed, because its header is patched on disk.
        return low_latency | {"cluster_time_limit": "1000"} if live else {"flush_packets": "1"}
    if live:  # A hybrid fragmented file becomes an ordinary one when it is closed.
        return low_latency | {"movflags": "+hybrid_fragmented+empty_moov", "frag_duration": "1000000"}
    return {"movflags": "+faststart", "movie_timescale": "90000"}
