"""From a video's packets to its frames, with damage concealed as a player conceals it, and counted."""

import errno
from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import chain, repeat
from typing import NamedTuple

import av

_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own leave out the alpha that WebM stores apart.
_DECODING_TIMES_ONLY = ("avi", "asf")  # These do not say when a frame is shown.
_NOT_DAMAGE = (errno.ENOMEM, errno.EINVAL, errno.ERANGE, errno.EAGAIN)  # The middle two: a frame past the size limit.
_MOST_HELD_FRAMES = 33  # By a decoder's threads and its reordering together.
_MOST_KEPT_BYTES = 2**25


class Decoded(NamedTuple):
    """The times are in the stream's ticks. One `frame` may be shown at several times."""

    frame: av.VideoFrame
    pts: int | None
    duration: int


class Decoder:
    """`tick` is a frame's usual duration. Unless `live`, the frame before stands in for one that cannot be decoded."""

    def __init__(self, stream: av.VideoStream, tick: int, live: bool) -> None:
        self._context, self._tick, self._live = _context_for(stream), tick, live
        self._context.thread_type = "SLICE" if live else "AUTO"  # Frame threads add delay.
        if self._context.name == "hevc" and not live:  # Otherwise it hides its errors.
            self._context.options = {**self._context.options, "err_detect": "explode"}
        self._needs_times = stream.container.format.name in _DECODING_TIMES_ONLY
        self._first_time: int | None = None  # Of the first key frame. What comes before that is not missed.
        self._awaited: list[int] = []  # In order, the times of the packets that have given no frame yet.
        self._cut_short: set[int | None] = set()  # The times of the packets that lack a part.
        self._since_key_frame: list[av.Packet] = []
        self._kept_bytes = 0
        self._shown_since_key_frame: set[int | None] = set()
        self._last: Decoded | None = None
        self._last_packet: av.Packet | None = None
        self._has_key_frame = False
        self._failures = self._concealed = 0

    @property
    def damaged(self) -> int:
        """How many frames so far. A failure may also leave a concealed frame, so the two are not added."""
        return max(self._concealed, self._failures)

    @property
    def ends_in_zeros(self) -> bool:
        """As a download does for which room was made beforehand."""
        return bool(self._failures and self._last_packet and not any(bytes(self._last_packet)))

    @property
    def ends_within_a_packet(self) -> bool:
        return bool(self._last_packet and self._last_packet.is_corrupt)

    def decode(self, packet: av.Packet) -> Iterator[Decoded]:
        """An empty packet without a time marks the end."""
        if packet.size:
            self._note(packet)
        elif packet.dts is not None:  # It repeats the frame before, but the decoder would take it for the end.
            return
        for frame in self._frames_of(packet):
            yield from self._show(frame)
        if not packet.size and self._last and not self._live:
            yield from self._recover_the_end()
            yield from self._stand_ins(self._awaited, self._last.frame, None)

    def _note(self, packet: av.Packet) -> None:
        if self._needs_times:
            packet.pts = packet.dts
        self._last_packet = packet
        if packet.is_corrupt:
            self._cut_short.add(packet.pts)
        if packet.is_keyframe:
            self._has_key_frame = True
            self._first_time = packet.pts if self._first_time is None else self._first_time
            self._since_key_frame, self._kept_bytes, self._shown_since_key_frame = [], 0, set()
        self._kept_bytes += packet.size
        if self._live or self._kept_bytes > _MOST_KEPT_BYTES:
            self._since_key_frame, self._shown_since_key_frame = [], set()
        elif packet.is_keyframe or self._since_key_frame:
            self._since_key_frame.append(packet)
        is_shown = packet.pts is not None and self._first_time is not None and packet.pts >= self._first_time
        if is_shown and packet.pts is not None and not packet.is_discard:
            insort(self._awaited, packet.pts)

    def _frames_of(self, packet: av.Packet) -> list[av.VideoFrame]:
        try:
            return self._context.decode(packet)
        except av.FFmpegError as error:
            if error.errno in _NOT_DAMAGE and not self._live:
                raise
            self._failures += self._has_key_frame  # A recording may begin between key frames.
            return []

    def _show(self, frame: av.VideoFrame) -> Iterator[Decoded]:
        self._shown_since_key_frame.add(frame.pts)
        self._concealed += frame.is_corrupt or frame.pts in self._cut_short
        self._cut_short.discard(frame.pts)
        pts, awaited = frame.pts, self._awaited
        if self._needs_times and awaited:
            # Frames leave the decoder in the order in which they are shown, so each takes the earliest time left.
            # A frame's dts is that of the packet that pushed it out, which tells how many packets gave none.
            pushed_by = 0 if frame.dts is None else bisect_left(awaited, frame.dts)
            pts = awaited[min(max(pushed_by - self._context.reorder_depth, 0), len(awaited) - 1)]
        if pts is not None:
            passed = bisect_left(awaited, pts)
            yield from self._stand_ins(awaited[:passed], self._last.frame if self._last else frame, pts)
            del awaited[: passed + (awaited[passed : passed + 1] == [pts])]
        self._last = Decoded(frame, pts, frame.duration)
        yield self._last

    def _stand_ins(self, times: list[int], frame: av.VideoFrame, next_time: int | None) -> Iterator[Decoded]:
        """Only after damage: other packets give no frame either, such as a second field or one without a change."""
        if self._live or not (self._failures or self._concealed):
            return
        for time in times:
            neighbours = (self._last and self._last.pts, next_time)
            if all(other is None or abs(time - other) > 0.6 * self._tick for other in neighbours):
                self._concealed += 1
                self._last = Decoded(frame, time, self._tick)
                yield self._last

    def _recover_the_end(self) -> Iterator[Decoded]:
        """After an error in the last packets, PyAV cannot be asked for the frames that the decoder's threads hold.

        So those packets are decoded once more, and their frames are pushed out by repeats of the key frame.
        """
        packets, failures = self._since_key_frame, self._failures
        if not self._awaited or not packets or packets[0].pts is None:
            return
        self._context.flush_buffers()
        for packet in chain(packets, repeat(packets[0], _MOST_HELD_FRAMES)):
            for frame in self._frames_of(packet):
                if self._awaited and frame.pts not in self._shown_since_key_frame:
                    yield from self._show(frame)
        self._failures = failures or min(self._failures, 1)


def _context_for(stream: av.VideoStream) -> av.VideoCodecContext:
    own = stream.codec_context
    has_alpha = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    if not has_alpha or own.name not in _ALPHA_DECODERS:
        return own
    context = av.CodecContext.create(_ALPHA_DECODERS[own.name], "r")
    assert isinstance(context, av.VideoCodecContext)
    context.options = dict(own.options)
    context.colorspace, context.color_range = own.colorspace, own.color_range
    context.color_primaries, context.color_trc = own.color_primaries, own.color_trc
    return context
