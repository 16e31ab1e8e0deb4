"""Between the network and the output: pictures wait while the camera looks ahead, and leave cropped."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fractions import Fraction

from ..picture import Picture
from ..reading.header import Header
from ..reading.sound import Sound
from ..settings import Settings
from ..stages import Mapped
from .camera import Camera
from .window import CropWindow

LOOK_AHEAD, LIVE_LOOK_AHEAD = 2.0, 0.3  # Seconds.
MOST_HELD_BYTES = 2**28  # 86 frames of 1080p video, or 21 of 4K.
MOST_HELD_FRAMES = 240


class _Shot:
    """The pictures of one shot that have been seen and are not cropped yet."""

    def __init__(self, window: CropWindow, first: Picture, look_ahead: float, rate: Fraction) -> None:
        self.window = window
        frame_bytes = sum(plane.buffer_size for plane in first.frame.planes)
        self._most_held = min(MOST_HELD_BYTES // frame_bytes, MOST_HELD_FRAMES)
        self._look_ahead = look_ahead if window.travel > 1 else 0
        self._camera = Camera(window, min(look_ahead, float(self._most_held / rate)))
        self._held: deque[Mapped] = deque()

    def add(self, mapped: Mapped) -> Iterator[Mapped]:
        picture, held = mapped.picture, self._held
        self._camera.see(mapped.saliency, picture.seconds, float(picture.duration * picture.time_base))
        held.append(mapped)
        while held and (len(held) > self._most_held or picture.seconds - held[0].picture.seconds >= self._look_ahead):
            yield self._crop_oldest()

    def end(self) -> Iterator[Mapped]:
        while self._held:
            yield self._crop_oldest()

    def _crop_oldest(self) -> Mapped:
        mapped = self._held.popleft()
        offset = self._camera.offset(mapped.picture.seconds)
        return replace(mapped, picture=self.window.cut_out(mapped.picture, offset))


def window_for(picture: Picture, settings: Settings) -> CropWindow:
    """A video's sides are even, since many players take no others."""
    return CropWindow.in_picture(picture, settings.aspect_ratio, 1 if settings.format == "png" else 2)


def reframed(results: Iterable[Mapped | Sound], settings: Settings, header: Header) -> Iterator[Mapped | Sound]:
    """Sound does not wait. If `results` fail, the pictures that were held still come first."""
    look_ahead = LIVE_LOOK_AHEAD if header.live else LOOK_AHEAD
    shot: _Shot | None = None
    try:
        for result in results:
            if isinstance(result, Sound):
                yield result
                continue
            window = window_for(result.picture, settings)
            if not shot or result.after_cut or window != shot.window:
                yield from shot.end() if shot else ()
                shot = _Shot(window, result.picture, look_ahead, header.rate)
            yield from shot.add(result)
    except Exception:
        yield from shot.end() if shot else ()
        raise
    yield from shot.end() if shot else ()
