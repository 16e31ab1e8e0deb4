"""The accuracy gate: a candidate engine against FP32, on clips that calibration did not see."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from mamnet.footage import Sample
from mamnet.labels import read_mask
from mamnet.metrics import s_measure
from runtime import AccuracyError, Engine

from .reporter import SILENT, Reporter

S_LOSS_LIMIT = 0.005
DISAGREEMENT_LIMIT = 0.05
# The S-measure scales each map to its own range and sees only labelled frames, so it alone would pass a faint map.
LABELLED_DISAGREEMENT_LIMIT = 0.2
# A motion map is a thin outline, so the same rounding gives it six to eight times the saliency map's disagreement.
# On DAVIS, honest INT8 graphs of both networks gave 0.12 to 0.22, and a map at half its strength 0.5 or more.
MOTION_LIMIT = 0.4


def disagreement(maps: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """For each frame, the difference of two maps as a share of the reference's object, from 0 to 1.

    A plain difference would shrink with the object, and the S-measure does not. The object is what stands out from
    the map's median, and counts as 1% of the frame at least, so that empty frames do not swing the figure.
    """
    axes = (-2, -1)
    area = np.abs(reference - np.median(reference, axes, keepdims=True)).mean(axes)
    return np.minimum(np.abs(maps - reference).mean(axes) / np.maximum(area, 0.01), 1)


@dataclass(frozen=True)
class Figure:
    """One thing that the gate measured, and the most that it may be."""

    name: str
    value: float
    limit: float

    @property
    def excess(self) -> float:
        return self.value - self.limit

    def __str__(self) -> str:
        return f"{self.name} {self.value:.4f}, limit {self.limit:g}"


@dataclass(frozen=True)
class Verdict:
    """`s_loss` is there with labels, and is then what `limit` applies to. `maps` are the saliency maps."""

    s_loss: float | None
    disagreement: float
    motion_disagreement: float | None
    mean_difference: float
    limit: float
    maps: np.ndarray

    @property
    def figures(self) -> list[Figure]:
        """All must pass. A `limit` above one of the fixed limits raises that too."""
        of_saliency = "disagreement with FP32"
        if self.s_loss is None:
            figures = [Figure(of_saliency, self.disagreement, self.limit)]
        else:
            figures = [
                Figure("S-measure lost against FP32", self.s_loss, self.limit),
                Figure(of_saliency, self.disagreement, max(LABELLED_DISAGREEMENT_LIMIT, self.limit)),
            ]
        if self.motion_disagreement is not None:
            figures.append(
                Figure("the motion map's disagreement", self.motion_disagreement, max(MOTION_LIMIT, self.limit))
            )
        return figures

    @property
    def excess(self) -> float:
        """By how much the worst figure is over its limit."""
        return max(figure.excess for figure in self.figures)

    @property
    def passed(self) -> bool:
        return all(figure.excess <= 0 for figure in self.figures)

    def __str__(self) -> str:
        return f"{'; '.join(map(str, self.figures))}, on {len(self.maps)} clips"

    def to_json(self) -> dict[str, float | None]:
        """JSON has no infinity, which a candidate that overflows gets. That is left out."""
        names = ("s_loss", "disagreement", "motion_disagreement", "mean_difference", "limit")
        figures = {name: value for name in names if (value := getattr(self, name)) != np.inf}
        return figures | {"clips": len(self.maps)}


class Gate:
    def __init__(
        self, samples: Sequence[Sample], fp32: Engine, tolerance: float | None, reporter: Reporter = SILENT
    ) -> None:
        self._reporter = reporter
        self.clips = np.stack([sample.pixels for sample in samples])
        self.reference, self._motion = self._run(fp32)
        # Labels judge only if every clip has one. Otherwise the unlabelled footage would go unjudged.
        self._labels = [sample.labels for sample in samples] if all(any(s.labels) for s in samples) else None
        self._score = self._mean_s(self.reference)
        self.limit = tolerance if tolerance is not None else S_LOSS_LIMIT if self._labels else DISAGREEMENT_LIMIT

    def _run(self, engine: Engine) -> tuple[np.ndarray, np.ndarray | None]:
        """The saliency maps, and the motion maps if the engine has that head."""
        size, maps, motion = engine.spec.max_batch, [], []
        for start in self._reporter.track(range(0, len(self.clips), size), "The gate's clips"):
            batch = self.clips[start : start + size]
            maps.append(_finite(engine(batch)))
            motion += [_finite(engine.motion(batch))] if engine.spec.motion else []
        return np.concatenate(maps), np.concatenate(motion) if motion else None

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
            maps, motion = self._run(candidate)
        except AccuracyError:
            s_loss = np.inf if self._labels else None
            return Verdict(s_loss, np.inf, None, np.inf, self.limit, np.zeros_like(self.reference))
        return Verdict(
            self._score - self._mean_s(maps) if self._labels else None,
            float(disagreement(maps, self.reference).mean()),
            None if motion is None or self._motion is None else float(disagreement(motion, self._motion).mean()),
            float(np.abs(maps - self.reference).mean()),
            self.limit,
            maps,
        )


def _finite(maps: np.ndarray) -> np.ndarray:
    if not np.isfinite(maps).all():
        raise AccuracyError("The maps are not finite.")
    return maps
