"""`--start` and `--duration`: keeping a part of an input, and getting there without decoding what comes before."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from fractions import Fraction

import av

from ...errors import InputError
from ..picture import Picture
from .sound import Sound

# In seconds.
SOUND_MARGIN = 0.5  # Sound's decoder needs a run-up. The output cuts it to the sample.
LONGEST_SOUND_LAG = 2  # How far behind its picture sound may lie in an input.
_ROUNDING = Fraction(1, 1000)  # Some containers keep times only to this.
_SHORT_WAIT = Fraction(1, 10)

_MOST_HELD_BYTES = 2**26


class Excerpt:
    """The frames that begin within `duration` seconds from `start`, and their sound. `rate` is the usual frame rate."""

    def __init__(self, name: str, start: float | None, duration: float | None, rate: Fraction) -> None:
        self._name, self._rate = name, rate
        self.start, self.duration = Fraction(start or 0), None if duration is None else Fraction(duration)
        self._rounding = min(_ROUNDING, 1 / rate / 4)
        # These two are times on the input's own clock.
        self.input_origin: Fraction | None = None  # Where the whole input begins. The reader sets it.
        self.origin = Fraction(0)  # What becomes zero in the output. It is known from the first picture on.

    def frames_of(self, whole: int | None) -> int | None:
        """An estimate, for the progress bar."""
        left = whole and max(whole - round(self.start * self._rate), 1)
        wanted = self.duration and math.ceil(self.duration * self._rate)
        return min((int(count) for count in (left, wanted) if count), default=None)

    def select(self, items: Iterator[Picture | Sound], tracks: Collection[int]) -> Iterator[Picture | Sound]:
        """It ends as soon as the picture and the sound's `tracks` have passed the end."""
        unfinished, has_pictures, reached = set(tracks), False, -math.inf
        end = math.inf if self.duration is None else self.start + self.duration - self._rounding
        for item in items:
            if isinstance(item, Sound):
                time, until = self._span_of(item.packet)
                if time > end + SOUND_MARGIN:
                    unfinished.discard(item.track)
                elif until >= self.start - SOUND_MARGIN:
                    yield item
            else:
                assert self.input_origin is not None
                reached = float(item.pts * item.time_base - self.input_origin)
                item = self._moved_to_the_start(item, self.input_origin + self.start)
                begins = item.pts * item.time_base - self.input_origin
                if self.start - self._rounding <= begins < end:
                    if not has_pictures:
                        # A start between two frames moves to the second, so that the output opens on a picture.
                        is_near = self.start and begins - self.start < _SHORT_WAIT
                        self.origin, has_pictures = self.input_origin + (begins if is_near else self.start), True
                    yield self._within_the_duration(item)
            if reached >= float(end) + (LONGEST_SOUND_LAG if unfinished else 0):
                break
        if not has_pictures:
            raise InputError(self._why_it_is_empty(reached))

    def _span_of(self, packet: av.Packet) -> tuple[Fraction, Fraction]:
        """Sound without a time, or from before a live source's first picture, counts as at the input's beginning."""
        if self.input_origin is None:
            return Fraction(0), Fraction(0)
        if packet.pts is None or not packet.time_base:
            return self.start, self.start
        time = packet.pts * packet.time_base - self.input_origin
        return time, time + (packet.duration or 0) * packet.time_base

    def _moved_to_the_start(self, picture: Picture, start: Fraction) -> Picture:
        """A frame that began earlier but stays for a while, as in a screen recording, opens the excerpt."""
        pts, until = math.ceil(start / picture.time_base), picture.pts + picture.duration
        stays = picture.pts < pts and (until - pts) * picture.time_base > _SHORT_WAIT
        return replace(picture, pts=pts, duration=until - pts) if stays else picture

    def _within_the_duration(self, picture: Picture) -> Picture:
        if self.duration is None:
            return picture
        ticks_left = round((self.origin + self.duration) / picture.time_base) - picture.pts
        return replace(picture, duration=max(min(picture.duration, ticks_left), 1))

    def _why_it_is_empty(self, reached: float) -> str:
        start = f"{float(self.start):g} s"
        if reached < self.start:
            last = f"Its last is at {reached:.2f} s. " if reached >= 0 else ""
            return f"{self._name} has no frame from {start} on. {last}Give an earlier --start."
        return f"{self._name} has no frame that begins so soon after {start}. Give a longer --duration."


def from_key_frame(packets: Iterator[av.Packet], video: int, seconds: float) -> Iterator[av.Packet]:
    """Pass over what comes before the stream number `video`'s last key frame but one, up to this time.

    The last is not enough: some encoders only begin to refresh the picture there, and take until the next.
    """
    held: list[av.Packet] = []
    size = last_key = 0  # Bytes in `held`, and a place in it.
    for packet in packets:
        time = seconds_of(packet)
        if packet.stream.index == video and packet.is_keyframe and time is not None and time <= seconds:
            # Sound may lie well ahead of its picture.
            early = [old for old in held[:last_key] if old.stream.index != video and (seconds_of(old) or 0) >= time]
            held = early + held[last_key:]
            size, last_key = sum(each.size for each in held), len(held)
        held.append(packet)
        size += packet.size
        if size > _MOST_HELD_BYTES or (packet.stream.index == video and time is not None and time > seconds):
            break
    held.reverse()
    while held:
        yield held.pop()
    yield from packets


def seconds_of(packet: av.Packet) -> float | None:
    ticks = packet.dts if packet.pts is None else packet.pts
    return None if ticks is None or not packet.time_base else float(ticks * packet.time_base)
