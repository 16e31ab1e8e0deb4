"""Marking where each shot of a video starts, so that no frame sees across a scene cut."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ..arrays import HostMemory
from ..scenes import CutFinder
from .picture import Picture


class ShotFrame(NamedTuple):
    """A picture, its pixels at the network's size, and whether it starts a shot other than the first."""

    picture: Picture
    pixels: np.ndarray
    after_cut: bool


def mark_cuts(pictures: Iterable[Picture], size: int) -> Iterator[ShotFrame]:
    cuts = CutFinder(HostMemory())
    for number, picture in enumerate(pictures):
        pixels = picture.for_network(size)
        yield ShotFrame(picture, pixels, cuts.comes_after_cut(pixels) or (picture.stands_alone and number > 0))
