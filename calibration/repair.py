"""Keeping the most sensitive layers in floating point until an INT8 graph passes the gate."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from runtime import Engine

from .gate import Gate, Verdict, disagreement

PROBE_CLIPS = 3


@dataclass(frozen=True)
class Repair:
    kept: list[str]
    verdict: Verdict


def repair(
    groups: Sequence[list[str]],
    engine_keeping: Callable[[Collection[str]], Engine],
    floating: Engine,
    gate: Gate,
    clips: np.ndarray,
    say: Callable[[str], None],
) -> Repair:
    """The first attempt that passes, or else the best. The layers of one of `groups` are kept together.

    Sensitivity is measured on calibration's `clips`.
    """
    layers = {name for group in groups for name in group}

    def attempt(kept: list[str]) -> Repair:
        with engine_keeping(kept) as engine:
            return Repair(kept, gate.judge(engine))

    attempts = [attempt([])]
    if attempts[0].verdict.passed:
        return attempts[0]
    say(f"INT8 misses the gate ({attempts[0].verdict}). Finding the sensitive layers.")
    clips = clips[:PROBE_CLIPS]
    saliency_passes = replace(attempts[0].verdict, motion_disagreement=None).passed

    def maps_of(engine: Engine) -> np.ndarray:
        """Of the output that missed."""
        return engine.motion(clips) if saliency_passes else engine(clips)

    reference = maps_of(floating)

    def harm(group: list[str]) -> float:
        with engine_keeping(layers - set(group)) as engine:
            return float(disagreement(maps_of(engine), reference).mean())

    groups = sorted(groups, key=harm, reverse=True)
    # An engine with most of its layers in floating point would not be the INT8 that was asked for.
    for count in sorted({count for count in (1, 2, 3, 5, 8) if count < len(groups)}):
        kept = [name for group in groups[:count] for name in group]
        if len(kept) > 0.75 * len(layers):
            break
        attempts.append(attempt(kept))
        say(f"With {len(kept)} of {len(layers)} layers in floating point: {attempts[-1].verdict}.")
        if attempts[-1].verdict.passed:
            break
    return min(attempts, key=lambda repair: repair.verdict.excess)
