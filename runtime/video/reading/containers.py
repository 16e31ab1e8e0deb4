"""Opening an input with FFmpeg, and translating FFmpeg's errors."""

import errno
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, cast

import av
from av.codec.hwaccel import HWAccel
from av.container import InputContainer
from av.format import Flags
from av.stream import Stream

from ...errors import InputError, UsageError, raise_if_out_of_memory
from ...files import STANDARD_STREAM
from .locations import camera_of, display_name, is_local, is_playlist
from .validation import MAX_SIDE, check_size, is_truncated

# This decoder option stops FFmpeg from allocating a giant frame before we can check its size.
SIZE_LIMIT = {"max_pixels": str((MAX_SIDE + 64) ** 2)}
# A camera or URL counts as lost after this many seconds without data. A pipe has no such limit: its producer may only
# be paused, and the pipe closes by itself if the producer exits.
TIMEOUT = 15.0
# By default, PyAV 17 and 18 fail on a tag that is not UTF-8. PyAV 19 accepts it, and no longer has this argument.
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith(("17.", "18.")) else {}

# FFmpeg detects a format from a file's content, and these formats open any file or address that the content names.
_PLAYLIST_FORMATS = frozenset({"concat", "dash", "hls", "imf", "mlv", "sdp", "vobsub", "avisynth", "vapoursynth"})
_STREAMING_FORMATS = frozenset({"hls", "dash", "sdp"})
_PLAYLIST_SIGNATURES = (b"ffconcat", b"#EXTM3U", b"v=0")
_TILED_BRANDS = ("heic", "heix", "heim", "heis", "mif1", "avif")  # FFmpeg would return only one tile of such an image.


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
    """Yield the packets of the streams that existed on opening, then an empty packet per stream as an end mark."""
    try:
        yield from container.demux()
        return
    except IndexError:  # PyAV raises this at the end if a stream appeared after the input was opened.
        return
    except (av.error.MemoryError, av.error.BlockingIOError):
        raise_if_out_of_memory()
    # Memory is free, so the input is at fault: it may declare a packet of an absurd size.
    raise av.InvalidDataError(errno.EINVAL, "A packet cannot be read")


def is_broadcast(container: InputContainer) -> bool:
    """Return whether this is a format like MPEG-TS, which may begin and end anywhere, and whose timestamps may jump."""
    return has_flag(container, Flags.ts_discont)


def lacks_pts(container: InputContainer) -> bool:
    """Return whether this format stores only decoding timestamps, and no presentation timestamps."""
    return container.format.name in ("avi", "asf")


def has_flag(container: InputContainer, flag: Flags) -> bool:
    return bool(container.format.flags & cast(int, flag.value))


@contextmanager
def ffmpeg_errors(name: str, problem: str = "cannot be read to its end") -> Iterator[None]:
    """Turn FFmpeg's errors into an InputError that says "`name` `problem`", or into an OutOfMemoryError."""
    try:
        yield
    except av.FFmpegError as error:
        raise_if_out_of_memory(error)
        # The errors are not chained, because FFmpeg's message contains the URL with its password.
        raise InputError(
            f"{name} {problem} ({error.strerror}). Check that it is complete, reachable and at most "
            f"{MAX_SIDE} pixels a side."
        ) from None


def stream_of(packet: av.Packet) -> Stream:
    """Return the stream of a demuxed packet, which always has one."""
    return cast(Stream, packet.stream)
