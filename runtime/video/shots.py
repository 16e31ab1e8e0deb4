"""Running an engine on one shot at a time, so that no frame sees across a scene cut."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ..arrays import HostMemory
from ..scenes import Look, looks
from .picture import Picture


class ShotFrame(NamedTuple):
    """A picture, its pixels at the network's size, and the number of its shot."""

    picture: Picture
    pixels: np.ndarray
    shot: int


def number_shots(pictures: Iterable[Picture], size: int) -> Iterator[ShotFrame]:
    shot = 0
    before: Look | None = None
    for picture in pictures:
        pixels = picture.for_network(size)
        (look,) = looks(pixels[None], HostMemory())
        shot += picture.stands_alone or (before is not None and before.differs_from(look))
        before = look
        yield ShotFrame(picture, pixels, shot)


def shot_by_shot(
    frames: Iterable[ShotFrame], stream: Callable[[Iterator[np.ndarray]], Iterator[np.ndarray]]
) -> Iterator[np.ndarray]:
    """`stream` gets each shot as a video of its own."""
    for _, shot in groupby(frames, lambda frame: frame.shot):
        yield from stream(frame.pixels for frame in shot)
