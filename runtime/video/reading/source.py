"""Reading a video file, an image, a folder of frames, a camera or a stream."""

import math
import re
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from fractions import Fraction
from pathlib import Path

import av
from av.container import InputContainer
from av.format import Flags

from ...errors import InputError
from ..picture import Picture
from .container_reader import ContainerReader, damaged
from .containers import has_flag, open_container, video_stream
from .excerpt import Excerpt
from .header import Header
from .locations import display_name, is_file, is_folder, is_local
from .pictures import PictureFiles, is_picture_file
from .sound import Sound
from .sound_forms import CHANGEABLE_FORMATS, forms_of
from .stamps import Listing, listing_of
from .timeline import start_of
from .truncation import has_broken_blocks

FRAME_RATE = 25  # Of inputs that state none.

# In these, a seek lands on a key frame before the time that is asked for.
_INDEXED_FORMATS = ("mov", "matroska", "avi")
_DOWNLOAD = re.compile(r"(https?|s?ftp)://", re.IGNORECASE)


class Source:
    """An open input. `frames` and `seconds` are what its header states, if anything. `gpu` decodes there if it can.

    A `live` input cannot be read again, so what it lacks is passed over. Any other must give all that it states.
    """

    def __init__(self, source: str, fps: float | None = None, gpu: int | None = None) -> None:
        self._location, self.name = source, display_name(source)
        self.audio: list[av.AudioStream] = []
        self.live = False
        self.seconds: float | None = None
        self.frames: int | None = None
        self.rate = Fraction(fps or FRAME_RATE).limit_denominator(1001)
        self._path = Path(source) if is_local(source) else None
        self._listing = self._list()
        self._container: InputContainer | None = None
        self._files: PictureFiles | None = None
        self._reader: ContainerReader | None = None
        self._has_pauses = False
        self._excerpt: Excerpt | None = None
        if is_folder(source) or (is_file(source) and is_picture_file(Path(source))):
            self._files = PictureFiles(Path(source), self.rate, fps is not None)
            self.frames = self._files.frames
            self._has_pauses = self._files.is_animation
            return
        with ExitStack() as on_failure:
            self._container = container = on_failure.enter_context(open_container(source, gpu))
            stream = video_stream(container, self.name)
            on_failure.pop_all()
        self.audio = list(container.streams.audio)
        self.seconds = container.duration / av.time_base if container.duration and container.duration > 0 else None
        if self._listing is None:
            # A relay of a file may state that file's length. A download also has a size, an index or a playlist.
            is_whole = (container.size or 0) > 0 or stream.frames or container.format.name == "hls"
            self.live = not (self.seconds and is_whole and _DOWNLOAD.match(source))
        else:  # An SDP file or a playlist without an end lies on the disk, but leads to a live stream.
            self.live = container.format.name in ("sdp", "hls") and not self.seconds
        self.rate = stream.guessed_rate if stream.guessed_rate and stream.guessed_rate <= 1000 else self.rate
        usual, mean = stream.base_rate, stream.average_rate
        self._has_pauses = not (usual and mean and abs(mean / usual - 1) < 0.01)
        self.frames = stream.frames or (round(self.seconds * self.rate) if self.seconds else None)
        self._reader = ContainerReader(container, self.name, self.rate, self.live)

    def __enter__(self) -> "Source":
        return self

    def __exit__(self, *_: object) -> None:
        if self._container:
            self._container.close()

    def limit_to(self, start: float | None, duration: float | None) -> None:
        """Before `read`: keep only this part, in seconds from the input's beginning."""
        if not start and duration is None:
            return
        self._excerpt = excerpt = Excerpt(self.name, start, duration, self.rate)
        self.frames = excerpt.frames_of(self.frames)
        if not start or self.live or not (self._container and self._reader):
            return
        is_indexed = self._listing and self._container.format.name.startswith(_INDEXED_FORMATS)
        # Only the first picture says for certain where an input begins.
        with Source(self._location) as scout:
            assert scout._reader
            first = scout._reader.time_of_first_picture()
            excerpt.input_origin = self._origin(first)
            # Early enough for reordered frames, the deinterlacer and sound.
            self._reader.decode_from = decode_from = float(excerpt.input_origin) + start - max(1, 4 / float(self.rate))
            if decode_from > first and is_indexed:
                earlier = scout._reader.key_frame_before(decode_from) - 0.5
                if earlier > first:
                    self._reader.seek(earlier)

    def header(self, first: Picture, with_sound: bool) -> Header:
        forms = None
        if self._container and not self.live:
            if not with_sound or self._container.format.name not in CHANGEABLE_FORMATS:
                forms = {}
            elif self._listing:
                forms = forms_of(str(self._path))
        return Header(
            name=self.name,
            live=self.live,
            rate=self._files.rate if self._files else self.rate,
            has_pauses=self._has_pauses,
            frames=self.frames,
            audio=self.audio,
            sound_forms=forms,
            first=first,
            origin=self._excerpt.origin if self._excerpt else self._origin(first.pts * first.time_base),
            excerpt=self._excerpt,
            notes=self.notes,
            damaged_frames=self.damaged_frames,
        )

    def _origin(self, first_picture: Fraction) -> Fraction:
        """The time at which the input begins, given that of its first picture."""
        if not self._container:
            return Fraction(0)
        if self.live:
            return first_picture
        starts = [
            stream.start_time * stream.time_base
            for stream in self.audio
            if stream.start_time is not None and stream.time_base and stream.codec_context
        ]
        return start_of(first_picture, starts, has_flag(self._container, Flags.ts_discont))

    def damaged_frames(self) -> int:
        """Among those that were read so far."""
        return self._reader.damaged_frames() if self._reader else 0

    def notes(self) -> list[str]:
        """What was concealed or left out so far, as sentences for the user."""
        if count := self.damaged_frames():
            return [f"{self.name} has {count} damaged frame{'s' * (count > 1)}, concealed as a player does."]
        return self._files.notes if self._files else []

    def pictures(self, start: float = 0) -> Generator[Picture, None, None]:
        """Every frame in order, from `start` seconds into a video. For sampling: a broadcast may begin later."""
        first_time = -math.inf
        if start and self._container and self._reader:
            first_time = start + (self._container.start_time or 0) / av.time_base
            self._reader.seek(first_time)
        for item in self.read():
            if isinstance(item, Picture) and item.seconds >= first_time - item.time_base / 2:
                yield item

    def read(self, with_sound: bool = False) -> Iterator[Picture | Sound]:
        """The pictures, with the audio packets among them. It ends with an error if the input was short or changed."""
        with self._unchanged(), closing(self._read(with_sound)) as items:
            if self._excerpt:
                tracks = [stream.index for stream in self.audio if with_sound]
                yield from self._excerpt.select(self._noting_the_origin(items, self._excerpt), tracks)
            else:
                yield from items

    def _noting_the_origin(self, items: Iterator[Picture | Sound], excerpt: Excerpt) -> Iterator[Picture | Sound]:
        for item in items:
            if excerpt.input_origin is None and isinstance(item, Picture):
                excerpt.input_origin = self._origin(item.pts * item.time_base)
            yield item

    def _read(self, with_sound: bool) -> Generator[Picture | Sound, None, None]:
        if self._files:
            yield from self._files.read(float(self._excerpt.start) if self._excerpt else 0)
            return
        assert self._reader
        yield from self._reader.read(with_sound)
        if self._path and self._listing:
            with self._path.open("rb") as file:
                if has_broken_blocks(file):
                    raise damaged(self.name)

    def _list(self) -> Listing | None:
        """None for a pipe, a device, a URL, or a file that is gone."""
        try:
            return listing_of(self._path) if self._path and (self._path.is_file() or self._path.is_dir()) else None
        except OSError:
            return None

    @contextmanager
    def _unchanged(self) -> Iterator[None]:
        def check() -> None:
            if self._listing and not self.live and self._list() != self._listing:
                raise InputError(f"{self.name} changed while it was read. Run again once it is complete.")

        try:
            yield
        except (InputError, OSError):
            check()  # A change is the better explanation of any damage.
            raise
        check()
