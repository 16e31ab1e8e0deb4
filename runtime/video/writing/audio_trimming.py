"""Cutting decoded audio to an excerpt (`--start` and `--duration`), exactly to the sample."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple

import av

from ..reading.excerpt import TIMESTAMP_PRECISION, Excerpt


class TimedAudio(NamedTuple):
    """Decoded samples, and the input's timestamp for the first of them, if it is known."""

    frame: av.AudioFrame
    seconds: Fraction | None


class AudioTrimmer:
    """Keeps one track's samples from the first at the excerpt's origin, up to but without the first at its end.

    Each boundary is found from the timestamp of the audio frame that contains it, and not by counting samples. So two
    adjacent excerpts agree on their common boundary, even if the timestamps are rounded or drift.
    """

    def __init__(self, excerpt: Excerpt) -> None:
        self._excerpt = excerpt
        self._waiting: deque[tuple[av.AudioFrame, Fraction]] = deque()
        self._next_time = excerpt.origin  # This is the time of a frame that has no timestamp.
        self._has_started = self._has_ended = False

    def trim(self, decoded: Iterable[TimedAudio], is_last: bool) -> Iterator[TimedAudio]:
        """Yield the samples that belong to the excerpt. Those near its end wait for the call that `is_last`."""
        for frame, seconds in decoded:
            time = self._next_time if seconds is None else seconds
            self._next_time = time + Fraction(frame.samples, frame.sample_rate)
            self._waiting.append((frame, time))
        while self._waiting and not self._has_ended:
            frame, time = self._waiting[0]
            end = self._excerpt.end
            if (
                end is not None
                and not is_last
                and _count_before(end - TIMESTAMP_PRECISION, frame, time) < frame.samples
            ):
                return  # The end may still move, since a file can store audio ahead of its video.
            self._waiting.popleft()
            first = 0 if self._has_started else _count_before(self._excerpt.origin, frame, time)
            stop = frame.samples if end is None else _count_before(end, frame, time)
            self._has_started |= first < frame.samples
            self._has_ended = stop < frame.samples
            if first < stop:
                yield TimedAudio(_slice(frame, first, stop), time + Fraction(first, frame.sample_rate))


def _count_before(boundary: Fraction, frame: av.AudioFrame, frame_time: Fraction) -> int:
    """Return how many of the frame's samples come before the timestamp `boundary`."""
    return min(max(math.ceil((boundary - frame_time) * frame.sample_rate), 0), frame.samples)


def _slice(frame: av.AudioFrame, first: int, stop: int) -> av.AudioFrame:
    """Return the samples from the index `first` up to `stop`, in whatever sample format the frame has."""
    if stop - first == frame.samples:
        return frame
    fifo = av.AudioFifo()
    frame.pts = None
    fifo.write(frame)
    if first:
        fifo.read(first)
    part = fifo.read(stop - first)
    assert part
    return part
