"""Keeping the most sensitive layers in floating point until an INT8 graph passes the gate."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from runtime import Engine

from .gate import Gate, Verdict, disagreement

PROBE_CLIPS = 3


@dataclass(frozen=True)
class Repair:
    kept: list[str]
    verdict: Verdict


def group_layers(convs: Sequence[str]) -> list[list[str]]:
    """The stem, runs of up to six ResNet blocks, and each other part of the network."""
    groups = defaultdict(list)
    for name in convs:
        if block := re.match(r"encoder\.resnet\.(layer\d)\.(\d+)", name):
            groups[f"{block[1]}.{int(block[2]) // 6}"].append(name)
        else:
            groups[".".join(name.split(".")[:2])].append(name)
    return list(groups.values())


def repair(
    convs: Sequence[str],
    engine_keeping: Callable[[Collection[str]], Engine],
    floating: Engine,
    gate: Gate,
    clips: np.ndarray,
    say: Callable[[str], None],
) -> Repair:
    """The first attempt that passes, or else the best. Sensitivity is measured on calibration's `clips`."""

    def attempt(kept: list[str]) -> Repair:
        with engine_keeping(kept) as engine:
            return Repair(kept, gate.judge(engine))

    attempts = [attempt([])]
    if attempts[0].verdict.passed:
        return attempts[0]
    say(f"INT8 misses the gate ({attempts[0].verdict}). Finding the sensitive layers.")
    clips = clips[:PROBE_CLIPS]
    reference = floating(clips)

    def harm(group: list[str]) -> float:
        with engine_keeping(set(convs) - set(group)) as engine:
            return float(disagreement(engine(clips), reference).mean())

    groups = sorted(group_layers(convs), key=harm, reverse=True)
    # An engine with most of its layers in floating point would not be the INT8 that was asked for.
    for count in sorted({count for count in (1, 2, 3, 5, 8) if count < len(groups)}):
        kept = [name for group in groups[:count] for name in group]
        if len(kept) > 0.75 * len(convs):
            break
        attempts.append(attempt(kept))
        say(f"With {len(kept)} of {len(convs)} convolutions in floating point: {attempts[-1].verdict}.")
        if attempts[-1].verdict.passed:
            break
    return min(attempts, key=lambda repair: repair.verdict.figure)
