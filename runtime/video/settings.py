"""The options that determine what an output shows and how it is stored."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, get_args

from ..errors import UsageError

Mode = Literal["overlay", "mask", "cutout", "blur", "replace", "motion", "boxes", "crop"]
Format = Literal["mp4", "webm", "mov", "png", "jsonl"]

MODES, FORMATS = get_args(Mode), get_args(Format)
VIDEO_FORMATS = ("mp4", "webm", "mov")
MAP_MODES = ("mask", "motion")  # These modes write the network's map itself, as a grey image.

DEFAULT_FPS = 25  # This is the frame rate of an input that declares none.
DEFAULT_ASPECT = "9:16"
WIDEST_ASPECT = 20
WEAKEST_BLUR, STRONGEST_BLUR = 0.1, 10
LOWEST_FPS, HIGHEST_FPS = 0.01, 1000

_NUMBER = r"[0-9]{1,9}(?:\.[0-9]{1,9})?"


@dataclass(frozen=True)
class Settings:
    """What to make of each input. These are also options of `mam-run`.

    Args:
        mode: What the output shows. By default overlay, but `mam-run` chooses boxes for jsonl and for `-o -`.
        format: The output's file format. By default the output's suffix decides, or else the mode.
        background: For the mode replace: an image, a video, or a colour such as white or #00b140. By default green.
        fps: Read a folder of images as a video at this frame rate. Without it they are separate photos, unless the
            format is a video's, which implies 25.
        hardware: Use the GPU's video codecs when the engine is on a GPU.
        raw: Use the network's map without refinement. The modes boxes and motion never refine it.
        blur: For the mode blur: the strength, from 0.1 to 10. By default 1.
        aspect: For the mode crop: the output's shape, as WIDTH:HEIGHT. By default 9:16.
        start: Begin this many seconds into each input.
        duration: Process no more than this many seconds of each input.
    """

    mode: Mode = "overlay"
    format: Format | None = None
    background: str | None = None
    fps: float | None = None
    hardware: bool = True
    raw: bool = False
    blur: float | None = None
    aspect: str | None = None
    start: float | None = None
    duration: float | None = None

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise UsageError(f"There is no mode {self.mode!r}. Choose from {', '.join(MODES)}.")
        if self.format not in (None, *FORMATS):
            raise UsageError(f"There is no format {self.format!r}. Choose from {', '.join(FORMATS)}, or end -o with /.")
        if self.format and (self.mode == "boxes") != (self.format == "jsonl"):
            raise UsageError("Boxes are written as jsonl, and nothing else is. Change the mode or the format.")
        if self.mode == "cutout" and self.format == "mp4":
            raise UsageError("MP4 cannot hold a cut-out's alpha. Choose webm, mov or png.")
        for option, mode in {"background": "replace", "blur": "blur", "aspect": "crop"}.items():
            if getattr(self, option) is not None and self.mode != mode:
                raise UsageError(f"--{option} is for --mode {mode}. Add that, or leave it out.")
        if self.fps is not None and not LOWEST_FPS <= self.fps <= HIGHEST_FPS:
            raise UsageError(f"--fps is {self.fps}. Give {LOWEST_FPS} to {HIGHEST_FPS}.")
        if self.blur is not None and not WEAKEST_BLUR <= self.blur <= STRONGEST_BLUR:
            raise UsageError(f"--blur is {self.blur}. Give a strength from {WEAKEST_BLUR} to {STRONGEST_BLUR}.")
        if self.aspect is not None:
            parse_aspect(self.aspect)
        if self.start is not None and not 0 <= self.start < math.inf:
            raise UsageError(f"--start is {self.start}. Give 0 or more seconds.")
        if self.duration is not None and not 0 < self.duration < math.inf:
            raise UsageError(f"--duration is {self.duration}. Give more than 0 seconds.")

    @property
    def keeps_audio(self) -> bool:
        return self.format not in ("png", "jsonl")

    @property
    def video_fps(self) -> float | None:
        """The frame rate at which a folder's images are read as a video, or None if they are separate photos."""
        return self.fps or (DEFAULT_FPS if self.format in VIDEO_FORMATS else None)

    @property
    def aspect_ratio(self) -> Fraction:
        """A crop's width over its height."""
        return parse_aspect(self.aspect or DEFAULT_ASPECT)

    def format_for(self, is_image: bool) -> Format:
        """Return the output's format for an input that is a still image if `is_image`, and otherwise a video."""
        if self.format:
            return self.format
        if self.mode == "boxes":
            return "jsonl"
        if is_image:
            return "png"
        return "webm" if self.mode == "cutout" else "mp4"


def mode_for(format: str | None) -> Mode:
    """Return the default mode for an output of this format or suffix."""
    return "boxes" if format == "jsonl" else "overlay"


def parse_aspect(text: str) -> Fraction:
    """Return the width divided by the height, from a text such as 9:16 or 2.39:1."""
    sides = re.fullmatch(f"({_NUMBER}):({_NUMBER})", text) if isinstance(text, str) else None
    if not sides or not all(map(Fraction, sides.groups())):
        raise UsageError(f"--aspect is {text!r}. Give WIDTH:HEIGHT, both above zero, such as 9:16, 1:1 or 2.39:1.")
    ratio = Fraction(sides[1]) / Fraction(sides[2])
    if max(ratio, 1 / ratio) > WIDEST_ASPECT:
        raise UsageError(f"--aspect {text} is too thin. Give one from 1:{WIDEST_ASPECT} to {WIDEST_ASPECT}:1.")
    return ratio
