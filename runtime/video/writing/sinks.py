"""The interface of every output, and the PNG output. Video files are in `video_sink`, and JSON Lines are in `boxes`."""

import os
import struct
import time
import zlib
from pathlib import Path
from typing import IO

import cv2

from ...errors import InputError
from ...files import flush
from ..frame import RGB, Frame, planes
from ..reading.audio import Audio
from ..reading.source import Header
from ..reading.tags import Tags
from ..settings import Settings
from ..stages import MappedFrame
from .rendering import Renderer

SYNC_INTERVAL = 2  # A live recording is synced to disk after this many seconds.
_PNG_HEADER_BYTES = 33  # A PNG file starts with a signature and an IHDR chunk of this total size.
_METRES_PER_INCH = 0.0254


class Sink:
    """An output that one thread is writing. `frames` counts the frames written so far."""

    def __init__(self) -> None:
        self.frames = 0

    def write(self, mapped: MappedFrame) -> None:
        self._write(mapped)
        self.frames += 1

    def _write(self, mapped: MappedFrame) -> None:
        raise NotImplementedError

    def write_audio(self, audio: Audio) -> None:
        """Write one audio packet. Only video files receive audio."""

    def finish(self) -> None:
        """Write whatever is still buffered, so that the output is complete."""

    def close(self) -> None:
        """Release the output's resources. Always call this last, whether or not `finish` was called."""

    def notes(self) -> list[str]:
        """Return sentences that tell the user what was left out or changed."""
        return []


def describe_lost_tags(header: Header, settings: Settings, kept: Tags) -> list[str]:
    """Return a warning for each of the input's tags that is not among the `kept` tags."""
    names = {"timecode": "timecode", "projection": "360-degree projection", "stereo": "stereo layout"}
    lost = [name for field, name in names.items() if getattr(header.tags, field) and not getattr(kept, field)]
    output = "a crop" if settings.mode == "crop" and settings.format != "png" else f"{settings.format} output"
    return [f"The {name} of {header.name} is left out, because {output} cannot keep it." for name in lost]


class PeriodicSync:
    """Syncs a live recording to disk every few seconds, which limits what a power cut can lose."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._last_sync = time.monotonic()

    def sync_if_due(self) -> None:
        if time.monotonic() - self._last_sync >= SYNC_INTERVAL:
            os.fsync(self._file.fileno())
            self._last_sync = time.monotonic()


class PngSink(Sink):
    """Writes one PNG file, or a folder with one for each frame. Frames that came from a folder keep their names."""

    def __init__(self, path: Path, settings: Settings, header: Header, is_folder: bool) -> None:
        super().__init__()
        self._path, self._is_folder, self._live = path, is_folder, header.live
        self._tag_notes = describe_lost_tags(header, settings, kept=Tags())
        if header.first.pixel_aspect != 1:
            self._tag_notes.append(f"{header.name} has non-square pixels, which png output shows as square.")
        self._renderer = Renderer(settings, header, "gbrp", RGB)
        if is_folder:
            path.mkdir()

    def _write(self, mapped: MappedFrame) -> None:
        channels = planes(self._renderer.render(mapped.frame, mapped.saliency))
        if len(channels) == 1:
            image = channels[0]
        else:
            green, blue, red, *alpha = channels
            image = cv2.merge([blue, green, red, *alpha])
        name = mapped.frame.name or f"{self.frames:06d}"
        path = self._path / f"{name}.png" if self._is_folder else self._path
        content = cv2.imencode(".png", image)[1].ravel().data
        try:
            with path.open("xb") as file:
                file.writelines([content[:_PNG_HEADER_BYTES], _dpi_chunk(mapped.frame), content[_PNG_HEADER_BYTES:]])
        except FileExistsError as error:
            if self._is_folder:
                raise InputError(f"Two frames share the name {path.stem}. Rename one.") from error
            raise InputError(
                "The input has more than one frame. Give --format png and -o DIR/ for a folder of frames."
            ) from error
        except OSError:
            path.unlink(missing_ok=True)  # A live recording is kept after an error, so remove the partial file.
            raise

    def finish(self) -> None:
        if not self._is_folder:
            flush(self._path)
        elif not self._live:  # Another program may take a live recording's frames away as they appear.
            count = sum(1 for _ in self._path.iterdir())
            if count != self.frames:
                raise InputError(f"Another program left {count} of {self.frames} frames in {self._path}. Run again.")

    def close(self) -> None:
        self._renderer.close()

    def notes(self) -> list[str]:
        return self._renderer.notes() + self._tag_notes


def _dpi_chunk(frame: Frame) -> bytes:
    """Return the PNG chunk that stores a frame's print resolution, or no bytes if the frame has none."""
    if not frame.dpi:
        return b""
    x, y = (round(dots / _METRES_PER_INCH) for dots in frame.dpi)
    chunk = struct.pack(">4s2IB", b"pHYs", x, y, 1)  # The last field says that the unit is the metre.
    return struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
