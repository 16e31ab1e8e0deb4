"""Whether an input gave as many frames and seconds as it states."""

import math
from dataclasses import dataclass

import av
from av.container import InputContainer
from av.format import Flags

from .containers import has_flag

SLACK = 0.1  # Seconds. Containers differ on whether the length counts an audio codec's lead-in.
PLAYLIST_SLACK = 1.0  # A playlist may round the lengths of its parts.

_UNKNOWN_COUNT = 2**30  # A writer to a pipe cannot fill in the frame count, and leaves one this large or more.
_UNKNOWN_SECONDS = {"rm": 3600}


@dataclass
class _Span:
    """In seconds."""

    start: float = math.inf
    end: float = -math.inf

    def add(self, time: float, duration: float) -> None:
        self.start, self.end = min(self.start, time), max(self.end, time + duration)

    @property
    def length(self) -> float:
        """Containers differ on whether their length counts from zero or from the first packet. This is the longer."""
        return max(self.end - min(self.start, 0), 0)


class Tally:
    """Counts the packets of all streams from the start of an input, before any repair of their timestamps."""

    def __init__(self, container: InputContainer, video: av.VideoStream) -> None:
        self._container, self._video = container, video
        self._all_span, self._video_span = _Span(), _Span()
        self._frames = 0
        self._end_of_data = self._longest_stride = self._frame_size = 0  # In bytes.
        # In the video's own ticks.
        self._first_tick = self._last_tick = self._last_step = self._longest_step = 0
        self._seconds_shown, self._ticks_are_frames = 0.0, True

    def add(self, packet: av.Packet) -> None:
        tick = packet.pts if packet.dts is None else packet.dts
        if tick is None and not packet.size:  # The empty packet that marks the end.
            return
        is_video, unit = packet.stream.index == self._video.index, float(packet.time_base or 0)
        if tick is not None:
            time, duration = (tick if packet.pts is None else packet.pts) * unit, (packet.duration or 0) * unit
            self._all_span.add(time, duration)
            if is_video:
                self._video_span.add(time, duration)
                if not self._frames:
                    self._first_tick = self._last_tick = tick
                self._last_step, self._last_tick = max(tick - self._last_tick, 0), tick
                self._longest_step = max(self._longest_step, self._last_step)
                # A playlist's part begins with a key frame, so a gap before any other is only a pause.
                is_gap = packet.is_keyframe and self._last_step * unit > PLAYLIST_SLACK + duration
                self._seconds_shown += duration if is_gap or not self._last_step else self._last_step * unit
        self._frames += is_video
        self._ticks_are_frames &= not is_video or packet.duration == 1
        self._frame_size = max(self._frame_size, packet.size if is_video else 0)
        if packet.pos is not None and (end := packet.pos + packet.size) > self._end_of_data:
            self._longest_stride, self._end_of_data = max(self._longest_stride, end - self._end_of_data), end

    def shortfall(self) -> str | None:
        """At the end of the input: what is missing, in words, or None."""
        container, video = self._container, self._video
        kind = container.format.name.partition(",")[0]
        size = max(container.size or 0, 0)
        if kind in ("yuv4mpegpipe", "dv"):  # These state no length, but all their frames have one size.
            rest = size % max(self._frame_size, 1) if kind == "dv" else size - self._end_of_data
            return "ends within a frame" if rest > 0 else None
        if kind == "mpegts":  # FFmpeg does not follow a recording on to another programme.
            is_unread = size - self._end_of_data > 5 * self._longest_stride + 2**15
            return "goes on with another programme, or with no video" if is_unread and self._end_of_data else None
        if kind == "mov":
            # The index, unlike the header's count, leaves out the frames that an edit hides.
            if (listed := len(video.index_entries)) > self._frames or video.frames:
                return self._fewer_frames(listed)
            return self._fewer_seconds(self._video_span.length, float((video.duration or 0) * (video.time_base or 0)))
        if kind in ("avi", "ivf"):
            # The header may count clock ticks instead of frames, and some ticks may have no frame.
            ticks, step = self._last_tick - min(self._first_tick, 0) + 1, max(self._longest_step, 1)
            is_ticks = video.frames - step < ticks <= video.frames + step + max(self._first_tick, 0)
            return None if is_ticks or video.frames >= _UNKNOWN_COUNT else self._fewer_frames(video.frames)
        if kind == "mxf" and self._ticks_are_frames:
            return self._fewer_frames(video.duration or 0)
        seconds = (container.duration or 0) / av.time_base
        if seconds == _UNKNOWN_SECONDS.get(kind):
            return None
        if kind == "hls":  # FFmpeg passes over a part that it cannot fetch.
            return self._fewer_seconds(self._seconds_shown, seconds, PLAYLIST_SLACK)
        return None if self._length_is_a_guess() else self._fewer_seconds(self._all_span.length, seconds)

    def _length_is_a_guess(self) -> bool:
        """Where a file states no length, FFmpeg takes one from the last timestamp, or from the size and bit rates."""
        is_stream = has_flag(self._container, Flags.ts_discont) or has_flag(self._container, Flags.no_timestamps)
        rates = [stream.codec_context.bit_rate or 0 for stream in self._container.streams if stream.codec_context]
        return is_stream or self._container.bit_rate == sum(rates) > 0

    def _fewer_frames(self, stated: int) -> str | None:
        return f"gives {self._frames} of the {stated} frames that it states" if self._frames < stated else None

    def _fewer_seconds(self, given: float, stated: float, slack: float = SLACK) -> str | None:
        last_frame = float(self._last_step * (self._video.time_base or 0))  # Its duration may be unknown.
        is_short = given + last_frame + slack < stated
        return f"gives {given:.2f} of the {stated:.2f} seconds that it states" if is_short else None
