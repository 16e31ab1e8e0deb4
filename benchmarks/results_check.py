"""Whether a contender's maps are the reference network's."""

from dataclasses import asdict, replace
from functools import cache
from typing import Any

import numpy as np

from export import parity, probes
from export.checks import reference_maps, torch_engine
from export.deploy import deploy
from export.evidence import evidence_folder
from export.second_opinion import ask_polygraphy, make_case
from mamnet.base import Network
from runtime import Engine
from runtime.spec import PLAN_SUFFIXES, Spec

from .contenders import Contender, Runner


class ResultsCheck:
    def __init__(self, network: Network, size: int, stock: Network | None = None) -> None:
        """`stock` is the baselines' network, if that is another."""
        self._network, self._size, self._stock = network, size, stock or network
        self._reference = cache(self._compute_reference)

    def _clips(self, batch: int) -> np.ndarray:
        return np.stack([probes.scene(self._size, seed) for seed in range(batch)])

    def _compute_reference(self, network: Network, batch: int, stream: bool, motion: bool) -> parity.Maps:
        return reference_maps(network.streamed() if stream else network, self._clips(batch), motion)

    def fields(self, contender: Contender, runner: Runner) -> dict[str, Any]:
        """A row's `error` and, for our engines, `parity`. The runner must be open on the first probe clip."""
        engine = runner.engine if contender.ours else None
        if engine is None:
            error = parity.compare({"saliency": runner.maps()}, self._reference(self._stock, 1, False, False))
            return {"error": asdict(error), "parity": None}
        # One clip and a batch run on different kernels.
        errors = {batch: self._error(engine, batch) for batch in sorted({1, min(engine.spec.max_batch, 2)})}
        missed = [batch for batch, error in errors.items() if not error.within(engine.spec)]
        fields = {"error": asdict(errors[missed[0] if missed else 1]), "parity": not missed}
        if missed and contender.path.suffix.lower() in PLAN_SUFFIXES:
            fields["second_opinion"] = self._second_opinion(contender, engine, missed[0])
        return fields

    def _error(self, engine: Engine, batch: int) -> parity.Difference:
        return parity.compare(parity.maps_of(engine, self._clips(batch)), self._expected(engine.spec, batch))

    def _expected(self, spec: Spec, batch: int) -> parity.Maps:
        return self._reference(self._network, batch, spec.stream, spec.motion)

    def _second_opinion(self, contender: Contender, engine: Engine, batch: int) -> str:
        spec = replace(engine.spec, built_by=engine.backend.library)  # Another tool's plan does not name its builder.

        def on_cpu() -> Engine:
            return torch_engine(deploy(self._network, spec.size, spec.motion, spec.stream), spec)

        case = make_case(spec, self._clips(batch), self._expected(spec, batch), on_cpu)
        return ask_polygraphy(contender.path, None, spec, contender.device, case, evidence_folder(contender.path)).text
