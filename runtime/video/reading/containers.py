"""Opening an input with FFmpeg, translating FFmpeg's errors, and checking that it delivered its declared length."""

import math
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import av
from av.codec.hwaccel import HWAccel
from av.container import InputContainer
from av.format import Flags

from ...errors import InputError, UsageError
from ...files import STANDARD_STREAM
from .locations import camera_of, display_name, is_local, is_playlist
from .validation import MAX_SIDE, check_size, is_truncated

# This decoder option stops FFmpeg from allocating a giant frame before we can check its size.
SIZE_LIMIT = {"max_pixels": str((MAX_SIDE + 64) ** 2)}
TIMEOUT = 15.0  # A camera or stream counts as lost after this many seconds without data.
# By default, PyAV 17 and 18 fail on a tag that is not UTF-8. PyAV 19 accepts it, and no longer has this argument.
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith(("17.", "18.")) else {}

# FFmpeg detects a format from a file's content, and these formats open any file or address that the content names.
_PLAYLIST_FORMATS = frozenset({"concat", "dash", "hls", "imf", "mlv", "sdp", "vobsub", "avisynth", "vapoursynth"})
_STREAMING_FORMATS = frozenset({"hls", "dash", "sdp"})
_PLAYLIST_SIGNATURES = (b"ffconcat", b"#EXTM3U", b"v=0")
_TILED_BRANDS = ("heic", "heix", "heim", "heis", "mif1", "avif")  # FFmpeg would return only one tile of such an image.

# An input may be this many seconds shorter than it declares. Containers differ on whether they count an audio codec's
# priming samples, and a playlist may round the lengths of its segments.
_LENGTH_TOLERANCE = 0.1
_PLAYLIST_LENGTH_TOLERANCE = 1.0
# A program that writes to a pipe cannot go back to fill in the length, and leaves placeholders like these.
_PLACEHOLDER_FRAME_COUNT = 2**30
_REALMEDIA_PLACEHOLDER_SECONDS = 3600


def open_container(source: str, hwaccel: HWAccel | None = None) -> InputContainer:
    """Open a file, a camera, a URL or standard input."""
    name = display_name(source)
    is_remote = not is_local(source) and source != STANDARD_STREAM
    options = dict(SIZE_LIMIT)
    options["merge_pmt_versions"] = "1"  # A broadcast may move its video and audio to other stream IDs midway.
    input_format, address = None, source
    is_regular_file = False
    if camera := camera_of(source):
        input_format, address = _camera_address(camera)
    elif not is_playlist(source):
        # A server may offer a stream's playlist under any name, so its suffix is not required.
        refused = _PLAYLIST_FORMATS - _STREAMING_FORMATS if is_remote else _PLAYLIST_FORMATS
        options["format_whitelist"] = ",".join(av.formats_available - refused)
    if source == STANDARD_STREAM:
        if os.isatty(0):
            raise UsageError("The input - is standard input, which is a terminal. Pipe a video in, or name a file.")
        address = "pipe:0"
    elif not is_remote:
        is_regular_file = _check_local_input(source)
        address = f"file:{source}"
        options["pattern_type"] = "none"  # Otherwise FFmpeg takes %d in an image's name for a frame number.
    with ExitStack() as on_failure, ffmpeg_errors(name, "cannot be opened as a video or image"):
        container = av.open(
            address,
            format=input_format,
            options=options,
            timeout=TIMEOUT if is_remote else None,
            hwaccel=hwaccel,
            **_LENIENT_TAGS,
        )
        on_failure.callback(container.close)
        if is_regular_file and not is_playlist(source) and is_truncated(Path(source), container):
            raise InputError(f"{name} is truncated. Copy or download it again.")
        if container.metadata.get("major_brand") in _TILED_BRANDS:
            raise InputError(f"{name} is a HEIF or AVIF image, which is read only from a file. Save it as one.")
        on_failure.pop_all()
    return container


def _camera_address(camera: str) -> tuple[str, str]:
    """Return FFmpeg's input format for cameras on this platform, and its name for this camera."""
    if sys.platform == "darwin":
        return "avfoundation", camera
    if sys.platform == "win32":
        return "dshow", f"video={camera}"
    return "v4l2", f"/dev/video{camera}"


def _check_local_input(source: str) -> bool:
    """Refuse an unreadable file or a disguised playlist. Return True for a regular file, False for a pipe or device."""
    try:
        if not stat.S_ISREG(Path(source).stat().st_mode):
            return False
        with Path(source).open("rb") as file:
            signature = file.read(16)
    except FileNotFoundError as error:
        raise InputError(f"There is no file at {source}. Check the path.") from error
    except OSError as error:
        raise InputError(f"{source} cannot be read ({error.strerror}). Check its path and permissions.") from error
    if signature.startswith(_PLAYLIST_SIGNATURES) and not is_playlist(source):
        raise InputError(
            f"{source} is a playlist, and names other files. If you trust it, end its name in .m3u8, .ffconcat or .sdp."
        )
    return True


def video_stream(container: InputContainer, name: str) -> av.VideoStream:
    """Return the main video stream. Cover art does not count."""
    streams = [stream for stream in container.streams.video if not stream.disposition & stream.disposition.attached_pic]
    if not streams:
        raise InputError(
            f"{name} has no video{', only audio' if container.streams.audio else ''}. Give a video or an image."
        )
    best = container.streams.best("video")
    stream = best if best in streams else streams[0]
    assert isinstance(stream, av.VideoStream)
    if stream.codec_context is None:
        raise InputError(f"{name} has a video codec that this FFmpeg cannot decode. Transcode it to H.264.")
    check_size(name, stream.codec_context.width, stream.codec_context.height)
    return stream


def all_packets(container: InputContainer) -> Iterator[av.Packet]:
    """Yield the packets of the streams that existed on opening, then an empty one for each, to flush its decoder."""
    with suppress(IndexError):  # PyAV raises this at the end if a stream appeared after the input was opened.
        yield from container.demux()


def is_broadcast(container: InputContainer) -> bool:
    """Return whether this is a format like MPEG-TS, which may begin and end anywhere, and whose timestamps may jump."""
    return _has_flag(container, Flags.ts_discont)


def lacks_pts(container: InputContainer) -> bool:
    """Return whether this format stores only decoding timestamps, and no presentation timestamps."""
    return container.format.name in ("avi", "asf")


def _has_flag(container: InputContainer, flag: Flags) -> bool:
    return bool(container.format.flags & cast(int, flag.value))


@contextmanager
def ffmpeg_errors(name: str, problem: str = "cannot be read to its end") -> Iterator[None]:
    """Turn FFmpeg's errors into an InputError that says "`name` `problem`"."""
    try:
        yield
    except av.FFmpegError as error:
        # The errors are not chained, because FFmpeg's message contains the URL with its password.
        raise InputError(
            f"{name} {problem} ({error.strerror}). Check that it is complete, reachable and at most "
            f"{MAX_SIDE} pixels a side."
        ) from None


@dataclass
class _TimeSpan:
    """The seconds that a set of packets covers."""

    start: float = math.inf
    end: float = -math.inf

    def add(self, time: float, duration: float) -> None:
        self.start = min(self.start, time)
        self.end = max(self.end, time + duration)

    @property
    def length(self) -> float:
        """Some containers measure their length from zero and some from the first packet. This is the longer one."""
        return max(self.end - min(self.start, 0), 0)


class LengthCheck:
    """Compares the packets that an input delivers with the number of frames or seconds that it declares.

    It must see every packet from the start of the input, with its original timestamps. A tick is one unit of the video
    stream's time base.
    """

    def __init__(self, container: InputContainer, video: av.VideoStream) -> None:
        self._container, self._video = container, video
        self._all_streams_span, self._video_span = _TimeSpan(), _TimeSpan()
        self._frames = 0
        self._first_tick = self._last_tick = 0
        self._last_interval = self._longest_interval = 0  # The ticks between consecutive frames.
        self._seconds_without_gaps = 0.0
        self._each_frame_is_one_tick = True
        self._end_of_data = 0  # The byte offset at which the furthest packet ends.
        self._largest_advance = 0  # The most bytes by which one packet has moved that offset.
        self._largest_frame_bytes = 0

    def add(self, packet: av.Packet) -> None:
        tick = packet.pts if packet.dts is None else packet.dts
        if tick is None and not packet.size:  # This empty packet only marks the end.
            return
        is_video = packet.stream.index == self._video.index
        if tick is not None:
            time_base = float(packet.time_base or 0)
            time = (tick if packet.pts is None else packet.pts) * time_base
            duration = (packet.duration or 0) * time_base
            self._all_streams_span.add(time, duration)
            if is_video:
                self._video_span.add(time, duration)
                self._add_interval(tick, time_base, duration, packet.is_keyframe)
        if is_video:
            self._frames += 1
            self._each_frame_is_one_tick &= packet.duration == 1
            self._largest_frame_bytes = max(self._largest_frame_bytes, packet.size)
        if packet.pos is not None:
            advance = max(packet.pos + packet.size - self._end_of_data, 0)
            self._largest_advance = max(self._largest_advance, advance)
            self._end_of_data += advance

    def _add_interval(self, tick: int, time_base: float, duration: float, is_key_frame: bool) -> None:
        if not self._frames:
            self._first_tick = self._last_tick = tick
        self._last_interval = max(tick - self._last_tick, 0)
        self._longest_interval = max(self._longest_interval, self._last_interval)
        self._last_tick = tick
        seconds = self._last_interval * time_base
        # A playlist's segment starts with a key frame. A long interval before any other frame is only a pause.
        follows_missing_segment = is_key_frame and seconds > _PLAYLIST_LENGTH_TOLERANCE + duration
        self._seconds_without_gaps += duration if follows_missing_segment or not self._last_interval else seconds

    def shortfall(self) -> str | None:
        """Call this at the end of the input. Return what is missing, as words that can follow "it", or None."""
        container, video = self._container, self._video
        format_name = container.format.name.partition(",")[0]
        file_size = max(container.size or 0, 0)
        unread_bytes = file_size - self._end_of_data
        if format_name in ("yuv4mpegpipe", "dv"):  # These declare no length, but all their frames have the same size.
            leftover = file_size % max(self._largest_frame_bytes, 1) if format_name == "dv" else unread_bytes
            return "ends within a frame" if leftover > 0 else None
        if format_name == "mpegts":  # FFmpeg delivers no more packets once a recording switches to another programme.
            stopped_early = self._end_of_data and unread_bytes > 5 * self._largest_advance + 2**15
            return "continues with another programme, or with no video" if stopped_early else None
        if format_name == "mov":
            # Unlike the frame count in the header, the index omits the frames that an edit list hides.
            indexed = len(video.index_entries)
            if indexed > self._frames or video.frames:
                return self._missing_frames(indexed)
            return self._missing_seconds(self._video_span.length, float((video.duration or 0) * (video.time_base or 0)))
        if format_name in ("avi", "ivf"):
            if video.frames >= _PLACEHOLDER_FRAME_COUNT or self._header_counts_ticks():
                return None
            return self._missing_frames(video.frames)
        if format_name == "mxf" and self._each_frame_is_one_tick:
            return self._missing_frames(video.duration or 0)
        declared = (container.duration or 0) / av.time_base
        if format_name == "rm" and declared == _REALMEDIA_PLACEHOLDER_SECONDS:
            return None
        if format_name == "hls":  # FFmpeg silently skips a segment that it cannot fetch.
            return self._missing_seconds(self._seconds_without_gaps, declared, _PLAYLIST_LENGTH_TOLERANCE)
        return None if self._length_is_estimated() else self._missing_seconds(self._all_streams_span.length, declared)

    def _header_counts_ticks(self) -> bool:
        """Return whether the header's frame count matches the ticks that were read. Some ticks may have no frame."""
        ticks = self._last_tick - min(self._first_tick, 0) + 1
        tolerance = max(self._longest_interval, 1)
        return -tolerance < ticks - self._video.frames <= tolerance + max(self._first_tick, 0)

    def _length_is_estimated(self) -> bool:
        """If a file declares no length, FFmpeg estimates one from the last timestamp, or from the size and bit rate."""
        if is_broadcast(self._container) or _has_flag(self._container, Flags.no_timestamps):
            return True
        bit_rates = [stream.codec_context.bit_rate or 0 for stream in self._container.streams if stream.codec_context]
        return self._container.bit_rate == sum(bit_rates) > 0

    def _missing_frames(self, declared: int) -> str | None:
        return f"has {self._frames} of the {declared} frames that it declares" if self._frames < declared else None

    def _missing_seconds(self, found: float, declared: float, tolerance: float = _LENGTH_TOLERANCE) -> str | None:
        # The last frame's duration may be unknown, so allow for one more interval.
        last_interval = float(self._last_interval * (self._video.time_base or 0))
        is_short = found + last_interval + tolerance < declared
        return f"has {found:.2f} of the {declared:.2f} seconds that it declares" if is_short else None
