"""Decoding video packets into frames. Damage is concealed as a player would conceal it, and counted."""

import errno
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, repeat
from typing import NamedTuple, cast

import av

from ...errors import raise_if_out_of_memory
from .containers import SIZE_LIMIT, is_broadcast, lacks_pts
from .nvdec import Nvdec
from .side_data import SideData

# FFmpeg's default VP8 and VP9 decoders ignore the alpha channel, which WebM stores separately. libvpx decodes it.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_SILENT_DECODERS = ("hevc", "mjpeg")  # These decoders report damage only if they are told to fail on it.
# These errors do not mean damage. Decoders refuse a frame that exceeds the size limit with EINVAL or ERANGE.
_FATAL_ERRORS = (errno.ENOMEM, errno.EINVAL, errno.ERANGE, errno.EAGAIN)
_DV_BLOCK_BYTES = 80  # A DV frame consists of blocks of this size.
_MAX_DECODER_DELAY = 33  # The most frames that a decoder's threads and its reordering can buffer together.
_MAX_RECENT_BYTES = 2**24
# A lost frame is replaced only if its timestamp is further than this many frame durations from both neighbours.
_MIN_REPLACEMENT_DISTANCE = 0.6


class DecodedFrame(NamedTuple):
    """A frame with its timing, in the stream's time base. The same `av_frame` may be repeated with other timestamps."""

    av_frame: av.VideoFrame
    pts: int | None
    duration: int


class _RecentPackets:
    """The packets whose frames may still be inside the decoder, in groups that each start with an intra frame."""

    def __init__(self) -> None:
        self.groups: deque[list[av.Packet]] = deque()
        # These are the timestamps that the decoder has not yet returned on a frame, exactly as the packets have them.
        # `VideoDecoder._pending_pts` differs: a timestamp leaves that list as soon as any frame, even a replacement, is
        # yielded at or after it, and the list also covers older packets.
        self.undelivered_pts: set[int | None] = set()
        self._count = self._bytes = 0

    def add(self, packet: av.Packet) -> None:
        if packet.is_keyframe:
            self.groups.append([])
        if not self.groups:
            return
        self.groups[-1].append(packet)
        self.undelivered_pts.add(packet.pts)
        self._count += 1
        self._bytes += packet.size
        while self.groups and (
            self._bytes > _MAX_RECENT_BYTES or self._count - len(self.groups[0]) > _MAX_DECODER_DELAY
        ):
            for old in self.groups.popleft():
                self.undelivered_pts.discard(old.pts)
                self._count -= 1
                self._bytes -= old.size


class VideoDecoder:
    """Decodes one video stream. Unless the source is `live`, a frame that is lost is replaced by the previous one.

    `frame_duration` is the usual duration of a frame, in the stream's time base. A key frame here is the codec's: a
    frame at which decoding can start.

    Attributes:
        first_packet: The content of the first packet that has any.
        side_data: Holds the first frame's rotation, projection and stereo layout.
    """

    def __init__(self, stream: av.VideoStream, frame_duration: int, live: bool, nvdec: Nvdec) -> None:
        self._frame_duration, self._live, self._nvdec = frame_duration, live, nvdec
        self._context = _context_for(stream)
        self.first_packet = b""
        self.side_data = SideData(stream, self._context, nvdec)
        self._context.thread_type = "SLICE" if live else "AUTO"  # Frame threads would add latency.
        if self._context.name in _SILENT_DECODERS and not live:
            self._context.options = {**self._context.options, "err_detect": "explode"}
        container = cast(av.container.InputContainer, stream.container)
        self._lacks_pts = lacks_pts(container)
        # H.264 that was remuxed from AVI has decoding timestamps in place of presentation timestamps. We assume so
        # until a packet's timestamp steps back, which true presentation timestamps do when frames are reordered.
        is_mp4_or_matroska = container.format.name.startswith(("mov", "matroska"))
        self._pts_may_be_dts = is_mp4_or_matroska and self._context.name == "h264" and not live
        # A receiver may tune into a broadcast or a live stream anywhere, so errors count only from the first key frame.
        self._counts_errors = not (live or is_broadcast(container))
        self._first_pts: int | None = None
        self._pending_pts: list[int] = []  # The sorted timestamps at which a frame has yet to be yielded.
        self._corrupt_flags = deque([False, False], maxlen=2)  # The demuxer's flags on the last two packets.
        self._recent = _RecentPackets()
        self._last_frame: DecodedFrame | None = None
        self._last_packet: av.Packet | None = None
        self._decode_errors = self._incomplete_packets = 0
        self._patched_frames = 0  # Counts frames that the decoder concealed damage in, and repeats of an earlier frame.

    @property
    def has_frames(self) -> bool:
        return self._last_frame is not None

    @property
    def damaged_frames(self) -> int:
        """The number of damaged frames so far. Three counters may all notice the same frame, so it is their maximum."""
        return max(self._patched_frames, self._decode_errors, self._incomplete_packets)

    @property
    def ends_in_zeros(self) -> bool:
        """Whether the last packet is filled with zeros, as in an unfinished download into a preallocated file."""
        packet = self._last_packet
        if packet is None:
            return False
        return self._is_unfinished_dv(packet) or (self._decode_errors > 0 and not any(bytes(packet)))

    @property
    def ends_within_a_packet(self) -> bool:
        """Whether the demuxer flagged the last packet as corrupt, which it does if the input ends partway through."""
        return self._last_packet is not None and self._last_packet.is_corrupt

    def decode(self, packet: av.Packet) -> Iterator[DecodedFrame]:
        """Yield the frames that this packet completes. An empty packet without a timestamp marks the end."""
        if packet.size:
            if self._last_packet is None:
                self.first_packet = bytes(packet)
                self._context = self._nvdec.choose_decoder(self._context, packet)
            self.side_data.attach_to(packet)
            self._track(packet)
        elif packet.dts is not None:
            # An empty packet with a timestamp keeps the previous frame on screen. We skip it, because the decoder would
            # take it for the end.
            return
        for frame in self._decode_or_count_error(packet):
            yield from self._emit(frame)
        if not packet.size and self._last_frame and not self._live:
            yield from self._recover_last_frames()
            yield from self._replace_lost_frames(self._pending_pts, self._last_frame.av_frame, None)

    def _track(self, packet: av.Packet) -> None:
        """Record what is needed to notice later that this packet was damaged or produced no frame."""
        if self._lacks_pts:
            packet.pts = packet.dts
        if self._last_packet is not None and (packet.pts or 0) <= (self._last_packet.pts or 0):
            self._pts_may_be_dts = False
        self._last_packet = packet
        # Where two recordings are concatenated, FFmpeg flags the end of the first as corrupt although nothing is
        # missing. So a flag counts only if neither of the next two packets is a key frame.
        if packet.is_keyframe:
            self._corrupt_flags.extend([False, False])
            self._counts_errors = True
        if self._corrupt_flags[0] or self._is_unfinished_dv(packet):
            self._incomplete_packets += 1
        self._corrupt_flags.append(packet.is_corrupt)
        if self._counts_errors and self._first_pts is None:
            self._first_pts = packet.pts
        if not self._live:
            self._recent.add(packet)
        if packet.pts is None or self._first_pts is None or packet.is_discard:
            return
        # The leading frames of an open GOP are shown before its key frame, and refer to the previous GOP. At the start
        # of the input they cannot be decoded, so they are not expected and do not count as lost.
        if packet.pts >= self._first_pts:
            insort(self._pending_pts, packet.pts)

    def _is_unfinished_dv(self, packet: av.Packet) -> bool:
        """Return whether this is a DV frame that ends in zeros, which the DV decoder would accept without an error.

        Each block starts with an ID that states its position in the frame, so a real last block is never all zeros.
        """
        return self._context.name == "dvvideo" and not any(bytes(packet)[-_DV_BLOCK_BYTES:])

    def _decode_or_count_error(self, packet: av.Packet) -> list[av.VideoFrame]:
        try:
            return self._nvdec.decode(self._context, packet)
        except av.FFmpegError as error:
            raise_if_out_of_memory()  # Otherwise a failed allocation would be concealed as damage.
            # When it uses threads, dav1d reports some damage as a lack of memory.
            is_dav1d_damage = self._context.name == "libdav1d" and error.errno == errno.ENOMEM
            if error.errno in _FATAL_ERRORS and not (self._live or is_dav1d_damage):
                raise
            if self._counts_errors:
                self._decode_errors += 1
        if self._context.name == "mjpeg" and packet.size:  # A player shows the intact part of a damaged JPEG.
            lenient = av.CodecContext.create("mjpeg", "r")
            lenient.options = dict(SIZE_LIMIT)
            lenient.extradata = self._context.extradata
            with suppress(av.FFmpegError):
                return lenient.decode(packet)
        return []

    def _emit(self, frame: av.VideoFrame) -> Iterator[DecodedFrame]:
        """Yield replacements for any frames that were lost before this one, and then this one."""
        if not self.has_frames:
            self.side_data.read_first_frame(frame)
        self._recent.undelivered_pts.discard(frame.pts)
        if frame.is_corrupt:
            self._patched_frames += 1
        pts = self._presentation_timestamp(frame)
        if pts is not None:
            lost = self._pending_pts[: bisect_left(self._pending_pts, pts)]
            replacement = self._last_frame.av_frame if self._last_frame else frame
            yield from self._replace_lost_frames(lost, replacement, pts)
            del self._pending_pts[: len(lost)]
            if self._pending_pts and self._pending_pts[0] == pts:
                del self._pending_pts[0]
        self._last_frame = DecodedFrame(frame, pts, frame.duration)
        yield self._last_frame

    def _presentation_timestamp(self, frame: av.VideoFrame) -> int | None:
        """Return the frame's timestamp or, if the container has no true one, the earliest pending timestamp.

        The earliest is right because frames leave the decoder in display order.
        """
        pending = self._pending_pts
        if not pending:
            return frame.pts
        if self._lacks_pts:
            # A frame carries the dts of the packet that made the decoder release it. If more pending packets than the
            # reorder depth precede that packet, then the extra packets were lost, and their timestamps are skipped.
            earlier_packets = 0 if frame.dts is None else bisect_left(pending, frame.dts)
            lost = max(earlier_packets - self._context.reorder_depth, 0)
            return pending[min(lost, len(pending) - 1)]
        if self._pts_may_be_dts and self._context.reorder_depth and self._last_frame and not self._decode_errors:
            return pending[0]
        return frame.pts

    def _replace_lost_frames(
        self, lost: list[int], frame: av.VideoFrame, next_pts: int | None
    ) -> Iterator[DecodedFrame]:
        """Repeat `frame` at the timestamps in `lost`. `next_pts` belongs to the decoded frame that follows, if any."""
        # Without damage, a packet that produces no frame is normal: it may be a second field, or contain no change.
        if self._live or not (self._decode_errors or self._patched_frames):
            return
        min_distance = _MIN_REPLACEMENT_DISTANCE * self._frame_duration
        for pts in lost:
            previous_pts = self._last_frame.pts if self._last_frame else None
            if all(other is None or abs(pts - other) > min_distance for other in (previous_pts, next_pts)):
                self._patched_frames += 1
                self._last_frame = DecodedFrame(frame, pts, self._frame_duration)
                yield self._last_frame

    def _recover_last_frames(self) -> Iterator[DecodedFrame]:
        """Yield the frames that the decoder's threads still hold, which PyAV cannot flush after a late error.

        We decode the last packets again, and push their frames out by sending a key frame repeatedly.
        """
        packets = [packet for group in self._recent.groups for packet in group]
        if not self._pending_pts or not packets or packets[0].pts is None:
            return
        errors_before = self._decode_errors
        self._context.flush_buffers()
        for packet in chain(packets, repeat(packets[0], _MAX_DECODER_DELAY)):
            for frame in self._decode_or_count_error(packet):
                if self._pending_pts and frame.pts in self._recent.undelivered_pts:
                    yield from self._emit(frame)
        self._decode_errors = errors_before or min(self._decode_errors, 1)  # Do not count the same errors twice.


def _context_for(stream: av.VideoStream) -> av.VideoCodecContext:
    """Return the stream's default decoder, or libvpx if the default would ignore the stream's alpha channel."""
    default = stream.codec_context
    has_alpha = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    if not has_alpha or default.name not in _ALPHA_DECODERS:
        return default
    context = cast(av.VideoCodecContext, av.CodecContext.create(_ALPHA_DECODERS[default.name], "r"))
    context.options = dict(SIZE_LIMIT)
    context.colorspace, context.color_range = default.colorspace, default.color_range
    context.color_primaries, context.color_trc = default.color_primaries, default.color_trc
    return context
