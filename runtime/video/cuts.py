"""Confirming scene cuts, for the outputs in which a needless one shows: a crop jumps, and boxes lose identity."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ..images import resize
from .fast_motion import is_only_motion
from .reading.sound import Sound
from .stages import Mapped

LEAST_OVERLAP = 0.15  # Of the two maps, as intersection over union.

_SIDE = 288


def with_cuts_confirmed(results: Iterable[Mapped | Sound]) -> Iterator[Mapped | Sound]:
    """It is no cut if motion explains the change and the subject is still in its place."""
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
    return is_only_motion(before.picture.for_network(_SIDE), after.picture.for_network(_SIDE))
