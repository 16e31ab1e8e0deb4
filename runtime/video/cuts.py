"""A second look at scene cuts, for the outputs in which a needless one shows: a crop jumps, and boxes lose identity.

For the network a needless cut costs little, so its test also takes some fast pans for cuts.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import cv2
import numpy as np

from ..images import resize
from .reading.sound import Sound
from .stages import Mapped

# In DAVIS train, frames of different videos differ in at least 0.3 of their colours, and those of a fast pan in at
# most 0.18.
MOST_CHANGE_OF_COLOURS = 0.2
LEAST_OVERLAP = 0.15  # Of the two maps, as intersection over union.

_SIDE = 96


def with_cuts_confirmed(results: Iterable[Mapped | Sound]) -> Iterator[Mapped | Sound]:
    """It is no cut if the colours are much the same and the subject is still in its place."""
    before: Mapped | None = None
    for result in results:
        if isinstance(result, Mapped):
            if result.after_cut and before and not result.picture.stands_alone and _goes_on(before, result):
                result = replace(result, after_cut=False)
            before = result
        yield result


def _goes_on(before: Mapped, after: Mapped) -> bool:
    first, second = (resize(mapped.saliency, _SIDE, _SIDE) for mapped in (before, after))
    first, second = first > 0.5, second > 0.5
    if (first & second).sum() <= LEAST_OVERLAP * (first | second).sum():
        return False
    return 1 - np.minimum(_colours(before), _colours(after)).sum() < MOST_CHANGE_OF_COLOURS


def _colours(mapped: Mapped) -> np.ndarray:
    """The share of the picture that has each of 512 colours."""
    return cv2.calcHist([mapped.picture.for_network(_SIDE)], [0, 1, 2], None, [8] * 3, [0, 256] * 3) / _SIDE**2
