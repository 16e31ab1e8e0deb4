"""The inputs that Pillow reads: a photo, an animation that FFmpeg cannot decode, and a folder of pictures."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from ...errors import InputError
from ...images import IMAGE_SUFFIXES, RAW_SUFFIXES
from ..picture import FULL, RGB, Picture, planes
from ..stills.opening import animation_format, head_of, is_heif
from ..stills.reader import facts_of, read_animation, read_still
from ..stills.sequences import is_sequence
from .discovery import left_out_of, not_a_plain_file
from .stamps import files_of

_MILLISECOND = Fraction(1, 1000)


def is_picture_file(path: Path) -> bool:
    """Whether Pillow reads it, and not FFmpeg. HEIF, AVIF and WebP count under any name, since FFmpeg misreads them."""
    try:
        head = head_of(path)
    except OSError:
        return False
    if is_heif(head) or head[4:12] in (b"ftypavif", b"ftypavis") or head[8:12] == b"WEBP":
        return True
    return path.suffix.lower() in IMAGE_SUFFIXES | RAW_SUFFIXES and not animation_format(path)


class PictureFiles:
    """`rate` is for pictures that state none. With `rate_was_given`, a folder of one size is a video in any case."""

    def __init__(self, path: Path, rate: Fraction, rate_was_given: bool) -> None:
        self._path, self.rate, self._rate_was_given = path, rate, rate_was_given
        self._files = _frame_files(path) if path.is_dir() else [path]
        self.is_animation = not path.is_dir() and bool(animation_format(path))
        self.frames = None if self.is_animation else len(self._files)
        self.notes = left_out_of(path) if path.is_dir() else []

    def read(self, start: float = 0) -> Iterator[Picture]:
        """A folder's pictures that end before `start` seconds are passed over, except the last."""
        if self.is_animation:
            time = 0
            for pixels, delay in read_animation(self._path):
                self.rate = self.rate if time else Fraction(1000, delay)
                yield Picture(
                    _as_frame(pixels), pts=time, duration=delay, time_base=_MILLISECOND, pixel_aspect=Fraction(1)
                )
                time += delay
            return
        is_folder = self._path.is_dir()
        unrelated = is_folder and not is_sequence(self._files, self._rate_was_given)
        skipped = min(int(start * self.rate), len(self._files) - 1)
        for index, path in enumerate(self._files[skipped:], skipped):
            if is_folder and animation_format(path):
                raise InputError(f"{path} is an animation, and no single frame. Move it away, or give -o DIR/.")
            frame, name = _as_frame(read_still(path)), path.stem if is_folder else ""
            if (pages := facts_of(path).pages) > 1:
                self.notes.append(f"{path} holds {pages} pictures, and only the first or main one is done.")
            yield Picture(
                frame,
                pts=index,
                duration=1,
                time_base=1 / self.rate,
                pixel_aspect=Fraction(1),
                name=name,
                stands_alone=unrelated,
            )


def _as_frame(pixels: np.ndarray) -> av.VideoFrame:
    frame = av.VideoFrame(pixels.shape[1], pixels.shape[0], "gbrp")
    frame.colorspace, frame.color_range = RGB, FULL
    for plane, channel in zip(planes(frame), (1, 2, 0), strict=True):
        plane[:] = pixels[..., channel]
    return frame


def _frame_files(folder: Path) -> list[Path]:
    files = files_of(folder)
    if not files:
        raise InputError(f"There are no images in {folder}. Check the path.")
    if odd := next((path for path in files if not path.is_file()), None):  # Opening a pipe would wait for ever.
        raise InputError(not_a_plain_file(odd))
    return files
