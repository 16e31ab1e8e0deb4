"""The references that an export's files are held to: PyTorch on the probe clips, and the gate on footage."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from calibration.gate import Gate, Verdict
from calibration.reporter import Reporter
from calibration.worst_frames import worst_frames
from mamnet.base import Network
from runtime import AccuracyError, Engine
from runtime.backends.pytorch import eager_runner
from runtime.spec import Spec

from . import parity, probes
from .blueprint import Blueprint
from .deploy import deploy
from .gpu import find_gpu
from .report import Written

ON_CPU = "on the CPU"
SIMULATED = "with the GPU's arithmetic simulated on the CPU"
RANGE_CLIPS = 8  # Of footage.


def torch_engine(module: Callable[..., tuple[torch.Tensor, ...]], spec: Spec) -> Engine:
    """A deployment module behind the `Engine` interface."""
    return Engine(eager_runner(module, spec))


@torch.no_grad()
def reference_maps(network: Network, clips: np.ndarray, motion: bool) -> dict[str, np.ndarray]:
    tensor = torch.from_numpy(clips)
    return {"saliency": network(tensor).numpy(), **({"motion": network.motion(tensor).numpy()} if motion else {})}


def require_pass(verdict: Verdict, name: str) -> None:
    if not verdict.passed:
        raise AccuracyError(
            f"{name} misses the accuracy gate by {verdict.excess:.4f} ({verdict}). "
            "Choose a milder mode, give more varied --calib footage, or raise --tolerance."
        )


@dataclass
class Checks:
    """Each reference is computed when it is first needed."""

    blueprint: Blueprint
    reporter: Reporter
    _checked_fp32: Engine | None = None

    @cached_property
    def clips(self) -> np.ndarray:
        return parity.probe_batch(self.blueprint.spec)

    @cached_property
    def reference(self) -> parity.Maps:
        """The reference network's maps of the probe clips."""
        network, spec = self.blueprint.network, self.blueprint.spec
        maps = reference_maps(network.streamed() if spec.stream else network, self.clips, spec.motion)
        if not all(np.isfinite(values).all() for values in maps.values()):
            raise AccuracyError("The checkpoint gives NaN even in FP32. Use one from before its training diverged.")
        return maps

    @cached_property
    def unrounded(self) -> parity.Maps:
        """What PyTorch gives for this engine's own network. Shared features make that differ from the reference."""
        if self.blueprint.spec.share_deep == 1:
            return self.reference
        return parity.maps_of(torch_engine(self.blueprint.module, self.blueprint.spec), self.clips)

    @cached_property
    def footage_clips(self) -> list[np.ndarray]:
        """A few clips of the footage, if there is any."""
        footage = self.blueprint.footage
        return [sample.pixels for sample in (footage.calibration + footage.gate)[:RANGE_CLIPS]] if footage else []

    @cached_property
    def range_clips(self) -> list[np.ndarray]:
        """The clips on which FP16 must not overflow."""
        return [probes.scene(self.blueprint.spec.size), probes.extremes(self.blueprint.spec.size), *self.footage_clips]

    @cached_property
    def gate(self) -> Gate:
        blueprint, fp32 = self.blueprint, self._checked_fp32
        assert blueprint.footage
        self.reporter.say(f"Running FP32 on the gate's {len(blueprint.footage.gate)} clips.")
        if fp32 is None or blueprint.spec.share_deep > 1:
            spec = replace(blueprint.spec, precision="fp32", share_deep=1, max_batch=1)
            module = deploy(blueprint.network, spec.size, spec.motion, spec.stream)
            fp32 = torch_engine(module.to(memory_format=torch.channels_last), spec)  # type: ignore[call-overload]
        return Gate(blueprint.footage.gate, fp32, blueprint.options.tolerance, self.reporter)

    def hold_fp32(self, engine: Engine) -> parity.Maps:
        """Before anything inexact is done, the FP32 graph must equal PyTorch. Returns its maps of the probe clips.

        Keep `engine` open, since the gate takes its reference from it: it is faster than PyTorch.
        """
        maps = parity.maps_of(engine, self.clips)
        difference = parity.compare(maps, self.unrounded)
        if not difference.within(replace(self.blueprint.spec, precision="fp32", share_deep=1)):
            raise AccuracyError(f"The FP32 graph is too far from PyTorch ({difference}). Check the libraries.")
        self._checked_fp32 = engine
        return maps

    def hold(
        self,
        written: Written,
        engine: Engine,
        how: str,
        verdict: Verdict | None = None,
        maps: parity.Maps | None = None,
    ) -> Spec:
        """Hold an engine to PyTorch, or if it is inexact to the gate. Returns its description with its drift.

        Give the gate's `verdict` and the `maps` of the probe clips where they are known already.
        """
        spec, name = self.blueprint.spec, written.path.name
        if spec.exact:
            difference = parity.check(maps or parity.maps_of(engine, self.clips), self.reference, spec, name)
            written.compared(difference, f"against PyTorch, {how}")
            return spec
        verdict = verdict or self.gate.judge(engine)
        require_pass(verdict, name)
        written.checked.append(f"{verdict}, {how}")
        written.details["gate"] = verdict.to_json()
        _picture_beside(written.draft).write_bytes(worst_frames(self.gate, verdict))
        return replace(spec, drift=parity.compare(maps or parity.maps_of(engine, self.clips), self.reference).mean)

    def hold_on_gpu(self, written: Written) -> Spec | None:
        """As `hold`, on the file itself. None if that cannot be done here, and then the report says why."""
        with written.unless_it_cannot_run("on a GPU"):
            device = f"cuda:{find_gpu(self.blueprint.options.device).index}"
            with Engine(written.draft, device) as engine:
                return self.hold(written, engine, f"on {device}")
        return None


def _picture_beside(draft: Path) -> Path:
    return draft.with_name("model.worst.png")
