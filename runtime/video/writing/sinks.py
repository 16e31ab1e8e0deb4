"""Where pictures and their maps go: PNG files or JSON Lines. Video files are in `video_sink`."""

import json
import os
import time
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import IO

import cv2
import numpy as np

from ...errors import InputError
from ...files import flush
from ...images import resize
from ..picture import RGB, Picture, planes
from ..reading.sound import Sound
from ..settings import Settings
from .render import Renderer

FLUSH_SECONDS = 2
BOXES_FORMAT = 1
SMALLEST_BOX = 1e-4  # Of the frame's area.


class Sink:
    """An output that is being written, by one thread. `frames` counts the pictures in it."""

    def __init__(self) -> None:
        self.frames = 0

    def write(self, picture: Picture, saliency: np.ndarray) -> None:
        self._write(picture, saliency)
        self.frames += 1

    def _write(self, picture: Picture, saliency: np.ndarray) -> None:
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
        self._render = Renderer(settings, "gbrp", RGB)
        if is_folder:
            path.mkdir()

    def _write(self, picture: Picture, saliency: np.ndarray) -> None:
        first, *others = planes(self._render(picture, saliency))
        image = cv2.merge([others[0], first, *others[1:]]) if others else first
        path = self._path / f"{picture.name or format(self.frames, '06d')}.png" if self._is_folder else self._path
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
        self._render.backdrop.close()

    def notes(self) -> list[str]:
        return self._render.backdrop.notes


class BoxSink(Sink):
    """A line for each frame, with a box around each connected region above one half, largest first."""

    def __init__(self, path: Path, live: bool, origin: Fraction) -> None:
        super().__init__()
        self._origin = origin
        self._file = path.open("xb", buffering=0)
        self._flush = RegularFlush(self._file) if live else None

    def _write(self, picture: Picture, saliency: np.ndarray) -> None:
        width, height = picture.frame.width, picture.frame.height
        full = resize(saliency, height, width)
        _, regions, stats, _ = cv2.connectedComponentsWithStats((full > 0.5).view(np.uint8))
        boxes = []
        for region, (x, y, w, h, area) in enumerate(stats.tolist()):
            if region and area >= SMALLEST_BOX * width * height:
                box = np.s_[y : y + h, x : x + w]
                score = round(float(full[box][regions[box] == region].mean()), 4)
                boxes.append({"x": x, "y": y, "width": w, "height": h, "area": area, "score": score})
        line = {
            "version": BOXES_FORMAT,
            "frame": self.frames,
            "time": round(float(picture.pts * picture.time_base - self._origin), 6),
            "width": width,
            "height": height,
        }
        self._append(json.dumps(line | {"boxes": sorted(boxes, key=lambda box: -box["area"])}).encode() + b"\n")
        if self._flush:
            self._flush.when_due()

    def _append(self, line: bytes) -> None:
        """The whole line, or if the disk is full, none of it."""
        start = self._file.tell()
        try:
            while line:
                line = line[self._file.write(line) :]
        except OSError:
            self._file.truncate(start)
            raise

    def finish(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()
