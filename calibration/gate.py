"""The accuracy gate, which compares a candidate engine with the FP32 network on clips that calibration did not see.

It uses two measures. The S-measure (structure measure) scores a map against a label. The disagreement needs no label:
it is the mean difference between the candidate's map and the FP32 map, relative to the object's area.

The tolerance, which the user can set, bounds the drop in S-measure if the clips have labels, and otherwise the
disagreement. The other measures have fixed limits.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import cv2
import numpy as np

from mamnet.footage import Sample
from mamnet.labels import read_label
from mamnet.metrics import s_measure, to_grey
from runtime import AccuracyError, Engine

from .reporter import SILENT, Reporter

MAX_S_MEASURE_DROP = 0.005  # This is the default tolerance for labelled footage.
DISAGREEMENT_LIMIT = 0.05  # This is the default tolerance for unlabelled footage.
# The S-measure normalises each map and sees only labelled frames, so by itself it would pass a faint map. Labelled
# footage therefore has a limit on disagreement too.
LABELLED_DISAGREEMENT_LIMIT = 0.2
# This limits the motion maps' disagreement. A motion map is a thin outline, so the same rounding error causes six to
# eight times the disagreement of a saliency map. On DAVIS, good INT8 graphs of both networks scored 0.12 to 0.22, and a
# map at half strength scored 0.5 or more.
MOTION_LIMIT = 0.4

_MIN_OBJECT_AREA = 0.01  # A smaller object counts as covering this fraction of the frame.
_SCORING_THREADS = 4
_WORST_CLIPS_SHOWN = 4
_HEADER_HEIGHT = 24  # The row of titles above the worst frames is this many pixels high.


def disagreement(maps: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return each frame's mean absolute difference, divided by the area of the reference's object and capped at 1.

    A plain difference would shrink with the object, and so would miss the loss of a small object. The area is measured
    as the reference's mean absolute deviation from its median. In a map of zeros and ones, the median is the value of
    the background, so that deviation is the fraction of the frame that the object covers. The area has a lower bound,
    so that empty frames do not dominate the result.
    """
    axes = (-2, -1)
    area = np.abs(reference - np.median(reference, axes, keepdims=True)).mean(axes)
    return np.minimum(np.abs(maps - reference).mean(axes) / np.maximum(area, _MIN_OBJECT_AREA), 1)


@dataclass(frozen=True)
class Metric:
    """A measured value and the highest value that passes."""

    name: str
    value: float
    limit: float

    @property
    def excess(self) -> float:
        """How far the value is above its limit. It is zero or negative if the value passes."""
        return self.value - self.limit

    def __str__(self) -> str:
        return f"{self.name} {self.value:.4f}, limit {self.limit:g}"


@dataclass(frozen=True)
class Verdict:
    """The gate's result for one candidate. The measurements are infinite if its maps held NaN or infinity."""

    s_measure_drop: float | None  # This is FP32's S-measure minus the candidate's, or None without labels.
    disagreement: float
    motion_disagreement: float | None  # This is None without a motion head.
    mean_difference: float  # The saliency maps' plain mean absolute difference is reported, but has no limit.
    tolerance: float  # It bounds `s_measure_drop` if there are labels, and otherwise `disagreement`.
    maps: np.ndarray  # These are the candidate's saliency maps.

    @property
    def metrics(self) -> list[Metric]:
        """The metrics that must all pass. A tolerance above one of the fixed limits raises that limit too."""
        metrics = []
        disagreement_limit = self.tolerance
        if self.s_measure_drop is not None:
            metrics.append(Metric("S-measure lost against FP32", self.s_measure_drop, self.tolerance))
            disagreement_limit = max(LABELLED_DISAGREEMENT_LIMIT, self.tolerance)
        metrics.append(Metric("disagreement with FP32", self.disagreement, disagreement_limit))
        if self.motion_disagreement is not None:
            motion_limit = max(MOTION_LIMIT, self.tolerance)
            metrics.append(Metric("the motion map's disagreement", self.motion_disagreement, motion_limit))
        return metrics

    @property
    def excess(self) -> float:
        """How far the worst metric is above its limit."""
        return max(metric.excess for metric in self.metrics)

    @property
    def passed(self) -> bool:
        return all(metric.excess <= 0 for metric in self.metrics)

    def __str__(self) -> str:
        return f"{'; '.join(map(str, self.metrics))}, on {len(self.maps)} clips"

    def to_json(self) -> dict[str, float | None]:
        """Return the measurements for model.json. Infinite values are left out, because JSON cannot represent them."""
        values = {
            "s_loss": self.s_measure_drop,
            "disagreement": self.disagreement,
            "motion_disagreement": self.motion_disagreement,
            "mean_difference": self.mean_difference,
            "limit": self.tolerance,
        }
        return {name: value for name, value in values.items() if value != np.inf} | {"clips": len(self.maps)}


class Gate:
    """Runs the `fp32` engine on the samples once, and then compares any number of candidates with those maps.

    A `tolerance` of None selects the default for labelled or for unlabelled samples.
    """

    def __init__(
        self, samples: Sequence[Sample], fp32: Engine, tolerance: float | None, reporter: Reporter = SILENT
    ) -> None:
        self._reporter = reporter
        self.clips = np.stack([sample.pixels for sample in samples])
        self.reference, self._motion = self._run(fp32)
        # Labels are used only if every clip has one. Otherwise the S-measure would ignore the unlabelled clips.
        self._labels = [sample.labels for sample in samples] if all(any(s.labels) for s in samples) else []
        self._reference_score = self._mean_s_measure(self.reference) if self._labels else 0.0
        default_tolerance = MAX_S_MEASURE_DROP if self._labels else DISAGREEMENT_LIMIT
        self.tolerance = default_tolerance if tolerance is None else tolerance

    def judge(self, candidate: Engine) -> Verdict:
        """Run the candidate on the clips, and compare its maps with the reference."""
        try:
            maps, motion = self._run(candidate)
        except AccuracyError:
            s_measure_drop = np.inf if self._labels else None
            return Verdict(s_measure_drop, np.inf, None, np.inf, self.tolerance, np.zeros_like(self.reference))
        motion_disagreement = None
        if motion is not None and self._motion is not None:
            motion_disagreement = float(disagreement(motion, self._motion).mean())
        return Verdict(
            s_measure_drop=self._reference_score - self._mean_s_measure(maps) if self._labels else None,
            disagreement=float(disagreement(maps, self.reference).mean()),
            motion_disagreement=motion_disagreement,
            mean_difference=float(np.abs(maps - self.reference).mean()),
            tolerance=self.tolerance,
            maps=maps,
        )

    def _run(self, engine: Engine) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the saliency maps, and the motion maps if the engine has a motion head."""
        batch_size = engine.spec.max_batch
        maps, motion = [], []
        for start in self._reporter.track(range(0, len(self.clips), batch_size), "The gate's clips"):
            batch = self.clips[start : start + batch_size]
            maps.append(engine(batch))
            if engine.spec.motion:
                motion.append(engine.motion(batch))
        if not all(np.isfinite(result).all() for result in maps + motion):
            raise AccuracyError("The maps are not finite.")
        return np.concatenate(maps), np.concatenate(motion) if motion else None

    def _mean_s_measure(self, maps: np.ndarray) -> float:
        def score_clip(index: int) -> float:
            frames = zip(maps[index], self._labels[index], strict=True)
            return float(np.mean([s_measure(saliency, *read_label(label)) for saliency, label in frames if label]))

        with ThreadPoolExecutor(_SCORING_THREADS) as pool:
            return float(np.mean(list(pool.map(score_clip, range(len(maps))))))


def worst_frames(gate: Gate, verdict: Verdict) -> bytes:
    """Return a PNG with a row for each of the worst clips: its worst frame, both maps of it, and their difference."""
    errors = disagreement(verdict.maps, gate.reference)
    rows = []
    for clip in np.argsort(-errors.max(1))[:_WORST_CLIPS_SHOWN]:
        frame = errors[clip].argmax()
        expected, actual = gate.reference[clip, frame], verdict.maps[clip, frame]
        maps = np.hstack([expected, actual, np.abs(actual - expected)])
        image = cv2.cvtColor(gate.clips[clip, frame], cv2.COLOR_RGB2BGR)
        rows.append(np.hstack([image, cv2.cvtColor(to_grey(maps), cv2.COLOR_GRAY2BGR)]))
    size = len(rows[0])
    titles = ("frame", "FP32", "engine", "difference")
    header = np.full((_HEADER_HEIGHT, len(titles) * size, 3), 255, np.uint8)
    font_scale = min(0.5, size / 200)  # The titles shrink to fit narrow columns.
    for column, title in enumerate(titles):
        bottom_left = (column * size + 3, _HEADER_HEIGHT - 7)
        cv2.putText(header, title, bottom_left, cv2.FONT_HERSHEY_SIMPLEX, font_scale, color=(0, 0, 0))
    return cv2.imencode(".png", np.vstack([header, *rows]))[1].tobytes()
