"""What to make of each video."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, get_args

from ..errors import UsageError

Mode = Literal["overlay", "mask", "cutout", "blur", "replace", "motion", "boxes", "crop"]
Format = Literal["mp4", "webm", "mov", "png", "jsonl"]

MODES, FORMATS = get_args(Mode), get_args(Format)
MAP_MODES = ("mask", "motion")

DEFAULT_ASPECT = "9:16"
WIDEST_ASPECT = 20
WEAKEST_BLUR, STRONGEST_BLUR = 0.1, 10

_NUMBER = r"[0-9]{1,9}(?:\.[0-9]{1,9})?"


@dataclass(frozen=True)
class Settings:
    """The options of `mam-run` that shape an output. Without a `format`, the output's suffix or the mode decides."""

    mode: Mode = "overlay"
    format: Format | None = None
    background: str | None = None  # For `replace`: an image or video file, or a colour such as white or #00b140.
    fps: float | None = None  # Of a folder of frames.
    hardware: bool = True  # Use the GPU's codecs when the engine is on one.
    raw: bool = False  # Use the network's own map, without refinement. Boxes and motion always do.
    blur: float | None = None  # For `blur`: the strength. None means 1.
    aspect: str | None = None  # For `crop`: width to height as a player shows them. None means 9:16.
    start: float | None = None  # Seconds into the input. None means its beginning.
    duration: float | None = None  # Seconds from `start`. None means all that is left.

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
        if self.fps is not None and not 0.01 <= self.fps <= 1000:
            raise UsageError(f"--fps is {self.fps}. Give 0.01 to 1000.")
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
    def aspect_ratio(self) -> Fraction:
        """A crop's width over its height."""
        return parse_aspect(self.aspect or DEFAULT_ASPECT)

    def format_for(self, is_image: bool) -> Format:
        if self.format or self.mode == "boxes":
            return self.format or "jsonl"
        return "png" if is_image else "webm" if self.mode == "cutout" else "mp4"


def mode_for(format: str | None) -> Mode:
    """The mode when none is given: the only one that fits this format or suffix, or else the default."""
    return "boxes" if format == "jsonl" else "overlay"


def parse_aspect(text: str) -> Fraction:
    """Width over height, from a text such as 9:16 or 2.39:1."""
    sides = re.fullmatch(f"({_NUMBER}):({_NUMBER})", text) if isinstance(text, str) else None
    if not sides or not all(map(Fraction, sides.groups())):
        raise UsageError(f"--aspect is {text!r}. Give WIDTH:HEIGHT, both above zero, such as 9:16, 1:1 or 2.39:1.")
    ratio = Fraction(sides[1]) / Fraction(sides[2])
    if max(ratio, 1 / ratio) > WIDEST_ASPECT:
        raise UsageError(f"--aspect {text} is too thin. Give one from 1:{WIDEST_ASPECT} to {WIDEST_ASPECT}:1.")
    return ratio
