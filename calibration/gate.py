"""The accuracy gate: a candidate engine against FP32, on clips that calibration did not see."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from mamnet.datasets import read_mask
from mamnet.footage import Sample
from mamnet.metrics import s_measure
from runtime import AccuracyError, Engine

S_LOSS_LIMIT = 0.005
DISAGREEMENT_LIMIT = 0.05


def disagreement(maps: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """For each frame, the difference of two maps as a share of the reference's object, from 0 to 1.

    A plain difference would shrink with the object, and the S-measure does not. The object is what stands out from
    the map's median, and counts as 1% of the frame at least, so that empty frames do not swing the figure.
    """
    axes = (-2, -1)
    area = np.abs(reference - np.median(reference, axes, keepdims=True)).mean(axes)
    return np.minimum(np.abs(maps - reference).mean(axes) / np.maximum(area, 0.01), 1)


@dataclass(frozen=True)
class Verdict:
    """`s_loss` is there with labels, and is then what the limit applies to."""

    s_loss: float | None
    disagreement: float
    mean_difference: float
    limit: float
    maps: np.ndarray

    @property
    def figure(self) -> float:
        return self.disagreement if self.s_loss is None else self.s_loss

    @property
    def passed(self) -> bool:
        return self.figure <= self.limit

    def __str__(self) -> str:
        measure = "disagreement with FP32" if self.s_loss is None else "S-measure lost against FP32"
        return f"{measure} {self.figure:.4f}, limit {self.limit:g}, on {len(self.maps)} clips"


class Gate:
    def __init__(self, samples: Sequence[Sample], exact: Engine, tolerance: float | None) -> None:
        self.clips = np.stack([sample.pixels for sample in samples])
        self.reference = exact(self.clips)
        # Labels judge only if every clip has one. Otherwise the unlabelled footage would go unjudged.
        self._labels = [sample.labels for sample in samples] if all(any(s.labels) for s in samples) else None
        self._score = self._mean_s(self.reference)
        self.limit = tolerance if tolerance is not None else S_LOSS_LIMIT if self._labels else DISAGREEMENT_LIMIT

    def _mean_s(self, maps: np.ndarray) -> float:
        if not self._labels:
            return 0.0

        def of_clip(index: int) -> float:
            assert self._labels
            frames = zip(maps[index], self._labels[index], strict=True)
            return float(np.mean([s_measure(saliency, read_mask(label)) for saliency, label in frames if label]))

        with ThreadPoolExecutor(4) as pool:
            return float(np.mean(list(pool.map(of_clip, range(len(maps))))))

    def judge(self, candidate: Engine) -> Verdict:
        try:
            maps = candidate(self.clips)
        except AccuracyError:
            return Verdict(np.inf if self._labels else None, np.inf, np.inf, self.limit, np.zeros_like(self.reference))
        return Verdict(
            self._score - self._mean_s(maps) if self._labels else None,
            float(disagreement(maps, self.reference).mean()),
            float(np.abs(maps - self.reference).mean()),
            self.limit,
            maps,
        )
