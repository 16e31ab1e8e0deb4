"""Reading a video file, an image, a folder of frames, a camera or a stream."""

import re
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
from av.container import InputContainer
from av.format import Flags

from ...errors import InputError
from ..picture import Picture
from .containers import all_packets, check_size, has_flag, open_container, reading, video_stream
from .display import Display
from .length import Tally
from .locations import display_name, is_folder, is_local
from .sound import Sound
from .stamps import Listing, files_of, listing_of
from .timeline import Timed, Timeline, next_pts
from .truncation import has_broken_blocks

FRAME_RATE = 25  # Of inputs that state none.

_DOWNLOAD = re.compile(r"(https?|s?ftp)://", re.IGNORECASE)


@dataclass(frozen=True)
class Header:
    """What an output must know before it opens. The `audio` streams may be used only while their input is open."""

    name: str
    live: bool
    rate: Fraction
    frames: int | None
    audio: list[av.AudioStream]
    first: Picture


class Source:
    """An open input. `frames` and `seconds` are what its header states, if anything. `gpu` decodes there if it can.

    A `live` input cannot be read again, so damage in it is passed over. In any other it is an error.
    """

    def __init__(self, source: str, fps: float | None = None, gpu: int | None = None) -> None:
        self.name, self._gpu = display_name(source), gpu
        self.audio: list[av.AudioStream] = []
        self.live = False
        self.seconds: float | None = None
        self.frames: int | None = None
        self.rate = Fraction(fps or FRAME_RATE).limit_denominator(1001)
        self._path = Path(source) if is_local(source) else None
        self._listing = self._list()
        self._container: InputContainer | None = None
        if is_folder(source):
            self._files = _frame_files(Path(source))
            self.frames = len(self._files)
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
        else:  # A description of a stream is a file, but what it describes is live.
            self.live = container.format.name in ("sdp", "hls") and not self.seconds
        self.rate = stream.guessed_rate if stream.guessed_rate and stream.guessed_rate <= 1000 else self.rate
        self.frames = stream.frames or (round(self.seconds * self.rate) if self.seconds else None)

    def __enter__(self) -> "Source":
        return self

    def __exit__(self, *_: object) -> None:
        if self._container:
            self._container.close()

    def header(self, first: Picture) -> Header:
        return Header(self.name, self.live, self.rate, self.frames, self.audio, first)

    def pictures(self, start: float = 0) -> Iterator[Picture]:
        """Every frame in order, from `start` seconds into a video. Decoding begins at the key frame before that."""
        return (item for item in self.read(start=start) if isinstance(item, Picture))

    def read(self, with_sound: bool = False, start: float = 0) -> Iterator[Picture | Sound]:
        """As `pictures`, with the audio packets among them. It ends with an error if the input was short or changed."""
        with self._unchanged():
            if self._container is None:
                yield from self._read_folder()
                return
            codec = video_stream(self._container, self.name).codec_context.name
            decoded = self._decode(self._container, self.name, with_sound, start)
            yield from self._show(self._container, self.name, decoded, Display(codec))
            if self._path and self._listing and not start:
                with self._path.open("rb") as file:
                    if has_broken_blocks(file):
                        raise _damaged(self.name)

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

    def _read_folder(self) -> Iterator[Picture]:
        display = Display()
        for index, path in enumerate(self._files):
            with open_container(str(path), self._gpu) as container:
                first = next(self._show(container, str(path), self._decode(container, str(path)), display))
            assert isinstance(first, Picture)
            yield Picture(first.frame, index, 1, 1 / self.rate, Fraction(1), path.stem)

    def _show(
        self, container: InputContainer, name: str, decoded: Iterator[av.VideoFrame | Sound], display: Display
    ) -> Iterator[Picture | Sound]:
        stream = video_stream(container, name)
        time_base, aspect = Fraction(stream.time_base or 1 / self.rate), Fraction(stream.sample_aspect_ratio or 1)
        tick = max(round(1 / (self.rate * time_base)), 1)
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
            check_size(name, item.width, item.height)
            times.append(last := (next_pts(item.pts, last, tick), item.duration or tick))
            yield from pictures(display.push(item))
        yield from pictures(display.flush())

    def _decode(
        self, container: InputContainer, name: str, with_sound: bool = False, start: float = 0
    ) -> Iterator[av.VideoFrame | Sound]:
        stream = video_stream(container, name)
        stream.codec_context.thread_type = "SLICE" if self.live else "AUTO"  # Frame threads add delay.
        if not self.live:
            stream.codec_context.options = {**stream.codec_context.options, "err_detect": "crccheck+explode"}
        # A recording of a broadcast starts anywhere, and a player shows it from its first key frame.
        started, has_frames = container.format.name != "mpegts", False
        first_time = start + (container.start_time or 0) / av.time_base
        tally = Tally(container, stream)
        with reading(name):
            if start:
                container.seek(int(first_time * av.time_base))
            for packet in self._packets(container, stream, tally):
                if packet.stream.index != stream.index:
                    if with_sound and packet.size:
                        yield Sound(packet.stream.index, packet)
                elif started := started or packet.is_keyframe:
                    for frame in self._frames_of(stream, packet, name):
                        has_frames = True
                        if not start or frame.pts is None or frame.time >= first_time:
                            yield frame
        if not has_frames:
            raise InputError(f"{name} holds no frame that can be decoded. Copy or download it again.")
        if not start and (shortfall := tally.shortfall()):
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
                yield Timed(packet, index, packet.dts * unit, shown * unit + duration, is_video and packet.is_keyframe)

        may_leap = self.live or has_flag(container, Flags.ts_discont)
        for packet, shift in Timeline[av.Packet](may_leap).repair(timed()):
            if shift and packet.time_base:
                ticks = round(shift / packet.time_base)
                packet.pts, packet.dts = (None if time is None else time + ticks for time in (packet.pts, packet.dts))
            yield packet

    def _frames_of(self, stream: av.VideoStream, packet: av.Packet, name: str) -> list[av.VideoFrame]:
        try:
            frames = stream.decode(packet)
        except av.FFmpegError as error:
            if self.live:  # A stream is joined between key frames, and loses packets.
                return []
            if isinstance(error, av.InvalidDataError):
                raise _damaged(name) from None
            raise
        if not self.live and (packet.is_corrupt or any(frame.is_corrupt for frame in frames)):
            raise _damaged(name)
        return frames


def _frame_files(folder: Path) -> list[Path]:
    files = files_of(folder)
    if not files:
        raise InputError(f"There are no images in {folder}. Check the path.")
    if odd := next((path for path in files if not path.is_file()), None):  # Opening a pipe would wait for ever.
        raise InputError(f"{odd} is not a plain file, or is a broken link. Replace or remove it.")
    return files


def _damaged(name: str) -> InputError:
    return InputError(f"{name} is truncated or damaged. Copy it again, or repair it by transcoding with FFmpeg.")
