"""Comparing an engine's maps with a reference's: the synthetic clips, the measures and their limits."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

import cv2
import numpy as np

from runtime import Engine
from runtime.clips import CLIP_FRAMES
from runtime.spec import Spec

from .report import Check, Status

Maps = Mapping[str, np.ndarray]  # The saliency maps, and the motion maps if there are any, by name.

FP32_MAX = 1e-3
FP16_MEAN = 1e-3
FP16_BORDER = 5e-3
# A trained network is sure of nearly every pixel of the synthetic clip, so logits that are off by 2 pass the above.
FP16_LOGITS = 0.25
BFLOAT16_MEAN = 2e-2  # This applies to each clip by itself. Lite's worst real clip has reached about a quarter of it.
FP16_LARGEST = 65504 / 8  # The factor leaves room for footage with larger activations than the measured clips have.


def synthetic_clip(size: int, seed: int = 0) -> np.ndarray:
    """uint8 RGB (4, S, S, 3): a bright ball that crosses a panning, textured background."""
    rng = np.random.default_rng(seed)
    wide = size * 5 // 4
    layers = [cv2.resize(rng.random((n, n, 3), np.float32), (wide, wide)) for n in (3, 12, 96)]
    background = (40 + 70 * layers[0] + 40 * layers[1] + 30 * layers[2]).astype(np.uint8)
    clip = np.stack([background[:size, t * size // 32 :][:, :size] for t in range(CLIP_FRAMES)])
    for t, frame in enumerate(clip):
        centre = (size * (7 + t) // 16, size // 2)
        cv2.circle(frame, centre, size // 5, (235, 60, 30), cv2.FILLED)
        cv2.circle(frame, centre, size // 10, (250, 230, 90), cv2.FILLED)
    return clip


def synthetic_batch(spec: Spec) -> np.ndarray:
    """One synthetic clip, or two if the engine takes a batch, so that swapped clips show."""
    return np.stack([synthetic_clip(spec.size, seed) for seed in range(min(spec.max_batch, 2))])


def extreme_clip(size: int) -> np.ndarray:
    """A clip that drives activations high: white, black, saturated noise, and saturated blocks."""
    noise = np.random.default_rng(0).integers(0, 2, (size, size, 3), np.uint8) * 255
    blocks = noise[: size // 8, : size // 8].repeat(8, 0).repeat(8, 1)
    return np.stack([np.full_like(noise, 255), np.zeros_like(noise), noise, blocks])


def maps_of(engine: Engine, clips: np.ndarray) -> dict[str, np.ndarray]:
    maps = {"saliency": engine(clips)}
    if engine.spec.motion:
        maps["motion"] = engine.motion(clips)
    return maps


def select(maps: Maps, clips: int | np.ndarray) -> Maps:
    """The maps of the clips at these indices of a batch."""
    return {name: values[clips] for name, values in maps.items()}


@dataclass(frozen=True)
class Difference:
    """Absolute differences between maps and their reference.

    Attributes:
        mean: The mean over all pixels.
        max: The largest at any pixel.
        border: The mean over the outermost pixels, where a wrong resize shows first.
        logits: An estimate of the mean difference in logits, over the pixels that the reference is unsure of.
    """

    mean: float
    max: float
    border: float
    logits: float

    def __str__(self) -> str:
        return f"mean error {self.mean:.1e}, largest {self.max:.1e}, in logits {self.logits:.1e}"

    def within(self, spec: Spec) -> bool:
        """Whether it is within the limits for this kind of engine."""
        statistic, largest = limit(spec)
        is_only_rounding = self.border <= FP16_BORDER and self.logits <= FP16_LOGITS
        return getattr(self, statistic) <= largest and (is_only_rounding or not spec.exact)


def limit(spec: Spec) -> tuple[str, float]:
    """The field of `Difference` that this kind of engine is judged by, and its largest allowed value."""
    if not spec.exact:
        # The accuracy gate judged it on real footage. On the synthetic clip it must stay near the error it had then.
        return "mean", 2 * spec.drift + FP16_BORDER
    return ("mean", FP16_MEAN) if spec.precision == "fp16" else ("max", FP32_MAX)


def compare(maps: Maps, reference: Maps) -> Difference:
    """Each figure is that of the saliency maps or of the motion maps, whichever is larger."""
    return Difference(*np.max([_differences(maps[name], reference[name]) for name in maps], 0).tolist())


def compare_worst_clip(maps: Maps, reference: Maps, spec: Spec) -> Difference:
    """Compare each clip of a batch by itself, so that one wrong clip is not lost in the mean."""
    batch = len(reference["saliency"])
    differences = [compare(select(maps, clip), select(reference, clip)) for clip in range(batch)]
    return max(differences, key=lambda difference: (not difference.within(spec), difference.mean))


def _differences(maps: np.ndarray, reference: np.ndarray) -> list[float]:
    errors = np.abs(maps - reference)
    border = (errors[..., [0, -1], :].mean() + errors[..., [0, -1]].mean()) / 2
    # A sigmoid's output p changes by p * (1 - p) for each unit of its logit. The lower bound on that slope leaves room
    # for a GPU's approximate sigmoid.
    slope = max((reference * (1 - reference)).mean(), 1e-4)
    return [errors.mean(), errors.max(), border, errors.mean() / slope]


def check(difference: Difference, spec: Spec, name: str, how: str) -> Check:
    """Judge the difference of the file `name`. `how` says against what and where, as in "against PyTorch on cuda:0"."""
    if difference.within(spec):
        return Check(Status.PASSED, f"{difference}, {how}", {"error": asdict(difference)})
    return Check(Status.INACCURATE, f"{name} is too far from its reference ({difference}, {how}).")
