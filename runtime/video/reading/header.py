"""What is known of an input once its first picture has been read."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import av

from ..picture import Picture
from .excerpt import Excerpt
from .sound_forms import Form


@dataclass(frozen=True)
class Header:
    """What an output must know before it opens. The `audio` streams may be used only while their input is open.

    `origin` is the input's time, in seconds, that becomes zero. `sound_forms` has the forms that each audio stream
    takes, or is None if they cannot be known. `notes` and `damaged_frames` are asked once the input has ended.
    """

    name: str
    live: bool
    rate: Fraction
    has_pauses: bool  # Its frames may come at uneven steps.
    frames: int | None
    audio: list[av.AudioStream]
    sound_forms: dict[int, set[Form]] | None
    first: Picture
    origin: Fraction
    excerpt: Excerpt | None
    notes: Callable[[], list[str]]
    damaged_frames: Callable[[], int]
