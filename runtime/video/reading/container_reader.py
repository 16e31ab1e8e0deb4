"""Reading frames and audio from a file, camera or stream that FFmpeg opens.

Each packet is demuxed, has its timestamps repaired (`timeline`), is decoded (`decoding`) and is filtered (`display`).
"""

import re
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import av

from ...errors import NO_MEMORY, InputError, MamError, OutOfMemoryError, raise_if_out_of_memory
from ..frame import Frame
from .audio import VARIABLE_AUDIO_CONTAINERS, Audio, AudioFormat, scan_audio_formats
from .completeness import ExcerptCheck, LengthCheck
from .containers import all_packets, ffmpeg_errors, is_broadcast, open_container, stream_of, video_stream
from .decoding import DecodedFrame, VideoDecoder
from .display import DisplayFilter
from .excerpt import Excerpt, packet_time, skip_to_key_frame
from .images import read_dpi
from .locations import camera_of, display_name, has_image_suffix, is_file, is_url
from .nvdec import Nvdec
from .tags import Tags, read_tags
from .timeline import TimedPacket, Timeline, monotonic_pts, start_time
from .validation import check_size, has_broken_blocks

_INDEXED_FORMATS = ("mov", "matroska", "avi")  # A seek in these formats lands on a key frame before its target.
_DOWNLOAD_SCHEME = re.compile(r"(https?|s?ftp)://", re.IGNORECASE)
_MAX_FRAME_RATE = 1000  # When FFmpeg guesses a higher rate, it has mistaken the time base for the frame rate.
_MAX_SEEK_SECONDS = 1e9  # A much later time would overflow FFmpeg's 64-bit count of microseconds.
_SEEK_MARGIN_SECONDS = 0.5
# Decoding starts this much before an excerpt, for the sake of reordered frames, the deinterlacer and the audio.
_PRE_ROLL_SECONDS, _PRE_ROLL_FRAMES = 1, 4


class ContainerReader:
    """Reads an input once. `source.Header` describes the public attributes.

    Times are the input's timestamps in seconds, which need not start at zero. A key frame here is the codec's.
    """

    def __init__(self, location: str, default_rate: Fraction, gpu: int | None = None) -> None:
        self._location, self._name = location, display_name(location)
        self._is_file = is_file(location)
        self._nvdec = Nvdec(None if has_image_suffix(location) else gpu)
        with ExitStack() as on_failure, self._nvdec.device:
            container = self._container = on_failure.enter_context(open_container(location, self._nvdec.hwaccel))
            stream = self._stream = video_stream(container, self._name)
            on_failure.pop_all()

        seconds = max(container.duration or 0, 0) / av.time_base
        self.live = self._is_live(has_duration=seconds > 0)
        self.audio = list(container.streams.audio)
        guessed_rate = _to_fraction(stream.guessed_rate)
        self.rate = guessed_rate if guessed_rate and guessed_rate <= _MAX_FRAME_RATE else default_rate
        self.frames = stream.frames or (round(seconds * self.rate) if seconds else None)
        base_rate, average_rate = stream.base_rate, stream.average_rate
        self.has_pauses = not (base_rate and average_rate and abs(average_rate / base_rate - 1) < 0.01)

        self._time_base = _to_fraction(stream.time_base) or 1 / self.rate
        self._frame_duration = max(round(1 / (self.rate * self._time_base)), 1)  # In units of the time base.
        self._decoder: VideoDecoder | None = None
        self._decode_from: float | None = None
        self._has_seeked = False
        self._length_check = LengthCheck(container, stream)
        self._excerpt_check: ExcerptCheck | None = None
        self._waits_for_next_frame = not self.live  # Waiting makes durations exact, but delays a live source's output.

    def _is_live(self, has_duration: bool) -> bool:
        """Return whether the input can be read only once, as it arrives."""
        format_name = self._container.format.name
        if self._is_file:  # An SDP file, or a playlist without an end, is on disk but refers to a live stream.
            return format_name in ("sdp", "hls") and not has_duration
        # A live relay of a file may declare that file's duration. Only a download also has a size, index or playlist.
        is_finite = (self._container.size or 0) > 0 or self._stream.frames or format_name == "hls"
        return not (has_duration and is_finite and _DOWNLOAD_SCHEME.match(self._location))

    def close(self) -> None:
        self._container.close()

    def find_origin(self, first_frame: Fraction) -> Fraction:
        """Return the time at which the input begins, given the time of its first frame."""
        if self.live:
            return first_frame
        audio_starts = [
            stream.start_time * stream.time_base
            for stream in self.audio
            if stream.start_time is not None and stream.time_base and stream.codec_context
        ]
        return start_time(first_frame, audio_starts, is_broadcast(self._container))

    def audio_formats(self, with_audio: bool) -> dict[int, set[AudioFormat]] | None:
        """Return the formats in each audio stream, an empty dict if they cannot change, or None if they are unknown."""
        if self.live:
            return None
        if not with_audio or self._container.format.name not in VARIABLE_AUDIO_CONTAINERS:
            return {}
        return scan_audio_formats(self._location) if self._is_file else None

    def tags(self, first: Frame) -> Tags:
        """Return the video's tags, given the first frame that is kept."""
        assert self._decoder
        skipped = (first.pts - (self._stream.start_time or 0)) * self._time_base * self.rate
        return read_tags(self._stream, self._decoder.side_data.of_first_frame, self.rate, round(skipped))

    def damaged_frames(self) -> int:
        return self._decoder.damaged_frames if self._decoder else 0

    def notes(self) -> list[str]:
        notes = []
        if count := self.damaged_frames():
            notes.append(
                f"{self._name} has {count} damaged frame{'s' if count > 1 else ''}, concealed as a player does."
            )
        if reason := self._nvdec.fallback_reason:
            notes.append(f"{self._name} was decoded in software, which may be slower, because {reason}.")
        return notes

    def skip_to(self, excerpt: Excerpt) -> None:
        """Prepare to read only the excerpt, and to decode little of what comes before it."""
        if self.live:
            # Only the next frame tells whether the frame before the start is still shown then, as in a pause.
            self._waits_for_next_frame = excerpt.start > 0
            return
        self._excerpt_check = ExcerptCheck(excerpt, self._stream, self._length_check)
        if not excerpt.start:
            return
        # Only the first decoded frame shows where an input begins. Decoding consumes packets, so use a second reader.
        with closing(ContainerReader(self._location, self.rate)) as probe:
            first = next(probe._decode(with_audio=False))
            assert isinstance(first, DecodedFrame)
            first_time = (first.pts or 0) * self._time_base
            excerpt.input_origin = self.find_origin(first_time)
            pre_roll = max(_PRE_ROLL_SECONDS, _PRE_ROLL_FRAMES / float(self.rate))
            self._decode_from = float(excerpt.input_origin) + float(excerpt.start) - pre_roll
            is_indexed = self._is_file and self._container.format.name.startswith(_INDEXED_FORMATS)
            if is_indexed and self._decode_from > first_time:
                # Seek to before the last key frame, because `skip_to_key_frame` needs two key frames.
                target = probe._find_key_frame(self._decode_from) - _SEEK_MARGIN_SECONDS
                if target > first_time:
                    self._seek(target)

    def seek_from_start(self, seconds: float) -> float:
        """Seek to a key frame near `seconds` after the container's start, and return the time that was aimed for."""
        target = seconds + (self._container.start_time or 0) / av.time_base
        self._seek(target)
        return target

    def _seek(self, time: float) -> None:
        with ffmpeg_errors(self._name):
            self._container.seek(int(min(time, _MAX_SEEK_SECONDS) * av.time_base))
        self._has_seeked = True

    def _find_key_frame(self, time: float) -> float:
        """Seek to the last key frame before `time`, and return its time."""
        self._seek(time)
        with ffmpeg_errors(self._name):
            packet = next(self._container.demux(self._stream))
        return min(packet_time(packet) or 0, time)

    def read(self, with_audio: bool) -> Generator[Frame | Audio, None, None]:
        """Yield the frames and audio packets, and then raise an InputError if the input was incomplete."""
        items = self._filter(self._decode(with_audio))
        yield from self._with_exact_durations(items) if self._waits_for_next_frame else items
        if self._excerpt_check and self._excerpt_check.stop is not None:
            return  # The excerpt ended before the input did, so `check_excerpt` decides.
        assert self._decoder
        # A broadcast or a DVD's stream declares no length, so it is allowed to end anywhere.
        is_cut_off = self._decoder.ends_within_a_packet and not is_broadcast(self._container)
        if not self.live and (is_cut_off or self._decoder.ends_in_zeros):
            raise self._damage_error()
        shortfall = None
        if self._excerpt_check and self._container.format.name == "avi":
            shortfall = self._length_check.describe_skipped_frames(is_at_end=True)
        elif not self._has_seeked:
            shortfall = self._length_check.describe_shortfall()
        self._require_complete(shortfall, self._excerpt_check.start if self._excerpt_check else 0)
        self._excerpt_check = None  # Nothing is left for `check_excerpt` to do.

    def check_excerpt(self) -> None:
        """Raise an InputError if there is a hole in the excerpt. Call this when all of the excerpt has been read."""
        if check := self._excerpt_check:
            check.mark_end()
            self._require_complete(check.shortfall, check.start, check.stop)

    def _require_complete(self, shortfall: str | None, start: int, stop: int | None = None) -> None:
        """Raise an InputError for a `shortfall`, or if the file is broken between these two byte offsets."""
        if shortfall:
            raise InputError(
                f"{self._name} is incomplete: it {shortfall}. Copy it again, or keep what there is with ffmpeg -c copy."
            )
        if self._is_file:
            with Path(self._location).open("rb") as file:
                if has_broken_blocks(file, start, stop):
                    raise self._damage_error()

    def _demux(self) -> Iterator[av.Packet]:
        """Yield the video and audio packets, with repaired timestamps.

        Audio takes part in the repair even if the output has none, so that all output formats get the same timestamps.
        """

        def timed_packets() -> Iterator[TimedPacket[av.Packet]]:
            for packet in all_packets(self._container):
                self._length_check.add(packet)
                if stream_of(packet).index == self._stream.index or stream_of(packet).type == "audio":
                    yield self._with_times(packet)

        # A file that arrives through a pipe keeps its long pauses, as it does when it is read from the disk.
        is_pipe = not (self._is_file or is_url(self._location) or camera_of(self._location))
        timeline = Timeline[av.Packet](may_jump_ahead=(self.live and not is_pipe) or is_broadcast(self._container))
        for packet, offset in timeline.repair(timed_packets()):
            if offset and packet.time_base:
                ticks = round(offset / packet.time_base)
                packet.pts = None if packet.pts is None else packet.pts + ticks
                packet.dts = None if packet.dts is None else packet.dts + ticks
            if self._excerpt_check and stream_of(packet).index == self._stream.index:
                self._excerpt_check.add(packet)
            yield packet

    def _with_times(self, packet: av.Packet) -> TimedPacket[av.Packet]:
        track = stream_of(packet).index
        if packet.dts is None or not packet.time_base:
            return TimedPacket(packet, track, None)
        is_video = track == self._stream.index
        time_base = float(packet.time_base)
        pts = packet.dts if packet.pts is None else max(packet.pts, packet.dts)
        duration = (packet.duration or 0) * time_base or (1 / float(self.rate) if is_video else 0)
        end = pts * time_base + duration
        return TimedPacket(packet, track, packet.dts * time_base, end, is_key_frame=is_video and packet.is_keyframe)

    def _decode(self, with_audio: bool) -> Iterator[DecodedFrame | Audio]:
        container, stream = self._container, self._stream
        decoder = self._decoder = VideoDecoder(stream, self._frame_duration, self.live, self._nvdec)
        packets = self._demux()
        if self._decode_from is not None:
            packets = skip_to_key_frame(packets, stream.index, self._decode_from)
        # A recording of a broadcast may start anywhere, and a player shows it from its first key frame.
        has_started = container.format.name != "mpegts"
        with ffmpeg_errors(self._name), self._requiring_a_frame(decoder):
            for packet in packets:
                if stream_of(packet).index == stream.index:
                    has_started = has_started or packet.is_keyframe
                    if has_started:
                        yield from decoder.decode(packet)
                elif with_audio and packet.size:
                    yield Audio(stream_of(packet).index, packet)

    @contextmanager
    def _requiring_a_frame(self, decoder: VideoDecoder) -> Iterator[None]:
        """Raise an InputError that names the likely cause if the block ends without having decoded a frame."""
        # FFmpeg reads through a pipe to find an index at the end, and then cannot go back to the first frame.
        index_may_be_last = self.live and self._stream.frames and self._container.format.name.startswith("mov")
        try:
            yield
        except av.FFmpegError:
            if decoder.has_frames or not index_may_be_last:
                raise
        if decoder.has_frames:
            return
        raise_if_out_of_memory()
        if index_may_be_last:
            raise InputError(
                f"{self._name} is an MP4 or MOV with its index at the end, which cannot be read as a stream. "
                "Give it as a file, or move the index with ffmpeg -c copy -movflags faststart."
            )
        raise InputError(f"{self._name} has no frame that can be decoded. Copy or download it again.")

    def _filter(self, decoded: Iterator[DecodedFrame | Audio]) -> Iterator[Frame | Audio]:
        """Yield each frame as a player shows it, with increasing timestamps. Audio passes through."""
        display = DisplayFilter()
        stored_aspect = _to_fraction(self._stream.sample_aspect_ratio) or Fraction(1)
        timings: deque[tuple[int, int]] = deque()  # The timestamp and duration of each frame inside the filter.

        def with_timing(filtered: Iterator[av.VideoFrame]) -> Iterator[Frame]:
            with ffmpeg_errors(self._name):
                for av_frame in filtered:
                    pts, duration = timings.popleft()
                    pixel_aspect = 1 / stored_aspect if display.transposed else stored_aspect
                    yield Frame(av_frame, pts, duration, self._time_base, pixel_aspect, dpi=dpi)

        timing = dpi = None
        for item in decoded:
            if isinstance(item, Audio):
                yield item
                continue
            check_size(self._name, item.av_frame.width, item.av_frame.height)
            if timing is None and self._decoder:  # The packet of an image from a pipe or a URL is its whole file.
                dpi = read_dpi(self._decoder.first_packet)
            timing = monotonic_pts(item.pts, timing, self._frame_duration), item.duration or self._frame_duration
            timings.append(timing)
            yield from with_timing(display.push(item.av_frame))
        yield from with_timing(display.flush())
        if timings:  # A filter that cannot start its threads drops frames, with the code that also means "send more".
            raise OutOfMemoryError(NO_MEMORY)

    def _with_exact_durations(self, items: Iterator[Frame | Audio]) -> Iterator[Frame | Audio]:
        """Make each frame last until the next. A packet's duration is unreliable after reordering or a pause."""
        stream = self._stream
        # Only MP4 and MOV declare the end of the video exactly, and only if their index is complete.
        has_exact_end = self._container.format.name.startswith("mov") and stream.frames and stream.duration
        end = (stream.start_time or 0) + (stream.duration or 0)
        previous: Frame | None = None
        try:
            for item in items:
                if isinstance(item, Audio):
                    yield item
                    continue
                if previous:
                    yield replace(previous, duration=item.pts - previous.pts)
                previous = item
        except MamError:
            if previous and self.live:  # A recording keeps every frame that came before the failure.
                yield previous
            raise
        if previous and has_exact_end:
            yield replace(previous, duration=end - previous.pts if end > previous.pts else self._frame_duration)
        elif previous:
            yield previous

    def _damage_error(self) -> InputError:
        return InputError(
            f"{self._name} is truncated or damaged. Copy it again, or repair it by transcoding with FFmpeg."
        )


def _to_fraction(value: Any) -> Fraction:
    """Convert one of FFmpeg's rationals, whose class depends on PyAV's version. An unknown value becomes zero."""
    return Fraction(value.numerator, value.denominator) if value else Fraction(0)
