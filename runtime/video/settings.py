"""What to make of each video."""

from dataclasses import dataclass
from typing import Literal, get_args

from ..errors import InputError

Mode = Literal["overlay", "mask", "cutout", "blur", "replace", "motion", "boxes"]
Format = Literal["mp4", "webm", "mov", "png", "jsonl"]

MODES, FORMATS = get_args(Mode), get_args(Format)
MAP_MODES = ("mask", "motion")


@dataclass(frozen=True)
class Settings:
    """The options of `mam-run` that shape an output. Without a `format`, the output's suffix or the mode decides."""

    mode: Mode = "overlay"
    format: Format | None = None
    background: str | None = None  # For `replace`: an image or video file, or a colour such as white or #00b140.
    fps: float | None = None  # Of a folder of frames.
    hardware: bool = True  # Use the GPU's codecs when the engine is on one.

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise InputError(f"There is no mode {self.mode!r}. Choose from {', '.join(MODES)}.")
        if self.format not in (None, *FORMATS):
            raise InputError(f"There is no format {self.format!r}. Choose from {', '.join(FORMATS)}, or end -o with /.")
        if self.format and (self.mode == "boxes") != (self.format == "jsonl"):
            raise InputError("Boxes are written as jsonl, and nothing else is. Change the mode or the format.")
        if self.mode == "cutout" and self.format == "mp4":
            raise InputError("MP4 cannot hold a cut-out's alpha. Choose webm, mov or png.")
        if self.background is not None and self.mode != "replace":
            raise InputError("--background is for --mode replace. Add that, or leave it out.")
        if self.fps is not None and not 0.01 <= self.fps <= 1000:
            raise InputError(f"--fps is {self.fps}. Give 0.01 to 1000.")

    @property
    def keeps_audio(self) -> bool:
        return self.format not in ("png", "jsonl")

    def format_for(self, is_image: bool) -> Format:
        if self.format or self.mode == "boxes":
            return self.format or "jsonl"
        return "png" if is_image else "webm" if self.mode == "cutout" else "mp4"
