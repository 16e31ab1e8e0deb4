"""The model that is being exported, and the reference outputs that its engine files are verified against."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from calibration import footage
from calibration.footage import Footage
from calibration.gate import Gate, Verdict, worst_frames
from calibration.reporter import Reporter
from mamnet import checkpoint, pretrained
from mamnet.base import Network
from runtime import AccuracyError, Engine, InputError, probe
from runtime.backends.pytorch import eager_runner
from runtime.errors import UsageError
from runtime.spec import Spec

from . import parity
from .forms import deploy
from .forms.common import Deployed
from .options import Options
from .report import NON_COMMERCIAL, Check, Status

ON_CPU = "on the CPU"
SIMULATED = "with the GPU's arithmetic simulated on the CPU"
MAX_FOOTAGE_CLIPS = 8  # The number of `--calib` clips on which FP16's range and bfloat16's error are measured.


@dataclass(frozen=True)
class Model:
    """What an export starts from.

    Attributes:
        options: What the user asked for.
        network: The reference network, with the checkpoint's weights.
        module: The same network rewritten for speed, with an engine's inputs and outputs. This is what gets traced.
        spec: The metadata of the engines to be made, without the fields that the checks fill in.
        footage: The clips that were chosen from `--calib`.
    """

    options: Options
    network: Network
    module: Deployed
    spec: Spec
    footage: Footage | None


def load_model(options: Options, say: Callable[[str], None]) -> Model:
    ckpt = Path(options.ckpt) if options.ckpt else None
    if ckpt is None:
        say("Using the lite network's weights, as there is no --ckpt.")
    network = pretrained.load_network(ckpt, Path(options.backbone_file) if options.backbone_file else None)
    if options.share_deep > 1 and Spec(network=network.name).has_key_frames:
        raise UsageError(f"The {network.name} network already shares its deep features. Leave --share-deep out.")
    if options.motion and network.motion_head is None:
        raise InputError(f"{ckpt} has no motion head. Leave --motion out, or give a checkpoint that has one.")
    if network.non_commercial:
        say(NON_COMMERCIAL)
    clips = None
    if options.calib:
        say("Choosing clips from the footage.")
        paths = [Path(path) for path in options.calib]
        clips = footage.choose(paths, options.size, calibrate=options.int8, moving=options.share_deep > 1)
    module = deploy(network, options.size, options.motion, options.stream, options.share_deep)
    spec = Spec(
        size=options.size,
        max_batch=options.max_batch,
        precision=options.precision,
        motion=options.motion,
        state_size=module.state_size,
        share_deep=options.share_deep,
        network=network.name,
        backbone=network.backbone,
        weights=checkpoint.digest(checkpoint.state_of(network))[:16],
        non_commercial=network.non_commercial,
    )
    return Model(options, network, module, spec, clips)


def torch_engine(module: Callable[..., tuple[torch.Tensor, ...]], spec: Spec) -> Engine:
    """Put a PyTorch module that has an engine's inputs and outputs behind the `Engine` interface."""
    return Engine(eager_runner(module, spec))


@torch.no_grad()
def reference_maps(network: Network, clips: np.ndarray, motion: bool) -> dict[str, np.ndarray]:
    tensor = torch.from_numpy(clips)
    maps = {"saliency": network(tensor).numpy()}
    if motion:
        maps["motion"] = network.motion(tensor).numpy()
    return maps


@dataclass
class Reference:
    """The right outputs for a model. Each is computed when it is first needed.

    Attributes:
        model: What is being exported.
        fp32: An open engine that runs `model.module` in FP32, with no further loss of accuracy.
        reporter: Where to show progress.
    """

    model: Model
    fp32: Engine
    reporter: Reporter

    @cached_property
    def clips(self) -> np.ndarray:
        return parity.synthetic_batch(self.model.spec)

    @cached_property
    def maps(self) -> parity.Maps:
        """The reference network's maps of the synthetic `clips`."""
        network, spec = self.model.network, self.model.spec
        maps = reference_maps(network.streamed() if spec.stream else network, self.clips, spec.motion)
        if not all(np.isfinite(values).all() for values in maps.values()):
            raise AccuracyError("The checkpoint gives NaN even in FP32. Use one from before its training diverged.")
        return maps

    @cached_property
    def fp32_maps(self) -> parity.Maps:
        """The maps that this engine would give without rounding. With `--share-deep` they differ from `maps`."""
        if self.model.spec.share_deep == 1:
            return self.maps
        return parity.maps_of(torch_engine(self.model.module, self.model.spec), self.clips)

    @cached_property
    def footage_clips(self) -> list[np.ndarray]:
        """A few clips of the `--calib` footage, if there is any."""
        footage = self.model.footage
        samples = footage.calibration + footage.gate if footage else []
        return [sample.pixels for sample in samples[:MAX_FOOTAGE_CLIPS]]

    @cached_property
    def overflow_test_clips(self) -> list[np.ndarray]:
        """The clips on which FP16 must not overflow."""
        size = self.model.spec.size
        return [parity.synthetic_clip(size), parity.extreme_clip(size), *self.footage_clips]

    @cached_property
    def gate(self) -> Gate:
        """The accuracy gate, which compares an engine with FP32 on held-out clips of the footage."""
        model, baseline = self.model, self.fp32
        assert model.footage
        self.reporter.say(f"Running FP32 on the gate's {len(model.footage.gate)} clips.")
        if model.spec.share_deep > 1:  # What the sharing loses must count too, so the baseline is without it.
            spec = replace(model.spec, precision="fp32", share_deep=1, max_batch=1)
            module = deploy(model.network, spec.size, spec.motion, spec.stream)
            baseline = torch_engine(module.to(memory_format=torch.channels_last), spec)  # type: ignore[call-overload]
        return Gate(model.footage.gate, baseline, model.options.tolerance, self.reporter)

    @cached_property
    def _fp32_probe_samples(self) -> np.ndarray:
        return probe.sample_outputs(self.fp32.backend, probe.probe_clips(self.model.spec))

    def check_parity(self, engine: Engine, precision: str, name: str, where: str) -> Check:
        """Compare the engine of the file `name` with PyTorch, within the limits of `precision`."""
        difference = parity.compare(parity.maps_of(engine, self.clips), self.fp32_maps)
        limits = replace(self.model.spec, precision=precision, share_deep=1)
        return parity.check(difference, limits, name, f"against PyTorch, {where}")

    def check_gate(self, verdict: Verdict, name: str, where: str) -> Check:
        """Turn the accuracy gate's verdict on the file `name` into a result."""
        if verdict.passed:
            image = worst_frames(self.gate, verdict) if self.model.options.worst_frames else None
            return Check(Status.PASSED, f"{verdict}, {where}", {"gate": verdict.to_json()}, image)
        return Check(
            Status.INACCURATE,
            f"{name} misses the accuracy gate by {verdict.excess:.4f} ({verdict}). "
            "Choose a milder mode, give more varied --calib footage, or raise --tolerance.",
        )

    def with_expected_outputs(self, engine: Engine, spec: Spec) -> Spec:
        """Add to `spec` what later checks need to know of this engine: its probe outputs and its drift."""
        if not spec.exact:
            spec = replace(spec, drift=parity.compare(parity.maps_of(engine, self.clips), self.maps).mean)
        samples = self._fp32_probe_samples
        if engine is not self.fp32:
            samples = probe.sample_outputs(engine.backend, probe.probe_clips(spec))
        return probe.with_probe_outputs(spec, samples, self._fp32_probe_samples)


def require_pass(check: Check) -> Check:
    """For checks whose failure no FP32 fallback can cure, and which therefore end the export."""
    if check.failed:
        raise check.as_error("")
    return check
