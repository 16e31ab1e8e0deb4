"""How far an engine's maps are from a reference, and how far they may be."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from runtime import AccuracyError, Engine
from runtime.spec import Spec

from .probes import scene

Maps = Mapping[str, np.ndarray]

FP32_MAX = 1e-3
FP16_MEAN = 1e-3
FP16_BORDER = 5e-3
# A trained network is sure of nearly every pixel of the probe clip, so even logits that are off by 2 pass the above.
FP16_LOGITS = 0.25
FP16_LARGEST = 65504 / 8  # Other footage will reach further than the clips that were measured.


@dataclass(frozen=True)
class Difference:
    """Absolute differences. `border` is the mean over the outermost pixels, where resizing goes wrong first.

    `logits` is about the mean difference of the logits, over the pixels that the reference is in doubt about.
    """

    mean: float
    max: float
    border: float
    logits: float

    def __str__(self) -> str:
        return f"mean error {self.mean:.1e}, largest {self.max:.1e}, in logits {self.logits:.1e}"

    def within(self, spec: Spec) -> bool:
        statistic, largest = limit(spec)
        only_rounding = self.border <= FP16_BORDER and self.logits <= FP16_LOGITS
        return getattr(self, statistic) <= largest and (only_rounding or not spec.exact)


def limit(spec: Spec) -> tuple[str, float]:
    """The field of `Difference` that such an engine is judged by, and its largest allowed value."""
    if not spec.exact:
        # The gate judged it on footage. On the probe clip it must stay near what was measured then.
        return "mean", 2 * spec.drift + FP16_BORDER
    return ("mean", FP16_MEAN) if spec.precision == "fp16" else ("max", FP32_MAX)


def maps_of(engine: Engine, clips: np.ndarray) -> dict[str, np.ndarray]:
    return {"saliency": engine(clips), **({"motion": engine.motion(clips)} if engine.spec.motion else {})}


def compare(maps: Maps, reference: Maps) -> Difference:
    """The worst of the outputs."""
    return Difference(*np.max([_differences(maps[name], reference[name]) for name in maps], 0).tolist())


def _differences(maps: np.ndarray, reference: np.ndarray) -> list[float]:
    gap = np.abs(maps - reference)
    border = (gap[..., [0, -1], :].mean() + gap[..., [0, -1]].mean()) / 2
    # A map changes by its logit's change times this slope. The floor leaves room for an approximate sigmoid.
    slope = max((reference * (1 - reference)).mean(), 1e-4)
    return [gap.mean(), gap.max(), border, gap.mean() / slope]


def first(maps: Maps, clips: int) -> Maps:
    return {name: values[:clips] for name, values in maps.items()}


def check(maps: Maps, reference: Maps, spec: Spec, name: str) -> Difference:
    difference = compare(maps, reference)
    if not difference.within(spec):
        raise AccuracyError(too_far(name, difference))
    return difference


def too_far(name: str, difference: Difference) -> str:
    return f"{name} is too far from its reference ({difference})."


def probe_batch(spec: Spec) -> np.ndarray:
    """Two clips where the engine takes a batch, so that a mix-up between clips shows."""
    return np.stack([scene(spec.size, seed) for seed in range(min(spec.max_batch, 2))])
