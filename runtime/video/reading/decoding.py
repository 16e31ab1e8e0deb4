"""From a video's packets to its frames, with damage concealed as a player conceals it, and counted."""

import errno
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, repeat
from typing import NamedTuple

import av
from av.format import Flags

from .containers import SIZE_LIMIT, has_flag

_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own leave out the alpha that WebM stores apart.
DECODING_TIMES_ONLY = ("avi", "asf")  # These do not say when a frame is shown.
_QUIET_DECODERS = ("hevc", "mjpeg")  # They report damage only if told to fail on it.
# EINVAL and ERANGE are how decoders refuse a frame that is past the size limit.
_NOT_DAMAGE = (errno.ENOMEM, errno.EINVAL, errno.ERANGE, errno.EAGAIN)
_DV_BLOCK = 80  # Bytes.
_MOST_HELD_FRAMES = 33  # By a decoder's threads and its reordering together.
_MOST_KEPT_BYTES = 2**24


class DecodedFrame(NamedTuple):
    """The times are in the stream's ticks. One `frame` may be shown at several times."""

    frame: av.VideoFrame
    pts: int | None
    duration: int


class _RecentPackets:
    """Those whose frames a decoder may still hold, in groups that each begin with a key frame."""

    def __init__(self) -> None:
        self.groups: deque[list[av.Packet]] = deque()
        self.without_frame: set[int | None] = set()  # The times of the packets that have given no frame.
        self._count = self._bytes = 0

    def add(self, packet: av.Packet) -> None:
        if packet.is_keyframe:
            self.groups.append([])
        if not self.groups:
            return
        self.groups[-1].append(packet)
        self.without_frame.add(packet.pts)
        self._count, self._bytes = self._count + 1, self._bytes + packet.size
        while self.groups and (self._bytes > _MOST_KEPT_BYTES or self._count - len(self.groups[0]) > _MOST_HELD_FRAMES):
            for old in self.groups.popleft():
                self.without_frame.discard(old.pts)
                self._count, self._bytes = self._count - 1, self._bytes - old.size


class VideoDecoder:
    """`tick` is a frame's usual duration. Unless `live`, the frame before stands in for one that cannot be decoded."""

    def __init__(self, stream: av.VideoStream, tick: int, live: bool) -> None:
        self._context, self._tick, self._live = _context_for(stream), tick, live
        self._context.thread_type = "SLICE" if live else "AUTO"  # Frame threads add delay.
        if self._context.name in _QUIET_DECODERS and not live:
            self._context.options = {**self._context.options, "err_detect": "explode"}
        self._needs_times = stream.container.format.name in DECODING_TIMES_ONLY
        # H.264 that was copied out of an AVI file keeps its times in the order of decoding, which never step back.
        is_mp4_or_matroska = stream.container.format.name.startswith(("mov", "matroska"))
        self._may_have_false_times = is_mp4_or_matroska and self._context.name == "h264" and not live
        # A recording of a broadcast or a stream begins anywhere, and what comes before its first key frame is no loss.
        self._has_begun = not (live or has_flag(stream.container, Flags.ts_discont))
        self._first_time: int | None = None
        self._awaited: list[int] = []  # In order, the times of the packets that have given no frame yet.
        self._flagged: deque[bool] = deque([False, False], 2)  # Whether the latest packets are said to lack a part.
        self._recent = _RecentPackets()
        self._last: DecodedFrame | None = None
        self._last_packet: av.Packet | None = None
        self._failures = self._concealed = self._incomplete = 0

    @property
    def damaged(self) -> int:
        """How many frames so far. One frame may be noticed in each of these ways, so they are not added."""
        return max(self._concealed, self._failures, self._incomplete)

    @property
    def ends_in_zeros(self) -> bool:
        """As a download does for which room was made beforehand."""
        packet = self._last_packet
        return bool(packet and (self._is_unfinished_dv(packet) or (self._failures and not any(bytes(packet)))))

    @property
    def ends_within_a_packet(self) -> bool:
        return bool(self._last_packet and self._last_packet.is_corrupt)

    def decode(self, packet: av.Packet) -> Iterator[DecodedFrame]:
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
        if self._last_packet and (packet.pts or 0) <= (self._last_packet.pts or 0):
            self._may_have_false_times = False
        self._last_packet = packet
        # Where two recordings are joined, FFmpeg flags the end of the first, though nothing is missing.
        if packet.is_keyframe:
            self._flagged.extend([False, False])
        self._incomplete += self._flagged[0] or self._is_unfinished_dv(packet)
        self._flagged.append(packet.is_corrupt)
        self._has_begun |= packet.is_keyframe
        if self._has_begun and self._first_time is None:
            self._first_time = packet.pts
        if not self._live:
            self._recent.add(packet)
        if packet.pts is None or self._first_time is None or packet.is_discard:
            return
        if packet.pts >= self._first_time:  # An earlier frame needs one that the file does not hold.
            insort(self._awaited, packet.pts)

    def _is_unfinished_dv(self, packet: av.Packet) -> bool:
        """DV's decoder takes any bytes for a picture. A true frame ends in a block that states its own number."""
        return self._context.name == "dvvideo" and not any(bytes(packet)[-_DV_BLOCK:])

    def _frames_of(self, packet: av.Packet) -> list[av.VideoFrame]:
        try:
            return self._context.decode(packet)
        except av.FFmpegError as error:
            # With threads, dav1d reports some damage as a lack of memory.
            is_dav1d_damage = self._context.name == "libdav1d" and error.errno == errno.ENOMEM
            if error.errno in _NOT_DAMAGE and not (self._live or is_dav1d_damage):
                raise
            self._failures += self._has_begun
        if self._context.name == "mjpeg" and packet.size:  # Each frame is a JPEG, of which a player shows what it can.
            lenient = av.CodecContext.create("mjpeg", "r")
            lenient.options, lenient.extradata = dict(SIZE_LIMIT), self._context.extradata
            with suppress(av.FFmpegError):
                return lenient.decode(packet)
        return []

    def _show(self, frame: av.VideoFrame) -> Iterator[DecodedFrame]:
        self._recent.without_frame.discard(frame.pts)
        self._concealed += frame.is_corrupt
        pts, awaited = frame.pts, self._awaited
        if self._needs_times and awaited:
            # Frames leave the decoder in the order in which they are shown, so each takes the earliest time left.
            # A frame's dts is that of the packet that pushed it out, which tells how many packets gave none.
            pushed_by = 0 if frame.dts is None else bisect_left(awaited, frame.dts)
            pts = awaited[min(max(pushed_by - self._context.reorder_depth, 0), len(awaited) - 1)]
        elif self._may_have_false_times and self._context.reorder_depth and self._last and not self._failures:
            pts = awaited[0] if awaited else pts
        if pts is not None:
            passed = bisect_left(awaited, pts)
            yield from self._stand_ins(awaited[:passed], self._last.frame if self._last else frame, pts)
            del awaited[: passed + (awaited[passed : passed + 1] == [pts])]
        self._last = DecodedFrame(frame, pts, frame.duration)
        yield self._last

    def _stand_ins(self, times: list[int], frame: av.VideoFrame, next_time: int | None) -> Iterator[DecodedFrame]:
        """Only after damage: other packets give no frame either, such as a second field or one without a change."""
        if self._live or not (self._failures or self._concealed):
            return
        for time in times:
            neighbours = (self._last and self._last.pts, next_time)
            if all(other is None or abs(time - other) > 0.6 * self._tick for other in neighbours):
                self._concealed += 1
                self._last = DecodedFrame(frame, time, self._tick)
                yield self._last

    def _recover_the_end(self) -> Iterator[DecodedFrame]:
        """After an error in the last packets, PyAV cannot be asked for the frames that the decoder's threads hold.

        So those packets are decoded once more, and their frames are pushed out by repeats of a key frame.
        """
        packets, failures = [packet for group in self._recent.groups for packet in group], self._failures
        if not self._awaited or not packets or packets[0].pts is None:
            return
        self._context.flush_buffers()
        for packet in chain(packets, repeat(packets[0], _MOST_HELD_FRAMES)):
            for frame in self._frames_of(packet):
                if self._awaited and frame.pts in self._recent.without_frame:
                    yield from self._show(frame)
        self._failures = failures or min(self._failures, 1)


def _context_for(stream: av.VideoStream) -> av.VideoCodecContext:
    own = stream.codec_context
    has_alpha = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    if not has_alpha or own.name not in _ALPHA_DECODERS:
        return own
    context = av.CodecContext.create(_ALPHA_DECODERS[own.name], "r")
    assert isinstance(context, av.VideoCodecContext)
    context.options = dict(SIZE_LIMIT)
    context.colorspace, context.color_range = own.colorspace, own.color_range
    context.color_primaries, context.color_trc = own.color_primaries, own.color_trc
    return context
