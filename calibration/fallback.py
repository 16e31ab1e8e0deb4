"""The fallback search: leave the most sensitive layers in floating point until an INT8 graph is accurate enough.

The accuracy gate decides what is accurate enough, by comparing the graph's maps with those of the FP32 network.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from runtime import Engine

from .gate import Gate, Verdict, disagreement
from .reporter import Reporter

SENSITIVITY_CLIPS = 3  # Each group's sensitivity is measured on this many clips.
MAX_FLOAT_FRACTION = 0.75  # With more of its layers in floating point, an engine could hardly be called INT8.
# The search leaves this many of the most sensitive groups in floating point, and finally as many as are allowed.
GROUP_COUNTS_TO_TRY = (1, 2, 3, 5, 8)

Groups = Sequence[list[str]]  # Each group lists layers that are switched to floating point together.
BuildEngine = Callable[[Collection[str]], Engine]  # It builds an INT8 engine with the given layers in floating point.


@dataclass(frozen=True)
class Attempt:
    """One choice of layers to leave in floating point, with the gate's verdict on the resulting engine."""

    kept: list[str]  # These layers are kept in floating point.
    verdict: Verdict


class Sensitivity:
    """Ranks groups of layers by the error that quantising only that group causes, on a few calibration clips.

    Ranking is slow, so it is done only when first needed, and then reused for all the graphs of an export.
    """

    def __init__(self, groups: Groups, build_engine: BuildEngine, fp32: Engine, clips: np.ndarray) -> None:
        self._groups = groups
        self._build_engine = build_engine
        self._fp32 = fp32
        self._clips = clips[:SENSITIVITY_CLIPS]
        self._rankings: dict[bool, Groups] = {}

    def worst_first(self, for_motion: bool, reporter: Reporter) -> Groups:
        """Rank the groups by their error in the motion maps if `for_motion`, and otherwise in the saliency maps."""

        def run(engine: Engine) -> np.ndarray:
            return engine.motion(self._clips) if for_motion else engine(self._clips)

        if for_motion not in self._rankings:
            layers = {name for group in self._groups for name in group}
            reference = run(self._fp32)
            errors = []
            for group in reporter.track(self._groups, "Groups of layers"):
                with self._build_engine(layers - set(group)) as engine:
                    errors.append(disagreement(run(engine), reference).mean())
            order = np.argsort(np.negative(errors), kind="stable")
            self._rankings[for_motion] = [self._groups[index] for index in order]
        return self._rankings[for_motion]


def search_fallback(
    layers: Collection[str], build_engine: BuildEngine, gate: Gate, sensitivity: Sensitivity, reporter: Reporter
) -> Attempt:
    """Leave more and more of the quantisable `layers` in floating point, starting with the most sensitive.

    Return the first attempt that passes the gate. If none passes, return the attempt that came closest.
    """

    def attempt(float_layers: list[str]) -> Attempt:
        with build_engine(float_layers) as engine:
            return Attempt(float_layers, gate.judge(engine))

    all_int8 = attempt([])
    if all_int8.verdict.passed:
        return all_int8
    reporter.say(f"INT8 fails the accuracy gate ({all_int8.verdict}). Finding the sensitive layers.")
    only_motion_failed = replace(all_int8.verdict, motion_disagreement=None).passed
    ranking = sensitivity.worst_first(only_motion_failed, reporter)
    groups = [[name for name in group if name in layers] for group in ranking]
    groups = [group for group in groups if group]
    max_groups = sum(total <= MAX_FLOAT_FRACTION * len(layers) for total in accumulate(map(len, groups)))
    counts = [count for count in GROUP_COUNTS_TO_TRY if count < max_groups]
    if max_groups:
        counts.append(max_groups)
    attempts = [all_int8]
    for count in counts:
        result = attempt([name for group in groups[:count] for name in group])
        reporter.say(f"With {len(result.kept)} of {len(layers)} layers in floating point: {result.verdict}.")
        if result.verdict.passed:
            return result
        attempts.append(result)
    return min(attempts, key=lambda result: result.verdict.excess)
