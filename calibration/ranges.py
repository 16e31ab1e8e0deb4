"""Activation statistics, their cache, and the ranges that follow from them."""

import hashlib
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from runtime import InputError
from runtime.files import atomic, cache_folder
from runtime.spec import Spec

from .observe import Readings, observe
from .reporter import SILENT, Reporter

FORMAT = 1
PERCENTILE = 99.999

# A magnitude's bin is the top of its float32 bits: 128 bins an octave over all of FP32, so one pass is enough.
_SHIFT, _BINS = 16, 2**15
_EDGES = (np.arange(1, _BINS + 1, dtype=np.uint32).clip(max=0x7F7F) << _SHIFT).view(np.float32)


@dataclass(frozen=True)
class Statistics:
    """For each tensor: its extremes, a histogram of magnitudes, and each channel's mean."""

    low: dict[str, np.ndarray]
    high: dict[str, np.ndarray]
    histogram: dict[str, np.ndarray]
    channel_mean: dict[str, np.ndarray]

    def ranges(self, method: str) -> dict[str, tuple[float, float]]:
        limit = {"minmax": lambda _: np.inf, "percentile": _percentile, "entropy": _entropy}[method]
        limits = {name: limit(histogram) for name, histogram in self.histogram.items()}
        return {
            name: (max(float(self.low[name]), -top), min(float(self.high[name]), top)) for name, top in limits.items()
        }


def measure(
    model: ir.Model,
    spec: Spec,
    clips: Sequence[np.ndarray],
    tensors: Sequence[str],
    averaged: Sequence[str],
    reporter: Reporter = SILENT,
) -> Statistics:
    """Statistics of `tensors`, and the channel means of `averaged`. They are cached by graph and pixels."""
    key = hashlib.sha256(ir.to_proto(model.graph).SerializeToString())
    key.update(" ".join(tensors).encode())
    for clip in clips:
        key.update(clip.tobytes())
    path = cache_folder() / f"ranges-v{FORMAT}" / f"{key.hexdigest()[:32]}.npz"
    kinds = {"low": tensors, "high": tensors, "histogram": tensors, "channel_mean": averaged}
    with suppress(OSError, KeyError, ValueError, EOFError, zipfile.BadZipFile), path.open("rb") as file:
        stored = np.load(file)
        return Statistics(*({name: stored[f"{kind}:{name}"] for name in names} for kind, names in kinds.items()))

    runs: list[None] = []
    low, high = ({name: np.zeros(()) for name in tensors} for _ in range(2))
    histogram = {name: np.zeros(_BINS, np.int64) for name in tensors}
    total = dict.fromkeys(averaged, np.zeros(()))

    def record(readings: Readings) -> None:
        runs.append(None)
        for name in tensors:
            low[name] = np.minimum(low[name], readings["low"][name])
            high[name] = np.maximum(high[name], readings["high"][name])
            histogram[name] += np.bincount(np.abs(readings["sample"][name]).view(np.uint32) >> _SHIFT, minlength=_BINS)
        for name in averaged:
            total[name] = total[name] + readings["channel_mean"][name]

    wanted = {"low": tensors, "high": tensors, "sample": tensors, "channel_mean": averaged}
    observe(model, spec, reporter.track(clips, "Calibration clips"), wanted, record)
    statistics = Statistics(low, high, histogram, {name: total[name] / len(runs) for name in averaged})
    with suppress(OSError, InputError), atomic(path) as draft:  # A cache only saves time.
        np.savez_compressed(draft, **{f"{kind}:{k}": v for kind in kinds for k, v in getattr(statistics, kind).items()})
    return statistics


def _percentile(histogram: np.ndarray) -> float:
    return float(_EDGES[np.searchsorted(histogram.cumsum(), histogram.sum() * PERCENTILE / 100)])


def _entropy(histogram: np.ndarray, levels: int = 128, bins: int = 2048) -> float:
    """The limit at which `levels` steps lose the least information, by Kullback-Leibler divergence."""
    counts = histogram[1:]  # A ReLU's zeros are exact at any limit.
    if not counts.any():
        return np.inf
    edges = np.linspace(0, _EDGES[np.flatnonzero(histogram)[-1]], bins + 1)
    linear = np.diff(np.interp(edges, _EDGES, np.r_[0, counts.cumsum()]))

    def divergence(end: int) -> float:
        true = np.r_[linear[: end - 1], linear[end - 1 :].sum()]
        steps, used = linear[:end].reshape(levels, -1), (true > 0).reshape(levels, -1)
        coarse = (used * steps.sum(1, keepdims=True) / used.sum(1, keepdims=True).clip(1)).ravel() + 1e-3
        p, q = true[true > 0] / true.sum(), coarse[true > 0] / coarse.sum()
        return float((p * np.log(p / q)).sum())

    return float(edges[min(range(2 * levels, bins + 1, levels), key=divergence)])
