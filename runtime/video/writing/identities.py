"""Giving each box the number of the object that it is around, from frame to frame."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

MEMORY = 1.0  # Seconds for which an object that is not seen keeps its number.
# An object is looked for within its own size of where it should be, and further by what it may have covered since.
# That is in frame diagonals a second, over at most LONGEST_DASH seconds. Less is allowed once its speed is known.
TOP_SPEED, TOP_CHANGE_OF_SPEED, LONGEST_DASH = 6.0, 2.0, 0.08
RESIZING_COST = 0.5  # Of a box's side growing or shrinking e times, where a miss by the object's own size costs 1.
MOST_RESIZING = 3.0  # Times, of the side, for a box that does not touch where the object should be.
STOPPING_COST = 0.1  # Of being found where it was last seen, and not on its course.
ABSENCE_COST = 1.0  # For each second that an object has not been seen.
YOUTH_COST = 0.3  # For the newest of objects, next to the oldest. So a part that split off and joins again gives way.
SMALLEST_COMPANION = 0.25  # Of an object's area. Anything smaller that merges with it is taken for a part of it.


class _Sighting(NamedTuple):
    """In pixels and seconds."""

    centre: np.ndarray
    size: np.ndarray
    seconds: float


@dataclass
class _Object:
    number: int
    first_seen: float
    last: _Sighting
    last_alone: _Sighting  # In a box that it did not share.
    velocity: np.ndarray | None = None

    def expected(self, seconds: float) -> _Sighting:
        centre, size, then = self.last_alone
        return _Sighting(centre if self.velocity is None else centre + self.velocity * (seconds - then), size, seconds)

    def move_to(self, now: _Sighting) -> None:
        before, self.last_alone = self.last_alone, now
        if now.seconds > before.seconds:
            # A box that grows on one side moves its centre, though the object may stand still.
            shift = now.centre - before.centre
            shift = np.sign(shift) * np.maximum(np.abs(shift) - np.abs(now.size - before.size) / 2, 0)
            velocity = shift / (now.seconds - before.seconds)
            self.velocity = velocity if self.velocity is None else (self.velocity + velocity) / 2


class Identities:
    """Numbers start at 1, and none is given to a second object."""

    def __init__(self) -> None:
        self._numbers = count(1)
        self._objects: list[_Object] = []
        self._before = -np.inf  # The time of the frame before.

    def forget(self) -> None:
        """At a cut."""
        self._objects = []

    def of(self, boxes: Sequence[Sequence[int]], seconds: float, diagonal: float) -> list[int]:
        """For the next frame's boxes, each as x, y, width and height. `diagonal` is the frame's, in pixels."""
        # What was in the frame before is remembered, however long that frame was shown.
        self._objects = [each for each in self._objects if each.last.seconds >= min(seconds - MEMORY, self._before)]
        self._before = seconds
        sightings = [_Sighting(np.array([x + w / 2, y + h / 2]), np.array([w, h]), seconds) for x, y, w, h in boxes]
        matches = self._match(sightings, diagonal) if self._objects and boxes else {}
        matched = {each.number for each in matches.values()}
        hidden_at, hidden_sizes = _stacked(
            [each.expected(seconds) for each in self._objects if each.number not in matched]
        )
        hidden_areas = hidden_sizes.prod(1)
        for index, now in enumerate(sightings):
            if index not in matches:
                matches[index] = _Object(next(self._numbers), seconds, now, now)
                self._objects.append(matches[index])
                continue
            found = matches[index]
            found.last = now
            # Two objects that cross share a box. Each is taken to keep its course, and is found there when they part.
            companions = hidden_at[hidden_areas >= SMALLEST_COMPANION * found.last_alone.size.prod()]
            if not (np.abs(companions - now.centre) <= now.size / 2).all(1).any():
                found.move_to(now)
        return [matches[index].number for index in range(len(boxes))]

    def _match(self, sightings: list[_Sighting], diagonal: float) -> dict[int, _Object]:
        """The known object for each sighting's index. The likeliest pairs are made first."""
        known, seconds = self._objects, sightings[0].seconds
        absences = np.array([[seconds - each.last.seconds] for each in known])
        ages = np.array([[seconds - each.first_seen] for each in known])
        speeds = np.array([[TOP_SPEED if each.velocity is None else TOP_CHANGE_OF_SPEED] for each in known])
        dashes = speeds * diagonal * np.minimum(absences, LONGEST_DASH)
        on_course = _costs([each.expected(seconds) for each in known], sightings, dashes)
        in_place = _costs([each.last for each in known], sightings, dashes) + STOPPING_COST
        costs = np.minimum(on_course, in_place) + ABSENCE_COST * absences + YOUTH_COST * (1 - ages / (ages.max() or 1))
        is_possible = np.isfinite(costs)
        matches: dict[int, _Object] = {}
        taken: set[int] = set()
        for which, index in np.argwhere(is_possible)[costs[is_possible].argsort(kind="stable")].tolist():
            if which not in taken and index not in matches:
                matches[index] = known[which]
                taken.add(which)
        return matches


def _stacked(sightings: list[_Sighting]) -> np.ndarray:
    """(2, N, 2): the centres and the sizes."""
    return np.array([each[:2] for each in sightings], np.float32).reshape(-1, 2, 2).transpose(1, 0, 2)


def _costs(wanted: list[_Sighting], seen: list[_Sighting], dashes: np.ndarray) -> np.ndarray:
    """(wanted, seen): how unlike each pair is, and infinity if it cannot be one object."""
    (wanted_x, wanted_y), (wanted_w, wanted_h) = _stacked(wanted).transpose(0, 2, 1)[..., None]
    (x, y), (w, h) = _stacked(seen).transpose(0, 2, 1)
    across, down = np.abs(x - wanted_x), np.abs(y - wanted_y)
    side, wanted_side = np.sqrt(w * h), np.sqrt(wanted_w * wanted_h)
    distance, resizing = np.sqrt(across**2 + down**2), np.abs(np.log(side) - np.log(wanted_side))
    touches = (2 * across < w + wanted_w) & (2 * down < h + wanted_h)
    is_in_reach = (distance < wanted_side + dashes) & (resizing < np.log(MOST_RESIZING))
    return np.where(touches | is_in_reach, distance / np.maximum(side, wanted_side) + RESIZING_COST * resizing, np.inf)
