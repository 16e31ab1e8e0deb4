"""An engine's self-test: synthetic probe clips, and samples of the right outputs that the engine file stores for them.

The export records the samples on a CPU. A GPU back end must reproduce them before it is used, which catches a plan
that TensorRT built wrongly, and a plan that belongs to other weights than its model.json.

The clips and the sampled positions are part of engine format 4, so they must never change. They use only integer
arithmetic, which gives the same result on every machine and with every version of NumPy.
"""

import base64
from dataclasses import replace

import numpy as np

from .arrays import Array
from .backends import Backend
from .clips import CLIP_FRAMES
from .errors import AccuracyError, InputError
from .spec import Spec

# The error in logits that any engine may have. One that rounds coarsely, as INT8 does, is allowed more.
BASE_TOLERANCE = 0.25

_SAMPLES = 512  # In float16 and Base64, this many values still fit into the metadata.
_GRID = 1024  # The clips are drawn in coordinates from 0 to this, whatever the engine's size.
_DISC_RADIUS = 82
_DISC_COLOURS = np.array([(235, 60, 30), (40, 200, 220), (240, 220, 70), (30, 40, 200), (220, 220, 220)])
_MIN_SLOPE = 4e-3  # With this, a map whose mean error is within FP16's limit of 1e-3 always passes.


def probe_clips(spec: Spec) -> np.ndarray:
    """uint8 RGB (B, 4, S, S, 3). There are two clips if the engine takes a batch, so that swapped clips show."""
    clip = np.stack([_draw_frame(spec.size, time) for time in range(CLIP_FRAMES)])
    return np.stack([clip, np.rot90(clip, axes=(1, 2))][: spec.max_batch])


def _draw_frame(size: int, time: int) -> np.ndarray:
    """Sixteen moving discs on a panning texture. A network is unsure which of so many objects are salient."""
    y, x = np.indices((size, size), np.int32) * _GRID // size
    panned = x + 12 * time
    fine_texture = _triangle_wave(panned * y // 64, 57) // 10
    channels = [
        _triangle_wave(panned + 2 * y + 170 * channel, 1300) // 4
        + _triangle_wave(3 * panned - y + 90 * channel, 410) // 8
        for channel in range(3)
    ]
    background = np.stack(channels, 2) + fine_texture[..., None] + 50

    # Each cell of a 4x4 grid has one disc. The discs of neighbouring columns move in opposite directions.
    cell = _GRID // 4
    row, column = y // cell, x // cell
    shift = np.where(column % 2, 8 * time, -8 * time)
    squared_distance = (x % cell - cell // 2 - shift) ** 2 + (y % cell - cell // 2) ** 2
    alpha = np.clip(4096 - 4096 * squared_distance // _DISC_RADIUS**2, 0, 256)[..., None]
    discs = _DISC_COLOURS[(4 * row + column) % len(_DISC_COLOURS)]
    return ((background * (256 - alpha) + discs * alpha) // 256).astype(np.uint8)


def _triangle_wave(position: np.ndarray, period: int) -> np.ndarray:
    """Values that fall from 255 to 0 and rise again within each period."""
    return np.abs(position % period * 510 // period - 255)


def _sampled_outputs(spec: Spec) -> list[str]:
    """The names of the maps, and then `check`. It holds logits, which show errors even where a map is saturated."""
    return ["saliency", "motion", "check"] if spec.motion else ["saliency", "check"]


def sample_outputs(backend: Backend, clips: np.ndarray) -> np.ndarray:
    """Run the `clips` as one batch, and return (clip, output, sample): each output's values at fixed positions."""
    spec = backend.spec
    names = _sampled_outputs(spec)
    outputs = {name: np.empty(spec.outputs[name].at(len(clips)), np.float32) for name in names}
    if spec.stream:  # The outputs of the last step remain, and those depend on the states.
        before, current = backend.new_state(), backend.new_state()
        for frame in clips[0]:
            new_state = backend.new_state()
            inputs: dict[str, Array] = {"frame": frame[None, None], "before": before, "current": current}
            backend.submit(inputs, {**outputs, "next": new_state})()
            before, current = current, new_state
    else:
        backend.submit({"clips": clips}, outputs)()

    # Multiples of the golden ratio, here in 32-bit fixed point, spread evenly over frames, rows and columns.
    count = _SAMPLES // (min(spec.max_batch, 2) * len(names))
    fractions = np.arange(count, dtype=np.int64) * 2654435769 % 2**32
    flattened = [outputs[name].reshape(len(clips), -1) for name in names]
    return np.stack([values[:, fractions * values.shape[1] // 2**32] for values in flattened], 1)


def logit_error(samples: np.ndarray, expected: np.ndarray) -> float:
    """The mean difference in logits, for the clip and the output in which it is largest."""
    differences = np.abs(samples - expected).mean(2)
    # A sigmoid's output p changes by p * (1 - p) for each unit of its logit. The last output holds logits already.
    maps = expected[:, :-1]
    differences[:, :-1] /= np.maximum((maps * (1 - maps)).mean(2), _MIN_SLOPE)
    return float(differences.max())


def with_probe_outputs(spec: Spec, samples: np.ndarray, fp32_samples: np.ndarray) -> Spec:
    """Store an engine's `samples` in its metadata. Their distance from FP32's shows how much rounding to allow for."""
    stored = samples.astype("<f2")
    tolerance = BASE_TOLERANCE + 3 * logit_error(stored.astype(np.float32), fp32_samples)
    if not np.isfinite(tolerance):
        raise AccuracyError("The network's logits are too large for FP16. Use a checkpoint that has not diverged.")
    encoded = base64.b64encode(stored.tobytes()).decode()
    return replace(spec, probe_outputs=encoded, probe_tolerance=round(tolerance, 3))


def probe_error(backend: Backend) -> float:
    """How far a back end is from its stored outputs, in logits. It is NaN if an output is not finite.

    One clip and the largest batch are both run, because they use different kernels and different CUDA graphs.
    """
    spec = backend.spec
    clips = probe_clips(spec)
    errors = []
    for batch in sorted({1, spec.max_batch}):
        order = np.arange(batch) % len(clips)
        samples = sample_outputs(backend, clips[order])
        try:
            stored = np.frombuffer(base64.b64decode(spec.probe_outputs), "<f2")
            expected = stored.reshape(len(clips), *samples.shape[1:]).astype(np.float32)
        except ValueError as error:
            raise InputError("The probe_outputs in the engine's metadata are damaged. Export it again.") from error
        errors.append(logit_error(samples, expected[order]))
    return float(np.max(errors))
