"""Repairing timestamps, so that time runs forwards and the audio stays in sync with the video.

Timestamps jump back where a camera restarts or two recordings are joined. All tracks must then be shifted by the same
offset. Times in this module are in seconds, except for `monotonic_pts`.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Generic, TypeVar

Packet = TypeVar("Packet")

_JITTER = 1.0  # A track's timestamps may step back by this much without it counting as a clock reset.
_KEY_FRAME_JITTER = 0.1  # Frames are never reordered across a key frame, so there a smaller step is a reset.
_AUDIO_PRIMING = 0.2  # An audio codec may start this long before zero, with samples that are not played.
_MAX_PAUSE = 60.0  # In a broadcast or a live source, a longer gap in all tracks is a clock reset.


@dataclass(frozen=True)
class TimedPacket(Generic[Packet]):
    """A packet with its decoding `time`, and the time at which its presentation ends."""

    packet: Packet
    track: int
    time: float | None
    end: float = 0
    is_key_frame: bool = False


@dataclass
class _Track(Generic[Packet]):
    offset: float
    resets: int  # The number of clock resets that the offset accounts for.
    latest: float = -math.inf  # The latest time so far, with the offset added.
    previous: TimedPacket[Packet] | None = None
    suspect: TimedPacket[Packet] | None = None  # A packet whose timestamp jumped. It waits for the next packet.


class Timeline(Generic[Packet]):
    """Finds the offset for each packet. `may_jump_ahead` is for broadcasts and live sources, whose clock can do so."""

    def __init__(self, may_jump_ahead: bool) -> None:
        self._max_pause = _MAX_PAUSE if may_jump_ahead else math.inf
        self._tracks: dict[int, _Track[Packet]] = {}
        self._offset = 0.0  # The offset since the latest reset. A track adopts it when it reaches that reset.
        self._resets = 0
        self._end: float | None = None  # The latest end in any track, with the offset added.

    def repair(self, packets: Iterable[TimedPacket[Packet]]) -> Iterator[tuple[Packet, float]]:
        """Yield each packet with the seconds to add to its timestamps. Each track's packets keep their order."""
        for timed in packets:
            track = self._tracks.setdefault(timed.track, _Track(self._offset, self._resets))
            yield from self._release_suspect(track, timed.time)
            if timed.time is None:
                yield timed.packet, track.offset
            elif track.previous and not _follows(timed.time, track.previous, track.previous.end):
                track.suspect = timed  # Only the next packet can tell one wrong timestamp from a clock reset.
            else:
                yield timed.packet, self._offset_for(track, timed)
        for track in self._tracks.values():
            yield from self._release_suspect(track, None)

    def _release_suspect(self, track: _Track[Packet], next_time: float | None) -> Iterator[tuple[Packet, float]]:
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
        """Return the packet's offset: its track's own, that of a reset seen in another track, or a new one."""
        assert timed.time is not None
        if self._end is not None:
            own_time = timed.time + track.offset
            adopted_time = timed.time + self._offset
            adopting_fits = track.latest - _JITTER <= adopted_time <= self._end + self._max_pause
            adopting_is_better = own_time < track.latest or abs(adopted_time - self._end) < abs(own_time - self._end)
            went_back = track.latest - own_time > (_KEY_FRAME_JITTER if timed.is_key_frame else _JITTER)
            # A new track that starts far in the past also counts, because it must have a clock of its own.
            gap = own_time - self._end if track.previous else abs(own_time - self._end)
            if track.resets < self._resets and adopting_fits and adopting_is_better:
                track.offset, track.resets = self._offset, self._resets
            elif went_back or gap > self._max_pause:
                self._offset = self._end - timed.time
                self._resets += 1
                track.offset, track.resets = self._offset, self._resets
        track.previous = timed
        track.latest = max(track.latest, timed.time + track.offset)
        end = timed.end + track.offset
        self._end = end if self._end is None else max(self._end, end)
        return track.offset


def _follows(time: float, previous: TimedPacket[Packet], expected: float) -> bool:
    """Return whether `time` is no earlier than the previous packet, and not much later than `expected`."""
    return previous.time is not None and previous.time <= time <= expected + _JITTER


def start_time(first_frame: Fraction, audio_starts: Iterable[Fraction], may_jump_ahead: bool) -> Fraction:
    """Return when a file starts: at its first frame, or at any audio that comes before that."""
    plausible = [time for time in audio_starts if not may_jump_ahead or first_frame - time <= _MAX_PAUSE]
    start = min([first_frame, *plausible])
    return Fraction(0) if -_AUDIO_PRIMING <= start < 0 <= first_frame else start


def monotonic_pts(pts: int | None, previous: tuple[int, int] | None, usual_duration: int) -> int:
    """Return a decoded frame's timestamp, moved if necessary so that it is later than the previous frame's.

    `previous` is that frame's timestamp and duration. All values are in the stream's time base.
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
