"""Checking that an input delivers all the frames or seconds that it declares, since FFmpeg skips what is missing."""

import math
from dataclasses import dataclass

import av
from av.container import InputContainer
from av.format import Flags

from .containers import has_flag, is_broadcast, stream_of
from .excerpt import Excerpt, packet_time

# An input may be this many seconds shorter than it declares. Containers differ on whether they count an audio codec's
# priming samples, and a playlist may round the lengths of its segments.
_LENGTH_TOLERANCE = 0.1
_PLAYLIST_LENGTH_TOLERANCE = 1.0
# A program that writes to a pipe cannot go back to fill in the length, and leaves placeholders like these.
_PLACEHOLDER_FRAME_COUNT = 2**30
_REALMEDIA_PLACEHOLDER_SECONDS = 3600


@dataclass
class _TimeSpan:
    """The first and last time, in seconds, that a set of packets covers."""

    start: float = math.inf
    end: float = -math.inf

    def add(self, time: float, duration: float) -> None:
        self.start = min(self.start, time)
        self.end = max(self.end, time + duration)

    @property
    def length(self) -> float:
        """The seconds from zero or from the first packet, whichever is more. Containers differ on which they use."""
        return max(self.end - min(self.start, 0), 0)


class LengthCheck:
    """Compares the packets that an input delivers with the number of frames or seconds that it declares.

    Pass each packet to `add`, with its original timestamps. A tick is one unit of the video stream's time base.

    Attributes:
        missing_segments: The number of gaps so far that look like a missing segment of a playlist.
    """

    def __init__(self, container: InputContainer, video: av.VideoStream) -> None:
        self._container, self._video = container, video
        self._all_streams_span, self._video_span = _TimeSpan(), _TimeSpan()
        self.missing_segments = 0
        self._frames = 0
        self._last_frame_position = 0  # The byte offset of the latest video packet.
        self._first_tick = self._last_tick = 0
        self._last_interval = self._longest_interval = 0  # The ticks between consecutive frames.
        self._seconds_without_gaps = 0.0
        self._each_frame_is_one_tick = True
        self._end_of_data = 0  # The byte offset at which the furthest packet ends.
        self._largest_advance = 0  # The most bytes by which one packet has moved that offset.
        self._largest_frame_bytes = 0

    def add(self, packet: av.Packet) -> None:
        tick = packet.pts if packet.dts is None else packet.dts
        if tick is None and not packet.size:  # This empty packet only marks the end.
            return
        is_video = stream_of(packet).index == self._video.index
        if tick is not None:
            time_base = float(packet.time_base or 0)
            time = (tick if packet.pts is None else packet.pts) * time_base
            duration = (packet.duration or 0) * time_base
            self._all_streams_span.add(time, duration)
            if is_video:
                self._video_span.add(time, duration)
                self._add_interval(tick, time_base, duration, packet.is_keyframe)
        if is_video:
            self._frames += 1
            self._last_frame_position = packet.pos or self._last_frame_position
            self._each_frame_is_one_tick &= packet.duration == 1
            self._largest_frame_bytes = max(self._largest_frame_bytes, packet.size)
        if packet.pos is not None:
            advance = max(packet.pos + packet.size - self._end_of_data, 0)
            self._largest_advance = max(self._largest_advance, advance)
            self._end_of_data += advance

    def _add_interval(self, tick: int, time_base: float, duration: float, is_key_frame: bool) -> None:
        if not self._frames:
            self._first_tick = self._last_tick = tick
        self._last_interval = max(tick - self._last_tick, 0)
        self._longest_interval = max(self._longest_interval, self._last_interval)
        self._last_tick = tick
        seconds = self._last_interval * time_base
        # A playlist's segment starts with a key frame. A long interval before any other frame is only a pause.
        follows_missing_segment = is_key_frame and seconds > _PLAYLIST_LENGTH_TOLERANCE + duration
        self.missing_segments += follows_missing_segment
        self._seconds_without_gaps += duration if follows_missing_segment or not self._last_interval else seconds

    def describe_skipped_frames(self, is_at_end: bool) -> str | None:
        """Like `describe_shortfall`, but for only the part of an AVI file that was read, which may follow a seek.

        AVI has no timestamps, so frames that FFmpeg skips leave no gap. Only the file's index shows them.
        """
        entries = self._video.index_entries
        last_position = math.inf if is_at_end else self._last_frame_position
        indexed = sum(entry.timestamp >= self._first_tick and entry.pos <= last_position for entry in entries)
        # A file that has lost its end has lost its index too, and FFmpeg then indexes only the frames that it finds.
        has_short_index = len(entries) < self._video.frames < _PLACEHOLDER_FRAME_COUNT
        has_lost_end = is_at_end and has_short_index and not self._header_counts_ticks()
        return "has lost frames in this part" if self._frames < indexed or has_lost_end else None

    def describe_shortfall(self) -> str | None:
        """Return what the input lacks, as words that can follow "it", or None. All of it must have been added."""
        container, video = self._container, self._video
        format_name = container.format.name.partition(",")[0]
        file_size = max(container.size or 0, 0)
        unread_bytes = file_size - self._end_of_data
        if format_name in ("yuv4mpegpipe", "dv"):  # These declare no length, but all their frames have the same size.
            leftover = file_size % max(self._largest_frame_bytes, 1) if format_name == "dv" else unread_bytes
            return "ends within a frame" if leftover > 0 else None
        if format_name == "mpegts":  # FFmpeg delivers no more packets once a recording switches to another programme.
            stopped_early = self._end_of_data and unread_bytes > 5 * self._largest_advance + 2**15
            return "continues with another programme, or with no video" if stopped_early else None
        if format_name == "mov":
            # Unlike the frame count in the header, the index omits the frames that an edit list hides.
            indexed = len(video.index_entries)
            if indexed > self._frames or video.frames:
                return self._describe_missing_frames(indexed)
            return self._describe_missing_seconds(
                self._video_span.length, float((video.duration or 0) * (video.time_base or 0))
            )
        if format_name in ("avi", "ivf"):
            if video.frames >= _PLACEHOLDER_FRAME_COUNT or self._header_counts_ticks():
                return None
            return self._describe_missing_frames(video.frames)
        if format_name == "mxf" and self._each_frame_is_one_tick:
            return self._describe_missing_frames(video.duration or 0)
        declared = (container.duration or 0) / av.time_base
        if format_name == "rm" and declared == _REALMEDIA_PLACEHOLDER_SECONDS:
            return None
        if format_name == "hls":  # FFmpeg silently skips a segment that it cannot fetch.
            return self._describe_missing_seconds(self._seconds_without_gaps, declared, _PLAYLIST_LENGTH_TOLERANCE)
        return (
            None
            if self._length_is_estimated()
            else self._describe_missing_seconds(self._all_streams_span.length, declared)
        )

    def _header_counts_ticks(self) -> bool:
        """Return whether the header's frame count matches the ticks that were read. Some ticks may have no frame."""
        ticks = self._last_tick - min(self._first_tick, 0) + 1
        tolerance = max(self._longest_interval, 1)
        return -tolerance < ticks - self._video.frames <= tolerance + max(self._first_tick, 0)

    def _length_is_estimated(self) -> bool:
        """Return whether FFmpeg has only estimated the length, from the last timestamp or from the bit rate."""
        if is_broadcast(self._container) or has_flag(self._container, Flags.no_timestamps):
            return True
        bit_rates = [stream.codec_context.bit_rate or 0 for stream in self._container.streams if stream.codec_context]
        return self._container.bit_rate == sum(bit_rates) > 0

    def _describe_missing_frames(self, declared: int) -> str | None:
        return f"has {self._frames} of the {declared} frames that it declares" if self._frames < declared else None

    def _describe_missing_seconds(
        self, found: float, declared: float, tolerance: float = _LENGTH_TOLERANCE
    ) -> str | None:
        # The last frame's duration may be unknown, so allow for one more interval.
        last_interval = float(self._last_interval * (self._video.time_base or 0))
        is_short = found + last_interval + tolerance < declared
        return f"has {found:.2f} of the {declared:.2f} seconds that it declares" if is_short else None


class ExcerptCheck:
    """Checks only the part of an input that an excerpt depends on, so that a hole elsewhere does not refuse it.

    That part begins at the codec's last key frame before the excerpt. Pass each video packet to `add`, after
    `length_check` has seen it and its timestamps have been repaired.

    Attributes:
        stop: The byte offset of the first video packet after the excerpt, or None if that packet has not come yet.
        shortfall: Once `stop` is set, what the part lacks, as words that can follow "it", or None.
    """

    def __init__(self, excerpt: Excerpt, video: av.VideoStream, length_check: LengthCheck) -> None:
        self._excerpt, self._video, self._length_check = excerpt, video, length_check
        self._earlier_missing_segments = 0
        self._position = self._key_frame_position = 0  # These are byte offsets.
        self.shortfall: str | None = None
        self.stop: int | None = None

    def add(self, packet: av.Packet) -> None:
        if self.stop is not None or not packet.size:
            return
        self._position = packet.pos or self._position
        origin, time = self._excerpt.input_origin, packet_time(packet)
        if origin is None or time is None:
            return
        if packet.is_keyframe and time <= origin + self._excerpt.start:
            self._key_frame_position = self._position
            self._earlier_missing_segments = self._length_check.missing_segments
        # Frames are reordered, so only the decoding time shows that no later packet belongs to the excerpt.
        decoding_time = time if packet.dts is None else packet.dts * packet.time_base
        if (
            self._excerpt.duration is not None
            and decoding_time >= origin + self._excerpt.start + self._excerpt.duration
        ):
            self.mark_end()

    def mark_end(self) -> None:
        """End the part at the latest packet, unless it has already ended."""
        if self.stop is not None:
            return
        self.stop = self._position
        format_name = self._video.container.format.name
        if format_name == "avi":
            self.shortfall = self._length_check.describe_skipped_frames(is_at_end=False)
        elif format_name == "hls" and self._length_check.missing_segments > self._earlier_missing_segments:
            self.shortfall = "lacks a segment in this part"

    @property
    def start(self) -> int:
        """The byte offset of the block that has the last key frame before the excerpt."""
        if not self._excerpt.start:
            return 0
        if not self._video.container.format.name.startswith("matroska"):
            return self._key_frame_position
        # A Matroska packet's position lies inside its block, and a seek may skip a hole, so only the index will do.
        timestamp = ((self._excerpt.input_origin or 0) + self._excerpt.start) / (self._video.time_base or 1)
        entries = self._video.index_entries
        return max((entry.pos for entry in entries if entry.is_keyframe and entry.timestamp <= timestamp), default=0)
