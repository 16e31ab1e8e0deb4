"""`--start` and `--duration`: keeping part of an input, and reaching it without decoding what comes before."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from fractions import Fraction

import av

from ...errors import InputError
from ..frame import Frame
from .audio import Audio
from .containers import stream_of

# These four are in seconds.
_AUDIO_MARGIN = 0.5  # Extra audio is kept at each end, since decoders need a pre-roll. The writer trims it exactly.
_MAX_AUDIO_LAG = 2  # A file may store audio this far behind the video that it belongs to.
TIMESTAMP_PRECISION = Fraction(1, 1000)  # Some containers round timestamps to this.
_MAX_BOUNDARY_DELAY = Fraction(1, 10)  # An excerpt's start or end moves to the next frame if that is at most this late.

_MAX_BUFFERED_BYTES = 2**26  # `skip_to_key_frame` stops skipping rather than buffer more packets than this.


class Excerpt:
    """Selects the frames that begin within `duration` seconds from `start`, and the audio that goes with them.

    The same rule places both boundaries, so an excerpt ends exactly where the next one would begin.

    Attributes:
        input_origin: The timestamp, in seconds, at which the whole input begins. `start` counts from there. Whoever
            seeks in the input must set it first. Otherwise it is taken from the first frame.
        origin: The timestamp, in seconds, that becomes zero in the output. It is set when the first frame is selected.
        end: The timestamp, in seconds, at which the excerpt ends, or None without a `duration`. It is set with
            `origin`, but is final only when `select` has finished. It never falls by more than TIMESTAMP_PRECISION.
    """

    def __init__(self, name: str, start: float | None, duration: float | None, frame_rate: Fraction) -> None:
        self._name, self._frame_rate = name, frame_rate
        self._tolerance = min(TIMESTAMP_PRECISION, 1 / frame_rate / 4)
        # Undo the rounding of floats, so that an excerpt of 0.2 seconds from 0.1 ends exactly at 0.3.
        self.start = Fraction(start or 0).limit_denominator()
        self.duration = None if duration is None else Fraction(duration).limit_denominator()
        self.input_origin: Fraction | None = None
        self.origin = Fraction(0)
        self.end: Fraction | None = None

    def estimate_frames(self, input_frames: int | None) -> int | None:
        """Estimate the excerpt's number of frames for the progress bar. `input_frames` is the whole input's count."""
        limits = []
        if input_frames:
            limits.append(max(input_frames - round(self.start * self._frame_rate), 1))
        if self.duration:
            limits.append(math.ceil(self.duration * self._frame_rate))
        return min(limits, default=None)

    def select(
        self, items: Iterator[Frame | Audio], audio_tracks: Collection[int], find_origin: Callable[[Fraction], Fraction]
    ) -> Iterator[Frame | Audio]:
        """Yield the excerpt, and stop reading once the video and all `audio_tracks` have passed its end.

        `find_origin` returns the time at which the input begins, given the time of its first frame.
        """
        stop = math.inf if self.duration is None else self.start + self.duration  # Like `start`, it counts from zero.
        unfinished_tracks = set(audio_tracks)
        has_frames = has_final_end = False
        video_time = -math.inf
        for item in items:
            if isinstance(item, Audio):
                audio_start, audio_end = self._time_span(item.packet)
                if audio_start > stop + _AUDIO_MARGIN:
                    unfinished_tracks.discard(item.track)
                elif audio_end >= self.start - _AUDIO_MARGIN:
                    yield item
            else:
                if self.input_origin is None:
                    self.input_origin = find_origin(item.pts * item.time_base)
                video_time = float(item.pts * item.time_base - self.input_origin)
                start_time, stop_time = self.input_origin + self.start, self.input_origin + stop
                frame = _trim_start(item, start_time)
                is_selected = start_time <= frame.pts * frame.time_base + self._tolerance < stop_time
                if is_selected and not has_frames:
                    # A start of zero does not move, since moving it would lose any audio before the first frame.
                    self.origin = self._boundary_at(start_time, item) if self.start else start_time
                    self.end = None if self.duration is None else start_time + self.duration
                    has_frames = True
                if self.end is not None and not has_final_end and self._is_shown_from(self.end, item):
                    self.end, has_final_end = self._boundary_at(self.end, item), True
                if is_selected:
                    yield _trim_end(frame, self.end) if self.end is not None and has_final_end else frame
            is_past_end = has_final_end or video_time >= stop
            if is_past_end and (not unfinished_tracks or video_time >= stop + _MAX_AUDIO_LAG):
                break
        if not has_frames:
            raise InputError(self._explain_empty(video_time))

    def _is_shown_from(self, time: Fraction, frame: Frame) -> bool:
        """Return whether an endless excerpt that starts at the timestamp `time` would include `frame`."""
        return _trim_start(frame, time).pts * frame.time_base + self._tolerance >= time

    def _boundary_at(self, time: Fraction, first_frame: Frame) -> Fraction:
        """Return the timestamp at which an excerpt begins, given the `time` that was asked for and its first frame.

        A time between two frames moves to the second, so that the output has a frame at time zero.
        """
        frame_time = _trim_start(first_frame, time).pts * first_frame.time_base
        return frame_time if frame_time - time <= _MAX_BOUNDARY_DELAY else time

    def _time_span(self, packet: av.Packet) -> tuple[Fraction, Fraction]:
        """Return an audio packet's start and end, in seconds from the beginning of the input."""
        if self.input_origin is None or packet.pts is None or not packet.time_base:
            return self.start, self.start  # A packet that cannot be placed yet is kept, for the writer to decide.
        start = packet.pts * packet.time_base - self.input_origin
        return start, start + (packet.duration or 0) * packet.time_base

    def _explain_empty(self, last_frame_time: float) -> str:
        start = f"{float(self.start):g} s"
        if last_frame_time < self.start:
            last = f"Its last is at {last_frame_time:.2f} s. " if last_frame_time >= 0 else ""
            return f"{self._name} has no frame from {start} on. {last}Give an earlier --start."
        return f"{self._name} has no frame that begins so soon after {start}. Give a longer --duration."


def _trim_start(frame: Frame, start: Fraction) -> Frame:
    """If a frame begins before `start` but is shown well past it, as in a screen recording, make it begin there."""
    start_pts = math.ceil(start / frame.time_base)
    remaining = frame.pts + frame.duration - start_pts
    if frame.pts < start_pts and remaining * frame.time_base > _MAX_BOUNDARY_DELAY:
        return replace(frame, pts=start_pts, duration=remaining)
    return frame


def _trim_end(frame: Frame, end: Fraction) -> Frame:
    """Shorten a frame that is shown past the timestamp `end`."""
    return replace(frame, duration=max(min(frame.duration, round(end / frame.time_base) - frame.pts), 1))


def skip_to_key_frame(packets: Iterator[av.Packet], video_index: int, seconds: float) -> Iterator[av.Packet]:
    """Drop the packets before the codec's second-to-last key frame up to the timestamp `seconds`.

    The last key frame is not enough: with intra refresh, the image is complete only by the key frame after it.
    """
    buffered: list[av.Packet] = []
    buffered_bytes = 0
    last_key_frame = 0  # An index into `buffered`.
    for packet in packets:
        time = packet_time(packet)
        is_video = stream_of(packet).index == video_index
        if is_video and packet.is_keyframe and time is not None and time <= seconds:
            # A file may store audio well ahead of its video, so keep the audio that is still to be played.
            early_audio = [
                old
                for old in buffered[:last_key_frame]
                if stream_of(old).index != video_index and (packet_time(old) or 0) >= time
            ]
            buffered = early_audio + buffered[last_key_frame:]
            buffered_bytes = sum(kept.size for kept in buffered)
            last_key_frame = len(buffered)
        buffered.append(packet)
        buffered_bytes += packet.size
        if buffered_bytes > _MAX_BUFFERED_BYTES or (is_video and time is not None and time > seconds):
            break
    buffered.reverse()
    while buffered:
        yield buffered.pop()  # Popping frees each packet's memory as soon as it has been decoded.
    yield from packets


def packet_time(packet: av.Packet) -> float | None:
    """Return the packet's timestamp in seconds, or None if it has none."""
    timestamp = packet.dts if packet.pts is None else packet.pts
    return None if timestamp is None or not packet.time_base else float(timestamp * packet.time_base)
