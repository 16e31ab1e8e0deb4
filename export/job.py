"""What the steps of one export share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from calibration.footage import Footage
from calibration.gate import Gate, Verdict
from calibration.picture import worst_frames
from mamnet.base import Network
from runtime import AccuracyError, Engine
from runtime.backends.pytorch import eager_runner
from runtime.spec import Spec

from . import parity, probes
from .deploy import deploy
from .forms.common import Deployed
from .gpu import find_gpu
from .options import Options
from .report import Written

ON_CPU = "on the CPU"
SIMULATED = "with the GPU's arithmetic simulated on the CPU"


def torch_engine(module: Callable[..., tuple[torch.Tensor, ...]], spec: Spec) -> Engine:
    """A deployment module behind the `Engine` interface."""
    return Engine(eager_runner(module, spec))


@torch.no_grad()
def reference_maps(network: Network, clips: np.ndarray, motion: bool) -> dict[str, np.ndarray]:
    tensor = torch.from_numpy(clips)
    return {"saliency": network(tensor).numpy(), **({"motion": network.motion(tensor).numpy()} if motion else {})}


@dataclass
class Job:
    options: Options
    network: Network
    module: Deployed
    spec: Spec
    footage: Footage | None
    staging: Path
    say: Callable[[str], None]

    @cached_property
    def clips(self) -> np.ndarray:
        return parity.probe_batch(self.spec)

    @cached_property
    def reference(self) -> parity.Maps:
        """The reference network's maps of the probe clips."""
        maps = reference_maps(
            self.network.streamed() if self.spec.stream else self.network, self.clips, self.spec.motion
        )
        if not all(np.isfinite(values).all() for values in maps.values()):
            raise AccuracyError("The checkpoint gives NaN even in FP32. Use one from before its training diverged.")
        return maps

    @cached_property
    def unrounded(self) -> parity.Maps:
        """What PyTorch gives for this engine's own network. Shared features make that differ from the reference."""
        if self.spec.share_deep == 1:
            return self.reference
        return parity.maps_of(torch_engine(self.module, self.spec), self.clips)

    @cached_property
    def range_clips(self) -> list[np.ndarray]:
        """The clips on which FP16 must not overflow."""
        samples = (self.footage.calibration + self.footage.gate)[:8] if self.footage else []
        return [probes.scene(self.spec.size), probes.extremes(self.spec.size), *(sample.pixels for sample in samples)]

    @cached_property
    def gate(self) -> Gate:
        assert self.footage
        self.say(f"Running FP32 on the gate's {len(self.footage.gate)} clips.")
        spec = replace(self.spec, precision="fp32", share_deep=1, max_batch=1)
        exact = deploy(self.network, spec.size, spec.motion, spec.stream).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        return Gate(self.footage.gate, torch_engine(exact, spec), self.options.tolerance)

    def new_file(self, name: str) -> Written:
        return Written(Path(self.options.out) / name)

    def draft_of(self, written: Written) -> Path:
        return self.staging / written.path.name

    def check_rewrites(self, engine: Engine) -> parity.Maps:
        """Before anything inexact is done, the FP32 form must equal PyTorch's. Returns its maps of the probe clips."""
        maps = parity.maps_of(engine, self.clips)
        error = parity.compare(maps, self.unrounded)
        if not error.within(replace(self.spec, precision="fp32", share_deep=1)):
            raise AccuracyError(f"The FP32 graph is too far from PyTorch ({error}). Check the libraries.")
        return maps

    def check(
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
        if self.spec.exact:
            maps = maps or parity.maps_of(engine, self.clips)
            written.compared(
                parity.check(maps, self.reference, self.spec, written.path.name), f"against PyTorch, {how}"
            )
            return self.spec
        verdict = self.pass_gate(verdict or self.gate.judge(engine), written.path.name)
        written.checked.append(f"{verdict}, {how}")
        figures = ("s_loss", "disagreement", "motion_disagreement", "mean_difference", "limit")
        written.details["gate"] = {name: getattr(verdict, name) for name in figures} | {"clips": len(verdict.maps)}
        (self.staging / "model.worst.png").write_bytes(worst_frames(self.gate, verdict))
        maps = maps or parity.maps_of(engine, self.clips)
        return replace(self.spec, drift=parity.compare(maps, self.reference).mean)

    def check_on_gpu(self, written: Written) -> Spec | None:
        """As `check`, on the file itself. None if that cannot be done here, and then the report says why."""
        with written.unless_it_cannot_run("on a GPU"):
            device = f"cuda:{find_gpu(self.options.device).index}"
            with Engine(self.draft_of(written), device) as engine:
                return self.check(written, engine, f"on {device}")
        return None

    def pass_gate(self, verdict: Verdict, name: str) -> Verdict:
        if not verdict.passed:
            raise AccuracyError(
                f"{name} misses the accuracy gate by {verdict.excess:.4f} ({verdict}). "
                "Choose a milder mode, give more varied --calib footage, or raise --tolerance."
            )
        return verdict
