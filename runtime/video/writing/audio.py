"""The audio tracks of an output video, which are copied where possible and otherwise transcoded.

Bad audio never stops the video. Damaged packets are dropped, and a note tells the user.
"""

import io
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, cast

import av
import numpy as np
from av.container import OutputContainer

from ...errors import raise_if_out_of_memory
from ..reading.audio import AudioDecoder
from ..reading.source import Header
from .audio_labels import copy_labels
from .audio_trimming import AudioTrimmer, TimedAudio

SAMPLE_RATE = 48000
BIT_RATE_PER_CHANNEL = 96000
MAX_DRIFT = 0.1  # If audio is further than this many seconds from its timestamps, we insert silence or drop audio.
MAX_SILENCE = 60  # In a file, a gap of more seconds than this is not filled with silence, and stays a gap.
MAX_LIVE_LAG = 5  # Live audio that is more than this many seconds behind the video counts as a dropout.
MAX_AMPLITUDE = 100  # Full scale is 1. A damaged packet can decode to huge values or NaN, which the encoder rejects.

# Only these codecs are copied. The containers accept others too, but some browsers, phones or editors stay silent.
_PCM = ("pcm_u8", *(f"pcm_{kind}{order}" for kind in ("s16", "s24", "s32", "f32") for order in ("le", "be")))
_COPYABLE_CODECS = {"mp4": ("aac",), "mov": ("aac", *_PCM), "webm": ("opus", "vorbis")}
_RARE_AAC_PROFILES = ("Main", "SSR", "LTP", "LD", "ELD", "xHE-AAC")  # Many players lack these, so they are transcoded.


class AudioTrack:
    """Receives the packets of one input audio stream.

    Attributes:
        dropped: The number of packets that were damaged or out of order.
        lost_labels: Descriptions of the track's language and dispositions that the output's format cannot store.
    """

    dropped = 0
    lost_labels: Sequence[str] = ()

    def write(self, packet: av.Packet) -> None:
        pass

    def fill_dropout(self, video_seconds: float) -> None:
        """Add silence if a live source's audio has fallen far behind its video, which has reached `video_seconds`."""

    def finish(self) -> None:
        pass

    def notes(self) -> list[str]:
        """Return the warnings for the user, as words that can follow "Audio track 1 of a.mp4"."""
        notes = [f"has damaged or misplaced packets, which are left out ({self.dropped})"] if self.dropped else []
        if self.lost_labels:
            notes.append(f"loses its {' and '.join(self.lost_labels)}, which this format cannot store")
        return notes


def add_audio_track(container: OutputContainer, source: av.AudioStream, header: Header) -> AudioTrack:
    """Add a stream to `container` for the input's audio stream `source`, and return the track that fills it."""
    if source.codec_context is None:
        return _UndecodableTrack()
    decoder = AudioDecoder(source)
    formats = {decoder.declared_format} | (header.audio_formats or {}).get(source.index, set())
    # The output's header declares one codec, channel count and sample rate, so a copy needs all three to be known and
    # constant. A live source may change them at any time. An excerpt is not copied, since it may start mid-packet.
    is_constant = header.audio_formats is not None and len(formats) == 1 and all(decoder.declared_format)
    track: _CopiedTrack | _TranscodedTrack
    if is_constant and not header.excerpt and _can_copy(source, container.format.name):
        track = _CopiedTrack(container, source, header.origin)
    else:
        track = _TranscodedTrack(container, decoder, max(each.channels for each in formats), header)
    track.lost_labels = copy_labels(source, track.stream, container.format.name)
    return track


def _can_copy(source: av.AudioStream, container_format: str) -> bool:
    context = source.codec_context
    if context.codec.canonical_name not in _COPYABLE_CODECS[container_format] or context.profile in _RARE_AAC_PROFILES:
        return False
    # A muxer rejects some sample rates and layouts of a codec that it supports, so try the stream in memory first.
    try:
        with av.open(io.BytesIO(), "w", format=container_format) as trial:
            trial.add_stream_from_template(source, opaque=True)
            trial.start_encoding()
    except (av.FFmpegError, ValueError):
        return False
    return True


class _UndecodableTrack(AudioTrack):
    def notes(self) -> list[str]:
        return ["cannot be decoded, and is left out"]


class _CopiedTrack(AudioTrack):
    """Copies packets without decoding them. `origin` is the input's timestamp, in seconds, that becomes zero."""

    def __init__(self, container: OutputContainer, source: av.AudioStream, origin: Fraction) -> None:
        self._container, self._origin = container, origin
        self.stream: Any = container.add_stream_from_template(source, opaque=True)
        self._last_dts: int | None = None

    def write(self, packet: av.Packet) -> None:
        if packet.dts is None:
            self.dropped += 1
            return
        # Compare timestamps in the output's time base, since two different timestamps may round to one value there.
        time_base = self.stream.time_base
        scale = packet.time_base / time_base
        dts = round(packet.dts * scale - self._origin / time_base)
        duration = round((packet.duration or 0) * scale)
        if self._last_dts is not None and dts <= self._last_dts:
            if self._last_dts - dts > max(duration, MAX_DRIFT / 2 / time_base):
                self.dropped += 1
                return
            dts = self._last_dts + 1  # Recorders sometimes repeat a timestamp, which muxers reject.
        packet.stream = self.stream
        packet.time_base = time_base
        packet.dts = packet.pts = self._last_dts = dts
        packet.duration = duration
        try:
            self._container.mux(packet)
        except (av.InvalidDataError, av.error.PatchWelcomeError):
            self.dropped += 1


class _TranscodedTrack(AudioTrack):
    """Resamples audio whose rate and layout may change midway, and encodes it as one continuous track."""

    def __init__(self, container: OutputContainer, decoder: AudioDecoder, channels: int, header: Header) -> None:
        self._container, self._decoder = container, decoder
        self._origin, self._live = header.origin, header.live
        self.stream: Any = container.add_stream("libopus" if container.format.name == "webm" else "aac", SAMPLE_RATE)
        self.stream.layout = {1: "mono", 6: "5.1", 8: "7.1"}.get(channels, "stereo")
        self._channels = self.stream.channels
        self.stream.bit_rate = BIT_RATE_PER_CHANNEL * self._channels
        self._max_input_channels = 0
        self._resampler: av.AudioResampler | None = None
        self._resampler_input: tuple[str, str, int] | None = None
        # The output index of the next sample. In a file, the first packet's timestamp sets it.
        self._position: int | None = 0 if header.live else None
        self._trimmer = AudioTrimmer(header.excerpt) if header.excerpt else None

    def write(self, packet: av.Packet) -> None:
        for frame in self._convert(packet):
            self._encode(frame)

    def fill_dropout(self, video_seconds: float) -> None:
        # If we waited for the audio to return, the silence would be stored far from the video of the same time.
        missing = round((video_seconds - MAX_LIVE_LAG) * SAMPLE_RATE) - (self._position or 0)
        for frame in self._make_silence(missing):
            self._encode(frame)

    def finish(self) -> None:
        for frame in (*self._convert(None), *self._flush_resampler()):
            self._encode(frame)
        self._container.mux(self.stream.encode(None))

    def notes(self) -> list[str]:
        notes = super().notes()
        if self._max_input_channels > self._channels:
            notes.append(f"is mixed down from {self._max_input_channels} channels to {self._channels}")
        return notes

    def _convert(self, packet: av.Packet | None) -> Iterator[av.AudioFrame]:
        """Yield the packet's audio in the output's format. None flushes the decoder and the trimmer."""
        try:
            decoded = [
                TimedAudio(frame, None if frame.pts is None or packet is None else frame.pts * packet.time_base)
                for frame in self._decoder.decode(packet)
            ]
            for frame, seconds in self._trimmer.trim(decoded, is_last=packet is None) if self._trimmer else decoded:
                yield from self._align_and_resample(frame, seconds)
        except (av.FFmpegError, ValueError) as error:
            raise_if_out_of_memory(error)
            # After a seek, the decoder may fail on its first packets. Those packets precede the excerpt.
            is_expected = self._trimmer and packet and (packet.pts or 0) * packet.time_base < self._origin
            if packet is not None and not is_expected:
                self.dropped += 1

    def _align_and_resample(self, frame: av.AudioFrame, seconds: Fraction | None) -> Iterator[av.AudioFrame]:
        """Keep the audio in sync: fill a gap before `frame` with silence, or drop `frame` if its time has passed."""
        input_format = (frame.format.name, frame.layout.name, frame.sample_rate)
        if input_format != self._resampler_input:
            yield from self._flush_resampler()
            self._resampler = av.AudioResampler("fltp", self.stream.layout, SAMPLE_RATE)
            self._resampler_input = input_format
            self._max_input_channels = max(self._max_input_channels, frame.layout.nb_channels)
        position = self._position or 0
        wanted = position if seconds is None else round((seconds - self._origin) * SAMPLE_RATE)
        gap = wanted - position
        # A live source's first audio is placed exactly. After that, its timestamps are allowed some jitter.
        tolerance = MAX_DRIFT * SAMPLE_RATE if position else 0
        if self._position is None or (not self._live and gap > MAX_SILENCE * SAMPLE_RATE):
            self._position = wanted
        elif gap < -tolerance:
            if position > 0:  # Audio from before a live source's first video frame does not count as lost.
                self.dropped += 1
            return
        elif gap > tolerance:
            yield from self._make_silence(gap)
        assert self._resampler
        frame.pts = None
        yield from self._resampler.resample(frame)

    def _flush_resampler(self) -> list[av.AudioFrame]:
        resampler = self._resampler
        self._resampler = self._resampler_input = None
        return [frame for frame in resampler.resample(None) if frame] if resampler else []

    def _make_silence(self, samples: int) -> Iterator[av.AudioFrame]:
        for start in range(0, samples, SAMPLE_RATE):
            yield self._to_frame(np.zeros((self._channels, min(samples - start, SAMPLE_RATE)), np.float32))

    def _to_frame(self, samples: np.ndarray) -> av.AudioFrame:
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "fltp", self.stream.layout.name)
        frame.sample_rate = SAMPLE_RATE
        return frame

    def _encode(self, frame: av.AudioFrame) -> None:
        position = self._position or 0
        self._position = position + frame.samples
        if not frame.samples:
            return
        channels = [np.frombuffer(cast(bytes, plane), np.float32, frame.samples) for plane in frame.planes]
        samples = np.stack(channels[: self._channels])
        if not (np.abs(samples) < MAX_AMPLITUDE).all():
            self.dropped += 1
            samples[:] = 0
        frame = self._to_frame(samples)
        frame.pts = position
        frame.time_base = Fraction(1, SAMPLE_RATE)
        self._container.mux(self.stream.encode(frame))
