"""One interface for every kind of input: a video file, an image, a folder of images, a camera or a stream."""

import heapq
import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import cast

import av

from ...errors import InputError
from ..frame import Frame, from_pixels
from ..settings import DEFAULT_FPS, Settings
from ..threads import StopCheck, run_or_abandon
from .audio import Audio, AudioFormat, frame_first
from .container_reader import ContainerReader
from .containers import ffmpeg_errors, open_container, stream_of
from .discovery import Listing, describe_other_media, files_of, listing_of, not_a_plain_file
from .excerpt import Excerpt, packet_time
from .images import is_animation, is_image_file, read_animation, read_info, read_pixels, read_signature
from .locations import display_name, is_file, is_folder
from .tags import Tags

Items = Generator[Frame | Audio, None, None]


@dataclass(frozen=True)
class Header:
    """What an output must know about its input before it can be opened.

    Attributes:
        name: The input's name for messages, without any password.
        live: Whether the input is a camera, network stream or pipe, which cannot be read a second time.
        rate: The usual number of frames per second.
        has_pauses: Whether the frame rate may be variable.
        frames: The expected number of frames, if known.
        audio: The audio streams. They are valid only while the input is open.
        audio_formats: The formats that were found in each audio stream, by stream number. It is empty if formats
            cannot change in this container, and None if they can but the input cannot be scanned in advance.
        first: The first frame.
        origin: The input's timestamp, in seconds, that becomes zero in the output.
        excerpt: The part of the input that is kept, or None for all of it.
        notes: Returns the warnings for the user. Call it after the input has ended.
        damaged_frames: Returns the number of concealed frames. Call it after the input has ended.
        tags: The timecode, projection and other metadata that the output should keep.
        stopped: Returns whether the user has asked to stop this run.
    """

    name: str
    live: bool
    rate: Fraction
    has_pauses: bool
    frames: int | None
    audio: list[av.AudioStream]
    audio_formats: dict[int, set[AudioFormat]] | None
    first: Frame
    origin: Fraction
    excerpt: Excerpt | None
    notes: Callable[[], list[str]]
    damaged_frames: Callable[[], int]
    tags: Tags
    stopped: StopCheck = lambda: False


def open_input(
    name: str, settings: Settings, *, gpu: int | None, scratch: Path, stopped: StopCheck
) -> tuple[Header, Items] | None:
    """Open an input and read up to its first frame, or return None if `stopped` while waiting for it.

    The items begin with that frame. The input stays open until they are exhausted or closed.
    """

    def header_then_items() -> Generator[Header | Frame | Audio, None, None]:
        with Source(name, settings.video_fps, gpu) as source:
            source.limit_to(settings.start, settings.duration)
            items = frame_first(source.read(settings.keeps_audio), source.live and not settings.start, scratch)
            first = cast(Frame, next(items))
            yield replace(source.header(first, settings.keeps_audio), stopped=stopped)
            yield first
            yield from items

    def start() -> tuple[Header, Items]:
        items = header_then_items()
        return cast(Header, next(items)), cast(Items, items)

    return run_or_abandon(start, stopped)


class Source:
    """An open input, which can be read once. Use it in a `with` block.

    Gaps in a live input are skipped. Any other input must be complete, and must not change while it is read.

    Args:
        location: A path, camera, URL or "-", as `locations.location_of` returns it.
        fps: The frame rate, if the input declares none. It also makes a folder's images count as one video's frames.
        gpu: The number of the GPU to decode on, or None to decode in software.
    """

    def __init__(self, location: str, fps: float | None = None, gpu: int | None = None) -> None:
        self._location, self.name = location, display_name(location)
        self._listing = self._list_files()
        self._excerpt: Excerpt | None = None
        rate = Fraction(fps or DEFAULT_FPS).limit_denominator(1001)
        self._reader: ContainerReader | _ImageReader
        if is_folder(location) or (is_file(location) and is_image_file(Path(location))):
            self._reader = _ImageReader(Path(location), rate, video_wanted=fps is not None)
        else:
            self._reader = ContainerReader(location, rate, gpu)
        self.live = self._reader.live

    def __enter__(self) -> "Source":
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.close()

    def limit_to(self, start: float | None, duration: float | None) -> None:
        """Keep only `duration` seconds, from `start` seconds into the input. Call this before `read`."""
        if start or duration is not None:
            self._excerpt = Excerpt(self.name, start, duration, self._reader.rate)
            self._reader.skip_to(self._excerpt)

    def read(self, with_audio: bool = False) -> Iterator[Frame | Audio]:
        """Yield the frames and audio packets, and raise an InputError if the input was incomplete or has changed."""
        try:
            with closing(self._reader.read(with_audio)) as items:
                if self._excerpt:
                    tracks = [stream.index for stream in self._reader.audio] if with_audio else []
                    yield from self._excerpt.select(items, tracks, self._reader.find_origin)
                    if isinstance(self._reader, ContainerReader):
                        self._reader.check_excerpt()
                else:
                    yield from items
        except (InputError, OSError):
            self._check_unchanged()  # If the input has changed, that is the real cause of the error.
            raise
        self._check_unchanged()

    def frames(self, start: float = 0) -> Generator[Frame, None, None]:
        """Yield only the frames, from `start` seconds into a video file.

        This seeks more quickly than `limit_to`, but less exactly: in a broadcast, the first frame may come later.
        """
        first_time = -math.inf
        if start and isinstance(self._reader, ContainerReader):
            first_time = self._reader.seek_from_start(start)
        for item in self.read():
            if isinstance(item, Frame) and item.seconds >= first_time - item.time_base / 2:
                yield item

    def header(self, first: Frame, with_audio: bool) -> Header:
        """Describe the input, once its `first` frame has been read."""
        reader, excerpt = self._reader, self._excerpt
        return Header(
            name=self.name,
            live=self.live,
            rate=reader.rate,
            has_pauses=reader.has_pauses,
            frames=excerpt.estimate_frames(reader.frames) if excerpt else reader.frames,
            audio=reader.audio,
            audio_formats=reader.audio_formats(with_audio),
            first=first,
            origin=excerpt.origin if excerpt else reader.find_origin(first.pts * first.time_base),
            excerpt=excerpt,
            notes=self.notes,
            damaged_frames=self.damaged_frames,
            tags=reader.tags(first),
        )

    def damaged_frames(self) -> int:
        """Return how many of the frames read so far were concealed."""
        return self._reader.damaged_frames()

    def notes(self) -> list[str]:
        """Return warnings about what has been concealed, left out or decoded in software so far."""
        return self._reader.notes()

    def _list_files(self) -> Listing | None:
        """List the input's files, or return None for a pipe, a device, a URL, or a file that no longer exists."""
        try:
            return listing_of(Path(self._location)) if is_file(self._location) or is_folder(self._location) else None
        except OSError:
            return None

    def _check_unchanged(self) -> None:
        if self._listing and not self.live and self._list_files() != self._listing:
            raise InputError(f"{self.name} changed while it was read. Run again once it is complete.")


class _ImageReader:
    """Reads a photo, a folder of images, or a WebP or AVIF animation, with the same interface as `ContainerReader`."""

    live = False

    def __init__(self, path: Path, rate: Fraction, video_wanted: bool) -> None:
        self._path, self._video_wanted = path, video_wanted
        self._is_folder = path.is_dir()
        self._files = files_of(path)
        if not self._files:
            raise InputError(f"There are no images in {path}. Check the path.")
        for file in self._files:
            if not file.is_file():  # Opening a named pipe would block for ever.
                raise InputError(not_a_plain_file(file))
        self._is_animation = not self._is_folder and is_animation(path)
        self._first_index = 0
        self._notes = describe_other_media(path) if self._is_folder else []
        self.rate = rate
        self.frames = None if self._is_animation else len(self._files)
        self.has_pauses = self._is_animation
        self._audio_file = self._open_audio() if self._is_animation and b"avis" in read_signature(path) else None
        self.audio = list(self._audio_file.streams.audio) if self._audio_file else []

    def _open_audio(self) -> av.container.InputContainer | None:
        """Open an animated AVIF with FFmpeg, because Pillow reads only its images."""
        try:
            return open_container(str(self._path))
        except InputError:
            self._notes.append(f"Any audio in {self._path} is left out, because FFmpeg cannot open the file.")
            return None

    def close(self) -> None:
        if self._audio_file:
            self._audio_file.close()

    def tags(self, first: Frame) -> Tags:
        return Tags()

    def find_origin(self, first_frame: Fraction) -> Fraction:
        return Fraction(0)

    def audio_formats(self, with_audio: bool) -> dict[int, set[AudioFormat]]:
        return {}

    def damaged_frames(self) -> int:
        return 0  # A damaged image is an error, and is never concealed.

    def notes(self) -> list[str]:
        return self._notes

    def skip_to(self, excerpt: Excerpt) -> None:
        # The last image is always read, so that the error for too late a start can say when the input ends.
        self._first_index = min(int(float(excerpt.start) * self.rate), len(self._files) - 1)

    def read(self, with_audio: bool) -> Items:
        frames = self._read_animation() if self._is_animation else self._read_files()
        return self._add_audio(frames) if with_audio and self.audio else frames

    def _add_audio(self, frames: Generator[Frame, None, None]) -> Items:
        """Yield the frames and the audio packets in the order of their times."""
        assert self._audio_file
        packets = self._audio_file.demux(tuple(self.audio))
        audio = (Audio(stream_of(packet).index, packet) for packet in packets if packet.size)

        def seconds(item: Frame | Audio) -> float:
            return item.seconds if isinstance(item, Frame) else packet_time(item.packet) or 0

        tracks: list[Iterator[Frame | Audio]] = [frames, audio]
        with closing(frames), ffmpeg_errors(str(self._path)):
            yield from heapq.merge(*tracks, key=seconds)

    def _read_animation(self) -> Generator[Frame, None, None]:
        millisecond = Fraction(1, 1000)
        pts = 0
        for pixels, duration in read_animation(self._path):
            if pts == 0:
                self.rate = 1 / (duration * millisecond)
            yield Frame(from_pixels(pixels), pts, duration, time_base=millisecond, pixel_aspect=Fraction(1))
            pts += duration

    def _read_files(self) -> Generator[Frame, None, None]:
        are_photos = self._is_folder and not self._video_wanted
        for index in range(self._first_index, len(self._files)):
            path = self._files[index]
            if self._is_folder and is_animation(path):
                raise InputError(f"{path} is an animation, not a single frame. Move it away, or give -o DIR/.")
            av_frame = from_pixels(read_pixels(path))
            info = read_info(path)
            if info.pages > 1:
                self._notes.append(f"{path} contains {info.pages} images, and only the first or main one is processed.")
            yield Frame(
                av_frame,
                pts=index,
                duration=1,
                time_base=1 / self.rate,
                pixel_aspect=Fraction(1),
                name=path.stem if self._is_folder else "",
                stands_alone=are_photos,
                dpi=info.dpi,
            )
