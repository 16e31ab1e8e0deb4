"""Where pictures and their maps go: PNG files or JSON Lines. Video files are in `video_sink`."""

import json
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np

from ..errors import InputError
from ..images import resize
from .picture import RGB, Picture, planes
from .render import Renderer
from .settings import Settings

BOXES_FORMAT = 1
SMALLEST_BOX = 1e-4  # Of the frame's area.


class Sink:
    def audio(self, packet: object) -> None:
        """Called from the reading thread."""

    def write(self, picture: Picture, saliency: np.ndarray) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """Complete the output."""

    def abandon(self) -> None:
        """Let go of the output, in whatever state. Called last, also after `finish`."""


class PngSink(Sink):
    """One file, or a folder with a file for each frame. Frames from a folder keep their names."""

    def __init__(self, path: Path, settings: Settings, folder: bool) -> None:
        self._path, self._folder, self._count = path, folder, 0
        self._render = Renderer(settings, "gbrp", RGB)
        if folder:
            path.mkdir()

    def write(self, picture: Picture, saliency: np.ndarray) -> None:
        first, *others = planes(self._render(picture, saliency))
        image = cv2.merge([others[0], first, *others[1:]]) if others else first
        path = self._path / f"{picture.name or format(self._count, '06d')}.png" if self._folder else self._path
        try:
            with path.open("xb") as file:
                file.write(cv2.imencode(".png", image)[1].data)
        except FileExistsError as error:
            clash = (
                "Two frames share the name" if self._folder else "The input has more than one frame, and there is only"
            )
            raise InputError(f"{clash} {path.name}. Rename one, or give -o DIR/ for a folder of frames.") from error
        self._count += 1


class BoxSink(Sink):
    """A line for each frame, with a box around each connected region above one half, largest first."""

    def __init__(self, path: Path) -> None:
        self._file, self._count = path.open("w", encoding="utf-8"), 0

    def write(self, picture: Picture, saliency: np.ndarray) -> None:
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
            "frame": self._count,
            "time": round(picture.seconds, 6),
            "width": width,
            "height": height,
        }
        print(json.dumps(line | {"boxes": sorted(boxes, key=lambda box: -box["area"])}), file=self._file)
        self._count += 1

    def finish(self) -> None:
        self._file.close()

    def abandon(self) -> None:
        with suppress(OSError):
            self._file.close()
