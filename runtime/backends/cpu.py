"""The back end for any library that computes on the CPU."""

import os
from collections.abc import Callable, Mapping

import numpy as np

from ..arrays import Array
from ..spec import Spec

Run = Callable[[dict[str, np.ndarray]], Mapping[str, np.ndarray]]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class CpuRunner:
    device = "cpu"
    depth = 1

    def __init__(self, spec: Spec, library: str, run: Run, works_after_fork: bool = False) -> None:
        self.spec, self.library, self.run, self.works_after_fork = spec, library, run, works_after_fork

    def submit(self, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> Callable[[], None]:
        results = self.run({name: np.ascontiguousarray(array) for name, array in inputs.items()})
        for name, target in outputs.items():
            np.copyto(np.asarray(target), results[name])
        return lambda: None

    def state(self) -> np.ndarray:
        return np.zeros(self.spec.outputs["next"].shape, np.float32)

    def close(self) -> None:
        del self.run
