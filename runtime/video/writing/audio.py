"""An output's audio tracks. Trouble with one never stops the video: the damage is left out, and a note says so."""

import io
import sys
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, cast

import av
import numpy as np
from av.container import OutputContainer

from ..reading.header import Header
from ..reading.sound_forms import SoundDecoder

SAMPLE_RATE = 48000
DRIFT = 0.1  # Seconds by which sound may stray from its timestamps before silence is added or sound is dropped.
LONGEST_SILENCE = 60  # Seconds. In a file, a longer gap stays a gap in the timestamps.
LONGEST_LAG = 5  # Seconds. A recording's sound that is further behind its picture has dropped out.

# Only these are copied. A container also accepts other codecs, which players then cannot play.
_PCM = ("pcm_u8", *(f"pcm_{kind}{order}" for kind in ("s16", "s24", "s32", "f32") for order in ("le", "be")))
_COPIED = {
    "mp4": ("aac", "mp3", "ac3", "eac3", "alac", "flac", "opus"),
    "mov": ("aac", "mp3", "ac3", "eac3", "alac", *_PCM),
    "webm": ("opus", "vorbis"),
}


class Track:
    """This base leaves the track out. `damaged` counts the packets that were lost."""

    def __init__(self) -> None:
        self.damaged = 0

    def write(self, packet: av.Packet) -> None:
        pass

    def keep_up(self, seconds: float) -> None:
        """A recording's picture has come this far."""

    def finish(self) -> None:
        pass

    def notes(self) -> list[str]:
        """Each continues "Audio track 1 of a.mp4"."""
        return ["cannot be decoded, and is left out"]


def add_track(container: OutputContainer, source: av.AudioStream, header: Header) -> Track:
    if source.codec_context is None:
        return Track()
    decoder = SoundDecoder(source)
    stated = decoder.stated
    forms = {stated} | (header.sound_forms or {}).get(source.index, set())
    # A copied track states one form, in the output's header. A recording's sound may change its form at any time.
    is_steady = header.sound_forms is not None and forms == {stated} and all(stated)
    track: _Written
    # A copy could be cut only between packets.
    if is_steady and not header.excerpt and _takes_a_copy(container.format.name, source):
        track = _Copied(container, container.add_stream_from_template(source, opaque=True), header.origin)
    else:
        track = _Encoded(container, decoder, max(form.channels for form in forms), header)
    if source.language:
        track.stream.metadata["language"] = source.language
    return track


def _takes_a_copy(kind: str, source: av.AudioStream) -> bool:
    """A muxer refuses some rates and layouts of a codec that it knows, and with them the whole file."""
    if source.codec_context.codec.canonical_name not in _COPIED[kind]:
        return False
    try:
        with av.open(io.BytesIO(), "w", format=kind) as trial:
            trial.add_stream_from_template(source, opaque=True)
            trial.start_encoding()
    except (av.FFmpegError, ValueError):
        return False
    return True


class _Written(Track):
    """`origin` is the input's time, in seconds, that becomes zero."""

    def __init__(self, container: OutputContainer, stream: Any, origin: Fraction) -> None:
        super().__init__()
        self._container, self.stream, self._origin = container, stream, origin

    def notes(self) -> list[str]:
        return [f"has damaged or misplaced packets, which are left out ({self.damaged})"] if self.damaged else []


class _Copied(_Written):
    _last_dts: int | None = None

    def write(self, packet: av.Packet) -> None:
        if packet.dts is None:
            self.damaged += 1
            return
        # In the output's ticks, since two that differ in the input's may be rounded to the same.
        scale = packet.time_base / self.stream.time_base
        dts = round(packet.dts * scale - self._origin / self.stream.time_base)
        duration = round((packet.duration or 0) * scale)
        if self._last_dts is not None and dts <= self._last_dts:
            if self._last_dts - dts > max(duration, DRIFT / 2 / self.stream.time_base):
                self.damaged += 1
                return
            dts = self._last_dts + 1  # Recorders repeat a timestamp now and then, which muxers refuse.
        packet.stream, packet.time_base = self.stream, self.stream.time_base
        packet.dts = packet.pts = self._last_dts = dts
        packet.duration = duration
        try:
            self._container.mux(packet)
        except (av.InvalidDataError, av.error.PatchWelcomeError):
            self.damaged += 1


class _Encoded(_Written):
    """Sound of any rate and layout, which may change midway, becomes one unbroken track."""

    def __init__(self, container: OutputContainer, decoder: SoundDecoder, channels: int, header: Header) -> None:
        stream: Any = container.add_stream("libopus" if container.format.name == "webm" else "aac", SAMPLE_RATE)
        stream.layout = {1: "mono", 6: "5.1", 8: "7.1"}.get(channels, "stereo")
        stream.bit_rate = 96000 * stream.channels
        super().__init__(container, stream, header.origin)
        self._decoder, self._live = decoder, header.live
        self._form: tuple[str, str, int] | None = None
        self._resampler: av.AudioResampler | None = None
        self._channels, self._most_channels = stream.channels, 0
        self._position: int | None = 0 if header.live else None  # Of the next sample in the output.
        # The samples that an excerpt keeps.
        duration = header.excerpt and header.excerpt.duration
        self._first = 0 if header.excerpt else -sys.maxsize
        self._end = round(duration * SAMPLE_RATE) if duration else sys.maxsize

    def write(self, packet: av.Packet) -> None:
        for frame in self._decode(packet):
            self._encode(frame)

    def keep_up(self, seconds: float) -> None:
        # Silence written only when the sound returns would lie far from its picture in the file.
        for frame in self._silence(round((seconds - LONGEST_LAG) * SAMPLE_RATE) - (self._position or 0)):
            self._encode(frame)

    def finish(self) -> None:
        for frame in (*self._decode(None), *self._drain()):
            self._encode(frame)
        self._container.mux(self.stream.encode(None))

    def notes(self) -> list[str]:
        mixed = [f"is mixed down from {self._most_channels} channels to {self._channels}"]
        return super().notes() + (mixed if self._most_channels > self._channels else [])

    def _decode(self, packet: av.Packet | None) -> Iterator[av.AudioFrame]:
        """Frames in the output's form, and silence for what is missing."""
        try:
            for frame in self._decoder.decode(packet):
                time = None if frame.pts is None or packet is None else frame.pts * packet.time_base
                yield from self._place(frame, time)
        except (av.FFmpegError, ValueError):
            # A decoder that starts midway, for an excerpt, may fail on its first packets.
            is_run_up = self._first == 0 and packet and (packet.pts or 0) * packet.time_base < self._origin
            self.damaged += packet is not None and not is_run_up

    def _place(self, frame: av.AudioFrame, time: Fraction | None) -> Iterator[av.AudioFrame]:
        if (form := (frame.format.name, frame.layout.name, frame.sample_rate)) != self._form:
            yield from self._drain()
            self._form, self._resampler = form, av.AudioResampler("fltp", self.stream.layout, SAMPLE_RATE)
            self._most_channels = max(self._most_channels, frame.layout.nb_channels)
        wanted = (self._position or 0) if time is None else round((time - self._origin) * SAMPLE_RATE)
        gap = wanted - (self._position or 0)
        # A recording's first sound is placed exactly, and later sound is allowed the jitter of its timestamps.
        allowed = DRIFT * SAMPLE_RATE if self._position else 0
        if self._position is None or (not self._live and gap > LONGEST_SILENCE * SAMPLE_RATE):
            self._position = wanted
        elif gap < -allowed:
            self.damaged += self._position > 0  # Sound from before a recording's first picture is no loss.
            return
        elif gap > allowed:
            yield from self._silence(gap)
        assert self._resampler
        frame.pts = None
        yield from self._resampler.resample(frame)

    def _drain(self) -> list[av.AudioFrame]:
        resampler, self._resampler, self._form = self._resampler, None, None
        return [frame for frame in resampler.resample(None) if frame] if resampler else []

    def _silence(self, samples: int) -> Iterator[av.AudioFrame]:
        for start in range(0, samples, SAMPLE_RATE):
            yield self._frame_of(np.zeros((self._channels, min(samples - start, SAMPLE_RATE)), np.float32))

    def _frame_of(self, samples: np.ndarray) -> av.AudioFrame:
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "fltp", self.stream.layout.name)
        frame.sample_rate = SAMPLE_RATE
        return frame

    def _encode(self, frame: av.AudioFrame) -> None:
        position = self._position or 0
        self._position = position + frame.samples
        first, end = max(position, self._first), min(self._position, self._end)
        if first >= end:
            return
        channels = [np.frombuffer(cast(bytes, plane), np.float32, frame.samples) for plane in frame.planes]
        samples = np.stack(channels[: self._channels])[:, first - position : end - position]
        if not (np.abs(samples) < 100).all():  # A damaged packet may decode to values that make the encoder fail.
            self.damaged += 1
            samples[:] = 0
        frame = self._frame_of(samples)
        frame.pts, frame.time_base = first, Fraction(1, SAMPLE_RATE)
        self._container.mux(self.stream.encode(frame))
