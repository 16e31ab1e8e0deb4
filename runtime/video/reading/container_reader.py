"""From the packets of a file or stream that FFmpeg has opened to its pictures and sound."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

import av
from av.container import InputContainer
from av.format import Flags

from ...errors import InputError
from ..limits import check_size
from ..picture import Picture
from .containers import all_packets, explaining_a_late_index, has_flag, reading, video_stream
from .decoding import DecodedFrame, VideoDecoder
from .display import Display
from .excerpt import from_key_frame, seconds_of
from .length import Tally
from .sound import Sound
from .timeline import Timed, Timeline, next_pts

_LATEST_SEEK = 1e9  # Seconds. FFmpeg counts microseconds in 64 bits.


class ContainerReader:
    """Reads a `container` once. All times are seconds on its own clock. `rate` is the usual frame rate."""

    def __init__(self, container: InputContainer, name: str, rate: Fraction, live: bool) -> None:
        self._container, self._name, self._rate, self._live = container, name, rate, live
        self._stream = video_stream(container, name)
        self._time_base = Fraction(self._stream.time_base or 1 / rate)  # The seconds in a tick.
        self._tick = max(round(1 / (rate * self._time_base)), 1)  # The ticks in a usual frame.
        self._decoder: VideoDecoder | None = None
        self._has_sought = False
        self.decode_from: float | None = None  # Packets that no picture from this time on needs are not decoded.

    def read(self, with_sound: bool) -> Iterator[Picture | Sound]:
        shown = self._show(self._decode(with_sound))
        return shown if self._live else _until_the_next(shown, _stated_end(self._stream), self._tick)

    def damaged_frames(self) -> int:
        return self._decoder.damaged if self._decoder else 0

    def seek(self, seconds: float) -> None:
        with reading(self._name):
            self._container.seek(int(min(seconds, _LATEST_SEEK) * av.time_base))
        self._has_sought = True

    def time_of_first_picture(self) -> Fraction:
        """It reads on in the input, so ask a spare reader."""
        first = next(self._decode(with_sound=False))
        assert isinstance(first, DecodedFrame)
        return next_pts(first.pts, None, self._tick) * self._time_base

    def key_frame_before(self, seconds: float) -> float:
        """It moves about in the input, so ask a spare reader."""
        self.seek(seconds)
        with reading(self._name):
            packet = next(self._container.demux(self._stream))
        return min(seconds_of(packet) or 0, seconds)

    def _show(self, decoded: Iterator[DecodedFrame | Sound]) -> Iterator[Picture | Sound]:
        name, stream, time_base, tick = self._name, self._stream, self._time_base, self._tick
        display = Display(stream.codec_context.name)
        aspect = Fraction(stream.sample_aspect_ratio or 1)
        times: deque[tuple[int, int]] = deque()
        last: tuple[int, int] | None = None

        def pictures(frames: Iterator[av.VideoFrame]) -> Iterator[Picture]:
            with reading(name):
                for frame in frames:
                    yield Picture(frame, *times.popleft(), time_base, 1 / aspect if display.transposed else aspect)

        for item in decoded:
            if isinstance(item, Sound):
                yield item
                continue
            check_size(name, item.frame.width, item.frame.height)
            times.append(last := (next_pts(item.pts, last, tick), item.duration or tick))
            yield from pictures(display.push(item.frame))
        yield from pictures(display.flush())

    def _decode(self, with_sound: bool) -> Iterator[DecodedFrame | Sound]:
        name, container, stream = self._name, self._container, self._stream
        self._decoder = decoder = VideoDecoder(stream, self._tick, self._live)
        # A recording of a broadcast starts anywhere, and a player shows it from its first key frame.
        started, has_frames = container.format.name != "mpegts", False
        tally = Tally(container, stream)
        packets = self._packets(tally)
        if self.decode_from is not None:
            packets = from_key_frame(packets, stream.index, self.decode_from)
        # FFmpeg reads through a pipe to an index at the end, and then cannot go back to the first frame.
        may_need_to_go_back = self._live and stream.frames and container.format.name.startswith("mov")
        with reading(name), explaining_a_late_index(name, lambda: bool(may_need_to_go_back and not has_frames)):
            for packet in packets:
                if packet.stream.index != stream.index:
                    if with_sound and packet.size:
                        yield Sound(packet.stream.index, packet)
                elif started := started or packet.is_keyframe:
                    for decoded in decoder.decode(packet):
                        has_frames = True
                        yield decoded
        if not has_frames:
            raise InputError(f"{name} holds no frame that can be decoded. Copy or download it again.")
        # A broadcast or a DVD's stream states no length, and may be cut anywhere.
        is_cut_off = decoder.ends_within_a_packet and not has_flag(container, Flags.ts_discont)
        if not self._live and (is_cut_off or decoder.ends_in_zeros):
            raise damaged(name)
        if not self._has_sought and (shortfall := tally.shortfall()):
            raise InputError(
                f"{name} is not whole: it {shortfall}. Copy it again, or keep what there is with ffmpeg -c copy."
            )

    def _packets(self, tally: Tally) -> Iterator[av.Packet]:
        """Video and audio, with repaired timestamps. Audio counts even where it is not kept, so all modes agree."""

        def timed() -> Iterator[Timed[av.Packet]]:
            for packet in all_packets(self._container):
                tally.add(packet)
                index, is_video = packet.stream.index, packet.stream.index == self._stream.index
                if not is_video and packet.stream.type != "audio":
                    continue
                if packet.dts is None or not packet.time_base:
                    yield Timed(packet, index, None)
                    continue
                unit, shown = float(packet.time_base), max(packet.dts, packet.dts if packet.pts is None else packet.pts)
                duration = (packet.duration or 0) * unit or (1 / float(self._rate) if is_video else 0)
                is_key_frame = is_video and packet.is_keyframe
                yield Timed(packet, index, packet.dts * unit, end=shown * unit + duration, is_key_frame=is_key_frame)

        may_leap = self._live or has_flag(self._container, Flags.ts_discont)
        for packet, shift in Timeline[av.Packet](may_leap).repair(timed()):
            if shift and packet.time_base:
                ticks = round(shift / packet.time_base)
                packet.pts, packet.dts = (None if time is None else time + ticks for time in (packet.pts, packet.dts))
            yield packet


def _until_the_next(items: Iterator[Picture | Sound], end: int | None, tick: int) -> Iterator[Picture | Sound]:
    """Make each picture last until the next, and the last until `end`. A packet's own duration may be another's."""
    held: Picture | None = None
    for item in items:
        if isinstance(item, Sound):
            yield item
            continue
        if held:
            yield replace(held, duration=item.pts - held.pts)
        held = item
    if held:
        yield held if end is None else replace(held, duration=end - held.pts if end > held.pts else tick)


def _stated_end(stream: av.VideoStream) -> int | None:
    """Only MP4 and MOV state it exactly, and only where their index is whole."""
    is_exact = stream.container.format.name.startswith("mov") and stream.frames and stream.duration
    return (stream.start_time or 0) + (stream.duration or 0) if is_exact else None


def damaged(name: str) -> InputError:
    return InputError(f"{name} is truncated or damaged. Copy it again, or repair it by transcoding with FFmpeg.")
