"""The window's path through one shot.

Two steps make it. The plan is the sequence of places that has the least loss when moving costs something too, so it
stays put through jitter, dropouts and passers-by. Each step of the plan is then eased in and out around its time.
"""

from collections import deque
from dataclasses import dataclass, replace

import numpy as np

from .aim import Aim
from .window import CropWindow

TOLERANCE = 0.02  # A place that misses this much more than the best is as good.
PATIENCE = 1.0  # Seconds for which the window waits where it lost its subject.
PULL_TO_CENTRE = 0.2  # After that, the loss for each window length away from the centre.
# A window length of travel costs as much as this many seconds of showing nothing. Following a subject is cheap.
# Crossing the empty space to another costs more, so that the window leaves only for one that stays.
COST_OF_FOLLOWING, COST_OF_CROSSING = 0.06, 0.5
SMALLEST_MOVE = 0.08  # In window lengths. No pan starts for less, unless the frame has little room.
EASING = 1.2  # Seconds over which a step of the plan is spread. One longer than the window takes longer.
QUICKEST_EASING = 0.8  # The same, when there is no time to look ahead.
LONGEST_FRAME = 0.5  # Seconds. A frame that is shown for longer weighs no more.


@dataclass(frozen=True)
class _Seen:
    """For each place, the `costs` of the best plan that ends there at this time, and the `fares` from the first."""

    seconds: float
    costs: np.ndarray
    fares: np.ndarray


@dataclass(frozen=True)
class _Step:
    begins: float  # Seconds.
    ends: float
    pixels: float

    def pixels_left(self, seconds: float) -> float:
        """The curve has no speed and no acceleration at either end."""
        x = min(max((self.ends - seconds) / (self.ends - self.begins), 0), 1)
        return self.pixels * x**3 * (10 - 15 * x + 6 * x**2)


class Camera:
    """It `see`s each frame's map, and is asked for that frame's `offset` about `look_ahead` seconds later."""

    def __init__(self, window: CropWindow, look_ahead: float) -> None:
        self._aim, self._length = Aim(window), window.length
        self._gaps = np.diff(self._aim.places, prepend=0)
        self._smallest_move = min(SMALLEST_MOVE * window.length, window.travel / 4)
        self._easing = min(max(2 * look_ahead, QUICKEST_EASING), EASING)
        self._unplanned: deque[_Seen] = deque()
        self._newest: _Seen | None = None
        self._goal: float | None = None  # The offset that the steps so far lead to.
        self._steps: deque[_Step] = deque()  # Those that are not complete.
        self._now = self._subject_last_seen = -np.inf

    def see(self, saliency: np.ndarray, seconds: float, duration: float) -> None:
        missed, presence = self._aim.rate(saliency, int(self._newest.costs.argmin()) if self._newest else None)
        loss = np.maximum(missed - TOLERANCE, 0)
        if presence == 1:
            self._subject_last_seen = seconds
        elif seconds - self._subject_last_seen > PATIENCE:
            loss += (1 - presence) ** 2 * PULL_TO_CENTRE * self._aim.from_centre
        fares = np.cumsum(self._gaps * (COST_OF_FOLLOWING + COST_OF_CROSSING * missed**2))
        # A trace of the first frame's exact rating stays in the costs, so a shot opens on the best of equal places.
        before = _after_moving(self._newest.costs, fares) if self._newest else missed / 250
        costs = before + loss * min(duration, LONGEST_FRAME)
        self._newest = _Seen(seconds, costs - costs.min(), fares)
        self._unplanned.append(self._newest)

    def offset(self, seconds: float) -> float:
        """In pixels, for a frame that was seen. Times must not go back."""
        assert self._newest
        plan = self._plan_until(seconds + self._easing / 2)
        if self._goal is None:
            self._goal = self._aim.offsets[plan[0][1]]
            # The shot has opened. From now on, a plan that opened elsewhere has to pay for getting there.
            fares = self._newest.fares
            self._newest = replace(self._newest, costs=np.abs(fares - fares[self._newest.costs.argmin()]))
        for time, place in plan:
            self._head_for(self._aim.offsets[place], time)
        self._now = seconds
        while self._steps and self._steps[0].ends <= seconds:
            self._steps.popleft()
        return float(self._goal - sum(step.pixels_left(seconds) for step in self._steps))

    def _plan_until(self, seconds: float) -> list[tuple[float, int]]:
        """Settle the places up to this time, by tracing the best plan back from the newest frame."""
        if not self._unplanned or self._unplanned[0].seconds > seconds:
            return []
        later, plan = self._unplanned[-1], []
        place = int(later.costs.argmin())
        for seen in reversed(self._unplanned):
            # The fare is a little higher here, so that of two equal plans, the one that moves less is taken.
            place = int((seen.costs + 1.0001 * np.abs(later.fares - later.fares[place])).argmin())
            later = seen
            if seen.seconds <= seconds:
                plan.append((seen.seconds, place))
        for _ in plan:
            self._unplanned.popleft()
        return plan[::-1]

    def _head_for(self, offset: float, seconds: float) -> None:
        assert self._goal is not None
        pixels, last = offset - self._goal, self._steps[-1] if self._steps else None
        carries_on = last is not None and last.pixels * pixels > 0
        if not carries_on and abs(pixels) <= self._smallest_move:
            return
        easing = self._easing * max(abs(pixels) / self._length, 1) ** 0.5
        # A step that was seen too late begins now, since frames that are written cannot be changed.
        begins = max(seconds - easing / 2, self._now)
        ends = begins + easing
        if last:  # No step overtakes another, so the window never leaves the frame.
            begins, ends = max(begins, last.begins), max(ends, last.ends)
        self._steps.append(_Step(begins, ends, pixels))
        self._goal = offset


def _after_moving(costs: np.ndarray, fares: np.ndarray) -> np.ndarray:
    """The least cost of being at each place, having come from any other."""
    from_before = np.minimum.accumulate(costs - fares) + fares
    from_behind = np.minimum.accumulate((costs + fares)[::-1])[::-1] - fares
    return np.minimum(from_before, from_behind)
