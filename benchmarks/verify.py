"""Comparing the maps of each engine or baseline in a benchmark with the maps of its network in PyTorch FP32."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cache
from typing import Any

import numpy as np

from export import parity
from export.cross_check import ask_polygraphy, make_case, reproduction_folder
from export.forms import deploy
from export.reference import reference_maps, torch_engine
from mamnet.base import Network
from runtime import Engine
from runtime.spec import PLAN_SUFFIXES

from .contenders import Contender, Runner


def synthetic_clips(size: int, batch: int) -> np.ndarray:
    """Return a batch of synthetic clips. They all differ, so that a mix-up between clips is detected."""
    return np.stack([parity.synthetic_clip(size, seed) for seed in range(batch)])


class Verifier:
    """Measures contenders' errors. `networks` maps each value of `Contender.network` to the network in PyTorch."""

    def __init__(self, networks: Mapping[str, Network], size: int) -> None:
        self._networks = networks
        self._size = size
        self._expected = cache(self._run_reference)

    def verify(self, contender: Contender, runner: Runner) -> dict[str, Any]:
        """Return the `error` and `parity` entries of the contender's row.

        `parity` says whether one of our engines is within its tolerance, and is None for a baseline. The runner must
        have been opened on the first synthetic clip.
        """
        engine = runner.engine
        if not contender.ours or engine is None:
            error = parity.compare({"saliency": runner.maps()}, self._expected(contender.network, 1))
            return {"error": asdict(error), "parity": None}
        spec, errors = engine.spec, {}
        # Check both one clip and a full batch, because they use different GPU kernels and CUDA graphs.
        for batch in sorted({1, spec.max_batch}):
            expected = self._expected(contender.network, batch, spec.stream, spec.motion)
            maps = parity.maps_of(engine, synthetic_clips(self._size, batch))
            errors[batch] = parity.compare_worst_clip(maps, expected, spec)
            if not errors[batch].within(spec):
                fields = {"error": asdict(errors[batch]), "parity": False}
                if contender.path.suffix.lower() in PLAN_SUFFIXES:
                    fields["second_opinion"] = self._run_in_polygraphy(contender, engine, batch, expected)
                return fields
        return {"error": asdict(errors[1]), "parity": True}

    def _run_reference(self, name: str, batch: int, stream: bool = False, motion: bool = False) -> parity.Maps:
        network = self._networks[name].streamed() if stream else self._networks[name]
        # Run one clip at a time, because a large batch would take many gigabytes.
        results = [reference_maps(network, clip[None], motion) for clip in synthetic_clips(self._size, batch)]
        return {output: np.concatenate([maps[output] for maps in results]) for output in results[0]}

    def _run_in_polygraphy(self, contender: Contender, engine: Engine, batch: int, expected: parity.Maps) -> str:
        """Run a failed plan in NVIDIA's Polygraphy, and say whether the plan or our runtime is at fault."""
        # The metadata of a plan that another tool built does not name the TensorRT version, so fill that in.
        spec = replace(engine.spec, built_by=engine.backend.library)

        def on_cpu() -> Engine:
            return torch_engine(deploy(self._networks[contender.network], spec.size, spec.motion, spec.stream), spec)

        case = make_case(spec, synthetic_clips(self._size, batch), expected, on_cpu)
        return ask_polygraphy(contender.path, None, spec, contender.device, case, reproduction_folder(contender.path))
