"""A line of JSON for each frame, with a box around each connected region above one half, largest first."""

import json
import os
from contextlib import suppress
from fractions import Fraction
from math import hypot
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from ...files import print_now
from ...resizing import to_frame_size
from ..stages import Mapped
from .identities import Identities
from .sinks import RegularFlush, Sink

BOXES_FORMAT = 1
SMALLEST_BOX = 1e-4  # Of the frame's area.

_PLACE = ("x", "y", "width", "height")


def find_boxes(saliency: np.ndarray, height: int, width: int) -> list[dict[str, Any]]:
    full = to_frame_size(saliency, (height, width))
    _, regions, stats, _ = cv2.connectedComponentsWithStats((full > 0.5).view(np.uint8))
    boxes = []
    for region, (x, y, w, h, area) in enumerate(stats.tolist()):
        if region and area >= SMALLEST_BOX * width * height:
            box = np.s_[y : y + h, x : x + w]
            score = round(float(full[box][regions[box] == region].mean()), 4)
            boxes.append({"x": x, "y": y, "width": w, "height": h, "area": area, "score": score})
    return sorted(boxes, key=lambda box: -box["area"])


class BoxPrinter(Sink):
    """Writes to standard output. `origin` is the input's time, in seconds, that becomes zero."""

    def __init__(self, origin: Fraction) -> None:
        super().__init__()
        self._origin, self._identities = origin, Identities()

    def _write(self, mapped: Mapped) -> None:
        picture = mapped.picture
        width, height = picture.frame.width, picture.frame.height
        boxes = find_boxes(mapped.saliency, height, width)
        if mapped.after_cut:
            self._identities.forget()
        places = [[box[key] for key in _PLACE] for box in boxes]
        numbers = self._identities.of(places, picture.seconds, hypot(width, height))
        line = {
            "version": BOXES_FORMAT,
            "frame": self.frames,
            "time": round(float(picture.pts * picture.time_base - self._origin), 6),
            "width": width,
            "height": height,
            "cut": mapped.after_cut,
            "boxes": [box | {"id": number} for box, number in zip(boxes, numbers, strict=True)],
        }
        self._append(json.dumps(line))

    def _append(self, line: str) -> None:
        print_now(line)


class BoxSink(BoxPrinter):
    """Writes to a file."""

    def __init__(self, path: Path, live: bool, origin: Fraction) -> None:
        super().__init__(origin)
        self._file = path.open("xb", buffering=0)
        self._flush = RegularFlush(self._file) if live else None

    def _append(self, line: str) -> None:
        """The whole line, or if the disk is full, none of it."""
        start, rest = self._file.tell(), f"{line}\n".encode()
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError:
            self._file.truncate(start)
            raise
        if self._flush:
            self._flush.when_due()

    def finish(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()
