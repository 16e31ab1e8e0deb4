"""Mixed precision: keep the most sensitive layers in floating point until an INT8 graph passes the accuracy gate."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from runtime import Engine

from .gate import Gate, Verdict, disagreement
from .reporter import Reporter

SENSITIVITY_CLIPS = 3
MAX_FLOAT_FRACTION = 0.75  # With more of its layers in floating point, an engine could hardly be called INT8.
GROUP_COUNTS_TO_TRY = (1, 2, 3, 5, 8)  # After these, the largest allowed number of groups is tried.

Groups = Sequence[list[str]]  # Each group lists layers that are switched to floating point together.
EngineKeeping = Callable[[Collection[str]], Engine]  # It builds an INT8 engine with the given layers in floating point.


@dataclass(frozen=True)
class Attempt:
    kept: list[str]  # The layers that stay in floating point.
    verdict: Verdict


class Sensitivity:
    """Ranks groups of layers by the error that quantising only that group causes, on a few calibration clips.

    This is slow, so it is measured only on demand, and the result serves all the graphs of an export.
    """

    def __init__(self, groups: Groups, engine_keeping: EngineKeeping, floating: Engine, clips: np.ndarray) -> None:
        self._groups = groups
        self._engine_keeping = engine_keeping
        self._floating = floating
        self._clips = clips[:SENSITIVITY_CLIPS]
        self._rankings: dict[bool, Groups] = {}

    def worst_first(self, for_motion: bool, reporter: Reporter) -> Groups:
        """Rank the groups by their error in the motion maps if `for_motion`, and otherwise in the saliency maps."""

        def run(engine: Engine) -> np.ndarray:
            return engine.motion(self._clips) if for_motion else engine(self._clips)

        if for_motion not in self._rankings:
            layers = {name for group in self._groups for name in group}
            reference = run(self._floating)
            errors = []
            for group in reporter.track(self._groups, "Groups of layers"):
                with self._engine_keeping(layers - set(group)) as engine:
                    errors.append(disagreement(run(engine), reference).mean())
            order = np.argsort(np.negative(errors), kind="stable")
            self._rankings[for_motion] = [self._groups[index] for index in order]
        return self._rankings[for_motion]


def search_fallback(
    layers: Collection[str], engine_keeping: EngineKeeping, gate: Gate, sensitivity: Sensitivity, reporter: Reporter
) -> Attempt:
    """Keep more and more of the quantisable `layers` in floating point.

    Return the first attempt that passes the gate, or the closest one if none does.
    """

    def attempt(kept: list[str]) -> Attempt:
        with engine_keeping(kept) as engine:
            return Attempt(kept, gate.judge(engine))

    first = attempt([])
    if first.verdict.passed:
        return first
    reporter.say(f"INT8 misses the gate ({first.verdict}). Finding the sensitive layers.")
    only_motion_failed = replace(first.verdict, motion_disagreement=None).passed
    ranking = sensitivity.worst_first(only_motion_failed, reporter)
    groups = [[name for name in group if name in layers] for group in ranking]
    groups = [group for group in groups if group]
    max_groups = sum(total <= MAX_FLOAT_FRACTION * len(layers) for total in accumulate(map(len, groups)))
    counts = [count for count in GROUP_COUNTS_TO_TRY if count < max_groups]
    if max_groups:
        counts.append(max_groups)
    attempts = [first]
    for count in counts:
        result = attempt([name for group in groups[:count] for name in group])
        reporter.say(f"With {len(result.kept)} of {len(layers)} layers in floating point: {result.verdict}.")
        if result.verdict.passed:
            return result
        attempts.append(result)
    return min(attempts, key=lambda result: result.verdict.excess)
