"""Repairing timestamps, so that time runs forwards and the audio stays in sync with the video.

A timestamp discontinuity is a jump in the timestamps, as where a camera restarts or two recordings are joined. From
there on, all tracks must be shifted by the same offset. Times in this module are in seconds, except in `monotonic_pts`.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Generic, TypeVar

Packet = TypeVar("Packet")

# A track's timestamps may step back by this much and still be continuous. A larger step back is a discontinuity.
_MAX_STEP_BACK = 1.0
_MAX_STEP_BACK_AT_KEY_FRAME = 0.1  # The limit is lower at a codec's key frame, since no frame is reordered across it.
_MAX_TRUSTED_GAP = 1.0  # After a longer gap in its track, a packet's timestamp needs the next packet to confirm it.
_AUDIO_PRIMING = 0.2  # An audio codec may start this long before zero, with samples that are not played.
_MAX_PAUSE = 60.0  # Where timestamps may jump ahead, a longer gap in all tracks is a discontinuity and not a pause.


@dataclass(frozen=True)
class TimedPacket(Generic[Packet]):
    """A packet with its decoding `time` and the `end` of its presentation. `track` is its stream's number."""

    packet: Packet
    track: int
    time: float | None
    end: float = 0
    is_key_frame: bool = False


@dataclass
class _Track(Generic[Packet]):
    offset: float  # The seconds that are added to this track's timestamps.
    discontinuities: int  # The number of discontinuities that the offset accounts for.
    latest_time: float = -math.inf  # The latest decoding time so far, with the offset added.
    previous: TimedPacket[Packet] | None = None
    suspect: TimedPacket[Packet] | None = None  # A packet whose timestamp jumped. It waits for the next packet.


class Timeline(Generic[Packet]):
    """Finds the offset that makes each packet's timestamps continuous.

    Set `may_jump_ahead` for a broadcast, camera or network stream, whose timestamps can jump forwards as well as back.
    Without it, a gap of any length is kept as a pause.
    """

    def __init__(self, may_jump_ahead: bool) -> None:
        self._max_pause = _MAX_PAUSE if may_jump_ahead else math.inf
        self._tracks: dict[int, _Track[Packet]] = {}
        self._offset = 0.0  # The offset after the latest discontinuity. Each track switches to it on reaching there.
        self._discontinuities = 0
        self._end: float | None = None  # The latest end in any track, with the offset added.

    def repair(self, packets: Iterable[TimedPacket[Packet]]) -> Iterator[tuple[Packet, float]]:
        """Yield each packet with the seconds to add to its timestamps. Each track's packets keep their order."""
        for timed in packets:
            track = self._tracks.setdefault(timed.track, _Track(self._offset, self._discontinuities))
            yield from self._release_suspect(track, timed.time)
            if timed.time is None:
                yield timed.packet, track.offset
            elif track.previous and not _follows(timed.time, track.previous, track.previous.end):
                track.suspect = timed  # Only the next packet can tell one wrong timestamp from a discontinuity.
            else:
                yield timed.packet, self._offset_for(track, timed)
        for track in self._tracks.values():
            yield from self._release_suspect(track, None)

    def _release_suspect(self, track: _Track[Packet], next_time: float | None) -> Iterator[tuple[Packet, float]]:
        """Yield the track's waiting packet, if any, now that the time of the packet after it is known."""
        suspect, previous = track.suspect, track.previous
        if suspect is None:
            return
        track.suspect = None
        assert previous and previous.time is not None and suspect.time is not None
        if (
            next_time is not None
            and _follows(next_time, previous, previous.end + suspect.end - suspect.time)
            and not previous.time <= suspect.time <= next_time
        ):
            # Only this one timestamp is wrong, so the packet moves halfway between its neighbours.
            yield suspect.packet, track.offset + (previous.time + next_time) / 2 - suspect.time
        else:
            yield suspect.packet, self._offset_for(track, suspect)

    def _offset_for(self, track: _Track[Packet], timed: TimedPacket[Packet]) -> float:
        """Return the packet's offset, after updating the track's offset if the packet follows a discontinuity."""
        assert timed.time is not None
        if self._end is not None:
            time = timed.time + track.offset
            max_step_back = _MAX_STEP_BACK_AT_KEY_FRAME if timed.is_key_frame else _MAX_STEP_BACK
            # A new track has no earlier packet to step back from, so a start far before the others is a gap too.
            gap = time - self._end if track.previous else abs(time - self._end)
            if self._reaches_known_discontinuity(track, timed.time):
                track.offset, track.discontinuities = self._offset, self._discontinuities
            elif track.latest_time - time > max_step_back or gap > self._max_pause:
                self._offset = self._end - timed.time
                self._discontinuities += 1
                track.offset, track.discontinuities = self._offset, self._discontinuities
        track.previous = timed
        track.latest_time = max(track.latest_time, timed.time + track.offset)
        end = timed.end + track.offset
        self._end = end if self._end is None else max(self._end, end)
        return track.offset

    def _reaches_known_discontinuity(self, track: _Track[Packet], time: float) -> bool:
        """Return whether the track's packet at `time` follows a discontinuity that another track has already passed."""
        assert self._end is not None
        with_old_offset, with_new_offset = time + track.offset, time + self._offset
        new_offset_fits = track.latest_time - _MAX_STEP_BACK <= with_new_offset <= self._end + self._max_pause
        old_offset_steps_back = with_old_offset < track.latest_time
        new_offset_is_closer = abs(with_new_offset - self._end) < abs(with_old_offset - self._end)
        is_behind = track.discontinuities < self._discontinuities
        return is_behind and new_offset_fits and (old_offset_steps_back or new_offset_is_closer)


def _follows(time: float, previous: TimedPacket[Packet], expected: float) -> bool:
    """Return whether `time` is no earlier than the previous packet, and not much later than `expected`."""
    return previous.time is not None and previous.time <= time <= expected + _MAX_TRUSTED_GAP


def start_time(first_frame: Fraction, audio_starts: Iterable[Fraction], may_jump_ahead: bool) -> Fraction:
    """Return when a file starts: at its first frame, or at its first audio if that is earlier."""
    plausible = [time for time in audio_starts if not may_jump_ahead or first_frame - time <= _MAX_PAUSE]
    start = min([first_frame, *plausible])
    return Fraction(0) if -_AUDIO_PRIMING <= start < 0 <= first_frame else start


def monotonic_pts(pts: int | None, previous: tuple[int, int] | None, usual_duration: int) -> int:
    """Return a decoded frame's timestamp, moved if necessary so that it is later than the previous frame's.

    `previous` is the previous frame's timestamp and duration. All values are in the stream's time base.
    """
    if previous is None:
        return pts or 0
    previous_pts, previous_duration = previous
    if pts is None:  # A raw stream has no timestamps.
        return previous_pts + previous_duration
    if pts > previous_pts:
        return pts
    if previous_pts - pts < usual_duration:  # Some files repeat a timestamp.
        return previous_pts + 1
    return previous_pts + max(previous_duration // 2, 1)  # Play at double speed until the timestamps have caught up.
