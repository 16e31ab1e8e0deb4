"""Repairing timestamps, so that time runs forwards and sound stays with its picture.

A camera that restarts, or two recordings joined, send the clock back. All tracks must then move by the same amount.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Generic, TypeVar

Item = TypeVar("Item")

# In seconds.
JITTER = 1.0  # A track may step back by this much without a restart of the clock.
KEY_FRAME_JITTER = 0.1  # No reordering of frames reaches across a key frame, so less is enough there.
LEAD_IN = 0.2  # An audio codec may start this long before zero, with samples that are not played.
LONGEST_PAUSE = 60.0  # In a broadcast or a live source, a longer gap in all tracks is a jump of the clock.


@dataclass(frozen=True)
class Timed(Generic[Item]):
    """A packet. `time` is when it is decoded and `end` when it is no longer shown, in seconds."""

    item: Item
    track: int
    time: float | None
    end: float = 0
    is_key_frame: bool = False


@dataclass
class _Track(Generic[Item]):
    shift: float
    restarts: int  # How many of the clock's restarts the shift accounts for.
    latest: float = -math.inf  # The latest time so far, with the shift.
    previous: Timed[Item] | None = None
    doubtful: Timed[Item] | None = None


class Timeline(Generic[Item]):
    """`may_leap` is for broadcasts and live sources, whose clock may also jump forwards."""

    def __init__(self, may_leap: bool) -> None:
        self._longest_pause = LONGEST_PAUSE if may_leap else math.inf
        self._tracks: dict[int, _Track[Item]] = {}
        self._shift, self._restarts = 0.0, 0
        self._end: float | None = None  # Of all tracks, with their shifts.

    def repair(self, packets: Iterable[Timed[Item]]) -> Iterator[tuple[Item, float]]:
        """Each packet with the seconds to add to its timestamps. Each track keeps its order."""
        for packet in packets:
            track = self._tracks.setdefault(packet.track, _Track(self._shift, self._restarts))
            yield from self._settle_doubt(track, packet.time)
            if packet.time is None:
                yield packet.item, track.shift
            elif track.previous and not _follows(packet.time, track.previous, track.previous.end):
                track.doubtful = packet  # The next packet tells one wrong timestamp from a jump of the clock.
            else:
                yield self._place(track, packet)
        for track in self._tracks.values():
            yield from self._settle_doubt(track, None)

    def _settle_doubt(self, track: _Track[Item], next_time: float | None) -> Iterator[tuple[Item, float]]:
        packet, previous, track.doubtful = track.doubtful, track.previous, None
        if packet is None:
            return
        assert previous and previous.time is not None and packet.time is not None
        is_stray = (
            next_time is not None
            and _follows(next_time, previous, previous.end + packet.end - packet.time)
            and not previous.time <= packet.time <= next_time
        )
        if is_stray and next_time is not None:
            yield packet.item, track.shift + (previous.time + next_time) / 2 - packet.time
        else:
            yield self._place(track, packet)

    def _place(self, track: _Track[Item], packet: Timed[Item]) -> tuple[Item, float]:
        assert packet.time is not None
        if self._end is not None:
            own, newest = packet.time + track.shift, packet.time + self._shift
            newest_fits = track.latest - JITTER <= newest <= self._end + self._longest_pause
            newest_is_better = own < track.latest or abs(newest - self._end) < abs(own - self._end)
            went_back = track.latest - own > (KEY_FRAME_JITTER if packet.is_key_frame else JITTER)
            # A track that starts far in the past has a clock of its own.
            leapt = (own - self._end if track.previous else abs(own - self._end)) > self._longest_pause
            if track.restarts < self._restarts and newest_fits and newest_is_better:
                track.shift, track.restarts = self._shift, self._restarts
            elif went_back or leapt:
                self._shift, self._restarts = self._end - packet.time, self._restarts + 1
                track.shift, track.restarts = self._shift, self._restarts
        end = packet.end + track.shift
        track.previous, track.latest = packet, max(track.latest, packet.time + track.shift)
        self._end = end if self._end is None else max(self._end, end)
        return packet.item, track.shift


def _follows(time: float, previous: Timed[Item], expected: float) -> bool:
    return previous.time is not None and previous.time <= time <= expected + JITTER


def start_of(first_picture: Fraction, sounds: Iterable[Fraction], may_leap: bool) -> Fraction:
    """When a file starts: with its first picture, or with sound that comes before that. All in seconds."""
    start = min([first_picture, *(time for time in sounds if not may_leap or first_picture - time <= LONGEST_PAUSE)])
    return Fraction(0) if -LEAD_IN <= start < 0 <= first_picture else start


def next_pts(pts: int | None, last: tuple[int, int] | None, tick: int) -> int:
    """A decoded frame's timestamp, made later than the `last` frame's (pts, duration). `tick` is a usual duration."""
    if pts is None:  # Raw streams have none.
        return sum(last or (0,))
    if last is None or pts > last[0]:
        return pts
    # Some files repeat a timestamp. Frames that are further behind run at double speed until they have caught up.
    return last[0] + (1 if last[0] - pts < tick else max(last[1] // 2, 1))
