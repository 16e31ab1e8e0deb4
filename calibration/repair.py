"""Keeping the most sensitive layers in floating point until an INT8 graph passes the gate."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from runtime import Engine

from .gate import Gate, Verdict, disagreement
from .reporter import Reporter

PROBE_CLIPS = 3
MOST_KEPT = 0.75  # An engine with more of its layers in floating point would not be the INT8 that was asked for.

Groups = Sequence[list[str]]
EngineKeeping = Callable[[Collection[str]], Engine]


@dataclass(frozen=True)
class Repair:
    kept: list[str]
    verdict: Verdict


class Sensitivity:
    """How much INT8 harms each group of layers, on some of calibration's `clips`.

    Measuring that takes long, so it is done only when asked for, and once for all the graphs of an export.
    """

    def __init__(self, groups: Groups, engine_keeping: EngineKeeping, floating: Engine, clips: np.ndarray) -> None:
        self._groups, self._engine_keeping = groups, engine_keeping
        self._floating, self._clips = floating, clips[:PROBE_CLIPS]
        self._orders: dict[bool, Groups] = {}

    def worst_first(self, of_motion: bool, reporter: Reporter) -> Groups:
        def maps_of(engine: Engine) -> np.ndarray:
            return engine.motion(self._clips) if of_motion else engine(self._clips)

        if of_motion not in self._orders:
            layers, reference = {name for group in self._groups for name in group}, maps_of(self._floating)
            harms = []
            for group in reporter.track(self._groups, "Groups of layers"):
                with self._engine_keeping(layers - set(group)) as engine:
                    harms.append(disagreement(maps_of(engine), reference).mean())
            self._orders[of_motion] = [self._groups[index] for index in np.argsort(np.negative(harms), kind="stable")]
        return self._orders[of_motion]


def repair(
    layers: Collection[str], engine_keeping: EngineKeeping, gate: Gate, sensitivity: Sensitivity, reporter: Reporter
) -> Repair:
    """The first attempt that passes, or else the best. `layers` are those that this graph can have in INT8."""

    def attempt(kept: list[str]) -> Repair:
        with engine_keeping(kept) as engine:
            return Repair(kept, gate.judge(engine))

    attempts = [attempt([])]
    if attempts[0].verdict.passed:
        return attempts[0]
    reporter.say(f"INT8 misses the gate ({attempts[0].verdict}). Finding the sensitive layers.")
    only_motion_missed = replace(attempts[0].verdict, motion_disagreement=None).passed
    order = sensitivity.worst_first(only_motion_missed, reporter)
    groups = [own for group in order if (own := [name for name in group if name in layers])]
    most = sum(total <= MOST_KEPT * len(layers) for total in accumulate(map(len, groups)))
    for count in sorted({min(count, most) for count in (1, 2, 3, 5, 8, most)} - {0}):
        attempts.append(attempt(kept := [name for group in groups[:count] for name in group]))
        reporter.say(f"With {len(kept)} of {len(layers)} layers in floating point: {attempts[-1].verdict}.")
        if attempts[-1].verdict.passed:
            break
    return min(attempts, key=lambda repair: repair.verdict.excess)
