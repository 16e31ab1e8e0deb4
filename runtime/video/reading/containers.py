"""Opening an input with FFmpeg, and turning FFmpeg's errors into ours."""

import functools
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import cast

import av
from av.codec.hwaccel import HWAccel
from av.container import Container, InputContainer
from av.format import Flags

from ...errors import InputError, UsageError
from ...files import STANDARD_STREAM
from ..limits import MAX_SIDE, check_size
from .locations import camera_of, display_name, has_image_suffix, is_local, is_playlist
from .truncation import is_truncated

SIZE_LIMIT = {"max_pixels": str((MAX_SIDE + 64) ** 2)}  # Keeps FFmpeg from decoding a giant frame while it probes.
TIMEOUT = 15.0  # Seconds without data after which a camera or stream counts as lost.

# FFmpeg picks a format by a file's content, and these open whatever other files or addresses the content names.
_FOLLOWING_FORMATS = frozenset({"concat", "dash", "hls", "imf", "mlv", "sdp", "vobsub", "avisynth", "vapoursynth"})
_TILED_BRANDS = ("heic", "heix", "heim", "heis", "mif1", "avif")  # FFmpeg would give one tile of such a picture.
_PLAYLIST_STARTS = (b"ffconcat", b"#EXTM3U", b"v=0")


def open_container(source: str, gpu: int | None = None) -> InputContainer:
    """A file, camera or URL, or standard input. `gpu` decodes there if it can."""
    name, local = display_name(source), is_local(source) or source == STANDARD_STREAM
    options = dict(SIZE_LIMIT)
    options["merge_pmt_versions"] = "1"  # A broadcast may move its picture and sound to other stream numbers midway.
    kind, address, is_file = None, source, False
    if camera := camera_of(source):
        kind, address = {"darwin": ("avfoundation", camera), "win32": ("dshow", f"video={camera}")}.get(
            sys.platform, ("v4l2", f"/dev/video{camera}")
        )
    elif not is_playlist(source):
        # A server may offer a stream's playlist under any name.
        refused = _FOLLOWING_FORMATS if local else _FOLLOWING_FORMATS - {"hls", "dash", "sdp"}
        options["format_whitelist"] = ",".join(av.formats_available - refused)
    if source == STANDARD_STREAM:
        if os.isatty(0):
            raise UsageError("The input - is standard input, which is a terminal. Pipe a video in, or name a file.")
        address = "pipe:0"
    elif local:
        address, is_file = f"file:{source}", _check_file(source)
        options["pattern_type"] = "none"  # A % in an image's name is no pattern.
    with ExitStack() as on_failure, reading(name, "cannot be opened as a video or image"):
        container = av.open(
            address,
            format=kind,
            options=options,
            timeout=None if local else TIMEOUT,
            metadata_errors="replace",
            hwaccel=None if gpu is None or has_image_suffix(source) else cuda_decoder(gpu),
        )
        on_failure.callback(container.close)
        if is_file and not is_playlist(source) and is_truncated(Path(source), container):
            raise InputError(f"{name} is truncated. Copy or download it again.")
        if container.metadata.get("major_brand") in _TILED_BRANDS:
            raise InputError(f"{name} is a HEIF or AVIF picture, which is read only from a file. Save it as one.")
        on_failure.pop_all()
    return container


def _check_file(source: str) -> bool:
    """Whether this is a plain file, as against a pipe or a device."""
    try:
        if not stat.S_ISREG(Path(source).stat().st_mode):
            return False
        with Path(source).open("rb") as file:
            head = file.read(16)
    except FileNotFoundError as error:
        raise InputError(f"There is no file at {source}. Check the path.") from error
    except OSError as error:
        raise InputError(f"{source} cannot be read ({error.strerror}). Check its path and permissions.") from error
    if head.startswith(_PLAYLIST_STARTS) and not is_playlist(source):
        raise InputError(
            f"{source} is a playlist, and names other files. If you trust it, end its name in .m3u8, .ffconcat or .sdp."
        )
    return True


def video_stream(container: InputContainer, name: str) -> av.VideoStream:
    streams = [stream for stream in container.streams.video if not stream.disposition & stream.disposition.attached_pic]
    if not streams:
        raise InputError(
            f"{name} has no video{', only audio' if container.streams.audio else ''}. Give a video or an image."
        )
    stream = best if (best := container.streams.best("video")) in streams else streams[0]
    assert isinstance(stream, av.VideoStream)
    if stream.codec_context is None:
        raise InputError(f"{name} has a video codec that this FFmpeg cannot decode. Transcode it to H.264.")
    check_size(name, stream.codec_context.width, stream.codec_context.height)
    return stream


def all_packets(container: InputContainer) -> Iterator[av.Packet]:
    """Of the streams that were there on opening, and then an empty one for each, which makes its decoder finish."""
    with suppress(IndexError):  # At the end, PyAV raises this if a stream appeared after the input was opened.
        yield from container.demux()


def has_flag(container: Container, flag: Flags) -> bool:
    return bool(container.format.flags & cast(int, flag.value))


@contextmanager
def reading(name: str, fault: str = "cannot be read to its end") -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        # The errors are not chained, because FFmpeg's holds the URL with its password.
        raise InputError(
            f"{name} {fault} ({error.strerror}). Check that it is whole, reachable and at most "
            f"{MAX_SIDE} pixels a side."
        ) from None


@contextmanager
def explaining_a_late_index(name: str, is_the_cause: Callable[[], bool]) -> Iterator[None]:
    """Explain FFmpeg's failure in this block, or its giving nothing."""
    try:
        yield
    except av.FFmpegError:
        if not is_the_cause():
            raise
    if is_the_cause():
        raise InputError(
            f"{name} is an MP4 or MOV with its index at the end, which cannot be read as a stream. "
            "Give it as a file, or move the index with ffmpeg -c copy -movflags faststart."
        )


@functools.cache
def cuda_decoder(gpu: int) -> HWAccel | None:
    """None where FFmpeg cannot use this GPU. PyAV falls back to software for a codec, but not for that."""
    try:
        decoder = HWAccel("cuda", str(gpu))
        av.CodecContext.create("h264", "r", decoder)
    except (av.FFmpegError, ValueError):
        return None
    return decoder
