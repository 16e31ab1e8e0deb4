"""Where pictures and their maps go. PNG files are here, video files in `video_sink`, and JSON Lines in `boxes`."""

import os
import time
from pathlib import Path
from typing import IO

import cv2

from ...errors import InputError
from ...files import flush
from ..picture import RGB, planes
from ..reading.sound import Sound
from ..settings import Settings
from ..stages import Mapped
from .painter import Painter

FLUSH_SECONDS = 2


class Sink:
    """An output that is being written, by one thread. `frames` counts the pictures in it."""

    def __init__(self) -> None:
        self.frames = 0

    def write(self, mapped: Mapped) -> None:
        self._write(mapped)
        self.frames += 1

    def _write(self, mapped: Mapped) -> None:
        raise NotImplementedError

    def write_sound(self, sound: Sound) -> None:
        """Only video files are given any."""

    def finish(self) -> None:
        """Complete the output."""

    def close(self) -> None:
        """Let go of the output, in whatever state. Called last, also after `finish`."""

    def notes(self) -> list[str]:
        """What was left out or changed, as sentences for the user."""
        return []


class RegularFlush:
    """Puts a recording on the disk every few seconds, so that a power cut takes no more than those."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._last = file, time.monotonic()

    def when_due(self) -> None:
        if time.monotonic() - self._last >= FLUSH_SECONDS:
            os.fsync(self._file.fileno())
            self._last = time.monotonic()


class PngSink(Sink):
    """One file, or a folder with a file for each frame. Frames from a folder keep their names."""

    def __init__(self, path: Path, settings: Settings, is_folder: bool, live: bool) -> None:
        super().__init__()
        self._path, self._is_folder, self._live = path, is_folder, live
        self._paint = Painter(settings, "gbrp", RGB)
        if is_folder:
            path.mkdir()

    def _write(self, mapped: Mapped) -> None:
        first, *others = planes(self._paint(mapped))
        image = cv2.merge([others[0], first, *others[1:]]) if others else first
        name = mapped.picture.name or f"{self.frames:06d}"
        path = self._path / f"{name}.png" if self._is_folder else self._path
        content = cv2.imencode(".png", image)[1].data
        try:
            with path.open("xb") as file:
                file.write(content)
        except FileExistsError as error:
            if self._is_folder:
                raise InputError(f"Two frames share the name {path.stem}. Rename one.") from error
            raise InputError(
                "The input has more than one frame. Give --format png and -o DIR/ for a folder of frames."
            ) from error
        except OSError:
            path.unlink(missing_ok=True)  # A recording must not end in half a picture.
            raise

    def finish(self) -> None:
        if not self._is_folder:
            flush(self._path)
        elif not self._live and (count := sum(1 for _ in self._path.iterdir())) != self.frames:
            raise InputError(f"Another program left {count} of {self.frames} frames in {self._path}. Run again.")

    def close(self) -> None:
        self._paint.close()

    def notes(self) -> list[str]:
        return self._paint.notes()
