"""Reading a video file, an image, a folder of frames, a camera or a stream."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
from av.container import InputContainer

from ..errors import InputError
from ..images import IMAGE_SUFFIXES, list_images
from .codecs import cuda_decoder
from .discovery import camera_of, display_name, is_local
from .display import Display
from .picture import Picture
from .truncation import is_truncated

MAX_SIDE = 8192
TIMEOUT = 15.0  # Seconds without data after which a camera or stream counts as lost.
FRAME_RATE = 25  # Of inputs that state none.


class Source:
    """`frames` and `seconds` are the header's word, good for a progress bar only. `gpu` decodes there if it can."""

    def __init__(self, source: str, fps: float | None = None, gpu: int | None = None) -> None:
        self.name, self._gpu = display_name(source), gpu
        self._files: list[Path] = []
        self._container: InputContainer | None = None
        self.audio: list[av.AudioStream] = []
        self.live, self.seconds, self.frames = False, None, None
        self.rate = Fraction(fps or FRAME_RATE).limit_denominator(1001)
        if is_local(source) and Path(source).is_dir():
            self._files = list_images(Path(source))
            if not self._files:
                raise InputError(f"There are no images in {source}. Check the path.")
            self.frames = len(self._files)
            return
        self._container = container = self._open(source)
        stream = _video_stream(container, self.name)
        self.audio = list(container.streams.audio)
        self.seconds = container.duration / av.time_base if container.duration and container.duration > 0 else None
        self.live = not is_local(source) and self.seconds is None
        self.rate = stream.guessed_rate if stream.guessed_rate and stream.guessed_rate <= 1000 else self.rate
        self.frames = stream.frames or (round(self.seconds * self.rate) if self.seconds else None)

    def __enter__(self) -> "Source":
        return self

    def __exit__(self, *_: object) -> None:
        if self._container:
            self._container.close()

    def _open(self, source: str) -> InputContainer:
        name, kind = display_name(source), None
        # The limit keeps FFmpeg from decoding a giant frame while it probes.
        options = {"max_pixels": str((MAX_SIDE + 64) ** 2)}
        if camera := camera_of(source):
            kind, source = {"darwin": ("avfoundation", camera), "win32": ("dshow", f"video={camera}")}.get(
                sys.platform, ("v4l2", f"/dev/video{camera}")
            )
        elif is_local(source):
            if not Path(source).exists():
                raise InputError(f"There is no file at {source}. Check the path.")
            options["pattern_type"] = "none"  # A % in an image's name is no pattern.
        local = kind is None and is_local(source)
        is_image = Path(source).suffix.lower() in IMAGE_SUFFIXES
        hardware = None if self._gpu is None or is_image else cuda_decoder(self._gpu)
        with _reading(name, "cannot be opened as a video or image"):
            container = av.open(
                f"file:{source}" if local else source,
                format=kind,
                options=options,
                timeout=None if local else TIMEOUT,
                metadata_errors="replace",
                hwaccel=hardware,
            )
        if local and is_truncated(Path(source), container):
            container.close()
            raise InputError(f"{name} is truncated. Copy or download it again.")
        return container

    def pictures(
        self, on_audio: Callable[[av.Packet], None] = lambda packet: None, start: float = 0
    ) -> Iterator[Picture]:
        """Every frame in order, from the key frame before `start` seconds. Audio packets go to `on_audio`."""
        if self._container is None:
            display = Display()
            for index, path in enumerate(self._files):
                with self._open(str(path)) as container:
                    frame = next(self._show(container, str(path), on_audio, display)).frame
                yield Picture(frame, index, 1, 1 / self.rate, Fraction(1), path.stem)
            return
        if start:
            with _reading(self.name):
                self._container.seek(int(start * av.time_base) + (self._container.start_time or 0))
        codec = _video_stream(self._container, self.name).codec_context.name
        yield from self._show(self._container, self.name, on_audio, Display(codec))

    def _show(
        self, container: InputContainer, name: str, on_audio: Callable[[av.Packet], None], display: Display
    ) -> Iterator[Picture]:
        stream = _video_stream(container, name)
        time_base, aspect = Fraction(stream.time_base or 1 / self.rate), Fraction(stream.sample_aspect_ratio or 1)
        tick = max(round(1 / (self.rate * time_base)), 1)
        times: deque[tuple[int, int]] = deque()
        last: tuple[int, int] | None = None

        def pictures(frames: Iterator[av.VideoFrame]) -> Iterator[Picture]:
            with _reading(name):
                for frame in frames:
                    yield Picture(frame, *times.popleft(), time_base, 1 / aspect if display.transposed else aspect)

        for frame in self._decode(container, stream, name):
            if isinstance(frame, av.Packet):
                on_audio(frame)
                continue
            _check_size(name, frame.width, frame.height)
            # Raw streams have no timestamps, and a few files repeat one.
            pts = frame.pts if frame.pts is not None else sum(last or (0,))
            if last and pts <= last[0]:
                pts = last[0] + (1 if last[0] - pts < tick else last[1])
            times.append(last := (pts, frame.duration or tick))
            yield from pictures(display.push(frame))
        yield from pictures(display.flush())
        if last is None:
            raise InputError(f"{name} holds no frame that can be decoded. Copy or download it again.")

    def _decode(
        self, container: InputContainer, stream: av.VideoStream, name: str
    ) -> Iterator[av.VideoFrame | av.Packet]:
        """Video frames and audio packets."""
        stream.codec_context.thread_type = "SLICE" if self.live else "AUTO"  # Frame threads add delay.
        if not self.live:
            stream.codec_context.options = {**stream.codec_context.options, "err_detect": "crccheck+explode"}
        damaged = InputError(f"{name} is truncated or damaged. Copy it again, or repair it by transcoding with FFmpeg.")
        # A recording of a broadcast starts anywhere, and a player shows it from its first key frame.
        started = container.format.name != "mpegts"
        with _reading(name):
            for packet in container.demux(stream, *self.audio):
                if packet.stream.index != stream.index:
                    yield from [packet] if packet.size else []
                    continue
                if not (started := started or packet.is_keyframe):
                    continue
                try:
                    frames = stream.decode(packet)
                except av.InvalidDataError as error:
                    if self.live:  # A stream is joined between key frames, and loses packets.
                        continue
                    raise damaged from error
                if not self.live and (packet.is_corrupt or any(frame.is_corrupt for frame in frames)):
                    raise damaged
                yield from frames


def _video_stream(container: InputContainer, name: str) -> av.VideoStream:
    streams = [stream for stream in container.streams.video if not stream.disposition & stream.disposition.attached_pic]
    if not streams:
        raise InputError(
            f"{name} has no video{', only audio' if container.streams.audio else ''}. Give a video or an image."
        )
    stream = best if (best := container.streams.best("video")) in streams else streams[0]
    assert isinstance(stream, av.VideoStream)
    if stream.codec_context is None:
        raise InputError(f"{name} has a video codec that this FFmpeg cannot decode. Transcode it to H.264.")
    _check_size(name, stream.codec_context.width, stream.codec_context.height)
    return stream


def _check_size(name: str, width: int, height: int) -> None:
    if max(width, height) > MAX_SIDE:
        raise InputError(f"{name} is {width}x{height}, past the limit of {MAX_SIDE} pixels a side. Scale it down.")


@contextmanager
def _reading(name: str, fault: str = "cannot be read to its end") -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        # Not chained: FFmpeg's error holds the URL with its password.
        raise InputError(
            f"{name} {fault} ({error.strerror}). Check that it is whole, reachable and at most "
            f"{MAX_SIDE} pixels a side."
        ) from None
