"""Reading a video file, an image, a folder of frames, a camera or a stream."""

import math
import re
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path

import av
from av.container import InputContainer
from av.format import Flags

from ...errors import InputError
from ..limits import check_size
from ..picture import Picture
from .containers import all_packets, explaining_a_late_index, has_flag, open_container, reading, video_stream
from .decoding import Decoded, Decoder
from .display import Display
from .excerpt import Excerpt, from_key_frame, seconds_of
from .length import Tally
from .locations import display_name, is_file, is_folder, is_local
from .pictures import PictureFiles, is_picture_file
from .sound import Sound
from .sound_forms import CHANGEABLE_FORMATS, Form, forms_of
from .stamps import Listing, listing_of
from .timeline import Timed, Timeline, next_pts, start_of
from .truncation import has_broken_blocks

FRAME_RATE = 25  # Of inputs that state none.

# In these, a seek lands on a key frame before the time that is asked for.
_INDEXED_FORMATS = ("mov", "matroska", "avi")
_LATEST_SEEK = 1e9  # Seconds. FFmpeg counts microseconds in 64 bits.
_DOWNLOAD = re.compile(r"(https?|s?ftp)://", re.IGNORECASE)


@dataclass(frozen=True)
class Header:
    """What an output must know before it opens. The `audio` streams may be used only while their input is open.

    `origin` is the input's time, in seconds, that becomes zero. `sound_forms` has the forms that each audio stream
    takes, or is None if they cannot be known. `notes` and `damaged_frames` are asked once the input has ended.
    """

    name: str
    live: bool
    rate: Fraction
    has_pauses: bool  # Its frames may come at uneven steps.
    frames: int | None
    audio: list[av.AudioStream]
    sound_forms: dict[int, set[Form]] | None
    first: Picture
    origin: Fraction
    excerpt: Excerpt | None
    notes: Callable[[], list[str]]
    damaged_frames: Callable[[], int]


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
        self._decoder: Decoder | None = None
        self._has_pauses = False
        self._excerpt: Excerpt | None = None
        self._has_sought = False
        self._decode_from: float | None = None  # A time on the input's clock.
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
        if not start or self.live or not self._container:
            return
        is_indexed = self._listing and self._container.format.name.startswith(_INDEXED_FORMATS)
        # Only the first picture says for certain where an input begins.
        with Source(self._location) as scout:
            first = scout._time_of_first_picture()
            excerpt.input_origin = self._origin(first)
            # Early enough for reordered frames, the deinterlacer and sound.
            self._decode_from = float(excerpt.input_origin) + start - max(1, 4 / float(self.rate))
            if self._decode_from > first and is_indexed:
                earlier = scout._key_frame_before(self._decode_from) - 0.5
                if earlier > first:
                    self._seek(earlier)

    def _time_of_first_picture(self) -> Fraction:
        assert self._container
        stream = video_stream(self._container, self.name)
        time_base, tick = self._clock_of(stream)
        first = next(self._decode(self._container, stream, Decoder(stream, tick, self.live), with_sound=False))
        assert isinstance(first, Decoded)
        return next_pts(first.pts, None, tick) * time_base

    def _clock_of(self, stream: av.VideoStream) -> tuple[Fraction, int]:
        """The seconds in a tick, and the ticks in a usual frame."""
        time_base = Fraction(stream.time_base or 1 / self.rate)
        return time_base, max(round(1 / (self.rate * time_base)), 1)

    def _key_frame_before(self, seconds: float) -> float:
        assert self._container
        self._seek(seconds)
        with reading(self.name):
            packet = next(self._container.demux(video_stream(self._container, self.name)))
        return min(seconds_of(packet) or 0, seconds)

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
        return self._decoder.damaged if self._decoder else 0

    def notes(self) -> list[str]:
        """What was concealed or left out so far, as sentences for the user."""
        if count := self.damaged_frames():
            return [f"{self.name} has {count} damaged frame{'s' * (count > 1)}, concealed as a player does."]
        return self._files.notes if self._files else []

    def pictures(self, start: float = 0) -> Generator[Picture, None, None]:
        """Every frame in order, from `start` seconds into a video. For sampling: a broadcast may begin later."""
        first_time = -math.inf
        if start and self._container:
            first_time = start + (self._container.start_time or 0) / av.time_base
            self._seek(first_time)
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
        assert self._container
        stream = video_stream(self._container, self.name)
        time_base, tick = self._clock_of(stream)
        self._decoder = Decoder(stream, tick, self.live)
        decoded = self._decode(self._container, stream, self._decoder, with_sound)
        shown = self._show(stream, decoded, time_base, tick)
        yield from shown if self.live else _until_the_next(shown, _stated_end(stream), tick)
        if self._path and self._listing:
            with self._path.open("rb") as file:
                if has_broken_blocks(file):
                    raise _damaged(self.name)

    def _seek(self, seconds: float) -> None:
        assert self._container
        with reading(self.name):
            self._container.seek(int(min(seconds, _LATEST_SEEK) * av.time_base))
        self._has_sought = True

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

    def _show(
        self, stream: av.VideoStream, decoded: Iterator[Decoded | Sound], time_base: Fraction, tick: int
    ) -> Iterator[Picture | Sound]:
        name, display = self.name, Display(stream.codec_context.name)
        aspect = Fraction(stream.sample_aspect_ratio or 1)
        times: deque[tuple[int, int]] = deque()
        last: tuple[int, int] | None = None

        def pictures(frames: Iterator[av.VideoFrame]) -> Iterator[Picture]:
            with reading(name):
                for frame in frames:
                    yield Picture(frame, *times.popleft(), time_base, 1 / aspect if display.transposed else aspect)

        for item in decoded:
            if isinstance(item, Sound):
                yield item
                continue
            check_size(name, item.frame.width, item.frame.height)
            times.append(last := (next_pts(item.pts, last, tick), item.duration or tick))
            yield from pictures(display.push(item.frame))
        yield from pictures(display.flush())

    def _decode(
        self, container: InputContainer, stream: av.VideoStream, decoder: Decoder, with_sound: bool
    ) -> Iterator[Decoded | Sound]:
        name = self.name
        # A recording of a broadcast starts anywhere, and a player shows it from its first key frame.
        started, has_frames = container.format.name != "mpegts", False
        tally = Tally(container, stream)
        packets = self._packets(container, stream, tally)
        if self._decode_from is not None:
            packets = from_key_frame(packets, stream.index, self._decode_from)
        # FFmpeg reads through a pipe to an index at the end, and then cannot go back to the first frame.
        may_need_to_go_back = self.live and stream.frames and container.format.name.startswith("mov")
        with reading(name), explaining_a_late_index(name, lambda: bool(may_need_to_go_back and not has_frames)):
            for packet in packets:
                if packet.stream.index != stream.index:
                    if with_sound and packet.size:
                        yield Sound(packet.stream.index, packet)
                elif started := started or packet.is_keyframe:
                    for decoded in decoder.decode(packet):
                        has_frames = True
                        yield decoded
        if not has_frames:
            raise InputError(f"{name} holds no frame that can be decoded. Copy or download it again.")
        # A broadcast or a DVD's stream states no length, and may be cut anywhere.
        is_cut_off = decoder.ends_within_a_packet and not has_flag(container, Flags.ts_discont)
        if not self.live and (is_cut_off or decoder.ends_in_zeros):
            raise _damaged(name)
        if not self._has_sought and (shortfall := tally.shortfall()):
            raise InputError(
                f"{name} is not whole: it {shortfall}. Copy it again, or keep what there is with ffmpeg -c copy."
            )

    def _packets(self, container: InputContainer, video: av.VideoStream, tally: Tally) -> Iterator[av.Packet]:
        """Video and audio, with repaired timestamps. Audio counts even where it is not kept, so all modes agree."""

        def timed() -> Iterator[Timed[av.Packet]]:
            for packet in all_packets(container):
                tally.add(packet)
                index, is_video = packet.stream.index, packet.stream.index == video.index
                if not is_video and packet.stream.type != "audio":
                    continue
                if packet.dts is None or not packet.time_base:
                    yield Timed(packet, index, None)
                    continue
                unit, shown = float(packet.time_base), max(packet.dts, packet.dts if packet.pts is None else packet.pts)
                duration = (packet.duration or 0) * unit or (1 / float(self.rate) if is_video else 0)
                is_key_frame = is_video and packet.is_keyframe
                yield Timed(packet, index, packet.dts * unit, end=shown * unit + duration, is_key_frame=is_key_frame)

        may_leap = self.live or has_flag(container, Flags.ts_discont)
        for packet, shift in Timeline[av.Packet](may_leap).repair(timed()):
            if shift and packet.time_base:
                ticks = round(shift / packet.time_base)
                packet.pts, packet.dts = (None if time is None else time + ticks for time in (packet.pts, packet.dts))
            yield packet


def _until_the_next(items: Iterator[Picture | Sound], end: int | None, tick: int) -> Iterator[Picture | Sound]:
    """Make each picture last until the next, and the last until `end`. A packet's own duration may be another's."""
    held: Picture | None = None
    for item in items:
        if isinstance(item, Sound):
            yield item
            continue
        if held:
            yield replace(held, duration=item.pts - held.pts)
        held = item
    if held:
        yield held if end is None else replace(held, duration=end - held.pts if end > held.pts else tick)


def _stated_end(stream: av.VideoStream) -> int | None:
    """Only MP4 and MOV state it exactly, and only where their index is whole."""
    is_exact = stream.container.format.name.startswith("mov") and stream.frames and stream.duration
    return (stream.start_time or 0) + (stream.duration or 0) if is_exact else None


def _damaged(name: str) -> InputError:
    return InputError(f"{name} is truncated or damaged. Copy it again, or repair it by transcoding with FFmpeg.")
