"""Giving each box the number of the object that it is around, from frame to frame."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

MEMORY = 1.0  # Seconds for which an object that is not seen keeps its number.
# An object is looked for within its own size of where it should be, and further by what it may have covered since.
# That is in frame diagonals a second, over at most LONGEST_DASH seconds. Less is allowed once its speed is known.
TOP_SPEED, TOP_CHANGE_OF_SPEED, LONGEST_DASH = 6.0, 2.0, 0.08
RESIZING_COST = 0.5  # Of a box's side growing or shrinking e times, where a miss by the object's own size costs 1.
MOST_RESIZING = 3.0  # Times, of the side, for a box that does not touch where the object should be.
ABSENCE_COST = 1.0  # For each second that an object has not been seen.
SMALLEST_COMPANION = 0.25  # Of an object's area. Anything smaller that merges with it is taken for a part of it.


@dataclass
class _Object:
    """In pixels and seconds. `centre` and `size` are those of its box when it was last seen `alone`."""

    number: int
    centre: np.ndarray
    size: np.ndarray
    alone: float
    seen: float
    velocity: np.ndarray | None = None

    def expected(self, seconds: float) -> np.ndarray:
        return self.centre if self.velocity is None else self.centre + self.velocity * (seconds - self.alone)

    def move_to(self, centre: np.ndarray, size: np.ndarray, seconds: float) -> None:
        if seconds > self.alone:
            # A box that grows on one side moves its centre, though the object may stand still.
            shift = centre - self.centre
            shift = np.sign(shift) * np.maximum(np.abs(shift) - np.abs(size - self.size) / 2, 0)
            velocity = shift / (seconds - self.alone)
            self.velocity = velocity if self.velocity is None else (self.velocity + velocity) / 2
        self.centre, self.size, self.alone = centre, size, seconds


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
        self._objects = [each for each in self._objects if each.seen >= min(seconds - MEMORY, self._before)]
        self._before = seconds
        corners, sizes = np.array(boxes, float).reshape(-1, 2, 2).transpose(1, 0, 2)
        centres = corners + sizes / 2
        matches = self._match(centres, sizes, seconds, diagonal) if self._objects and boxes else {}
        matched = {each.number for each in matches.values()}
        unseen = [each for each in self._objects if each.number not in matched]
        hidden_at = np.array([each.expected(seconds) for each in unseen]).reshape(-1, 2)
        hidden_areas = np.array([each.size.prod() for each in unseen])
        numbers = []
        for index, (centre, size) in enumerate(zip(centres, sizes, strict=True)):
            if (found := matches.get(index)) is None:
                self._objects.append(found := _Object(next(self._numbers), centre, size, seconds, seconds))
            # Two objects that cross share a box. Each is taken to keep its course, and is found there when they part.
            is_inside = (np.abs(hidden_at - centre) <= size / 2).all(1)
            is_shared = (is_inside & (hidden_areas >= SMALLEST_COMPANION * found.size.prod())).any()
            if not is_shared:
                found.move_to(centre, size, seconds)
            found.seen = seconds
            numbers.append(found.number)
        return numbers

    def _match(self, centres: np.ndarray, sizes: np.ndarray, seconds: float, diagonal: float) -> dict[int, _Object]:
        """The known object for each box's index. The likeliest pairs are made first."""
        known = self._objects
        known_sizes = np.array([each.size for each in known])[:, None]
        absences = np.array([seconds - each.seen for each in known])[:, None]
        speeds = np.array([TOP_SPEED if each.velocity is None else TOP_CHANGE_OF_SPEED for each in known])[:, None]
        # From here on, arrays are (objects, boxes).
        apart = np.abs(np.array([each.expected(seconds) for each in known])[:, None] - centres)
        side, known_side = np.sqrt(sizes.prod(-1)), np.sqrt(known_sizes.prod(-1))
        distance, resizing = np.linalg.norm(apart, axis=-1), np.abs(np.log(side / known_side))
        touches = (apart < (sizes + known_sizes) / 2).all(-1)
        reach = known_side + speeds * diagonal * np.minimum(absences, LONGEST_DASH)
        is_possible = touches | ((distance < reach) & (resizing < np.log(MOST_RESIZING)))
        costs = distance / np.maximum(side, known_side) + RESIZING_COST * resizing + ABSENCE_COST * absences
        matches: dict[int, _Object] = {}
        taken: set[int] = set()
        for which, box in np.argwhere(is_possible)[costs[is_possible].argsort(kind="stable")].tolist():
            if which not in taken and box not in matches:
                matches[box] = known[which]
                taken.add(which)
        return matches
