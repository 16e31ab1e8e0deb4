"""The back end for any library that computes on the CPU."""

import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from ..arrays import Array
from ..spec import Spec

Run = Callable[[dict[str, np.ndarray]], Mapping[str, np.ndarray]]

# Inside a container, this folder is the container's own control group.
CGROUP = Path("/sys/fs/cgroup")
# The files that give a CPU quota and its period, in cgroup v2 and in cgroup v1.
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])


def usable_cores() -> int:
    """The number of cores that this process can keep busy, given its CPU affinity and its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # Without a limit, the quota is "max" in v2 and -1 in v1.
            quota, period = (int(word) for name in names for word in (CGROUP / name).read_text().split())
            if quota > 0:
                return min(cores, math.ceil(quota / period))
    return cores


class CpuRunner:
    """A `Backend` around `run`, a function from named input arrays to named output arrays."""

    device = "cpu"
    max_in_flight = 1

    def __init__(self, spec: Spec, library: str, run: Run, works_after_fork: bool = False) -> None:
        self.spec = spec
        self.library = library
        self.run = run
        self.works_after_fork = works_after_fork

    def submit(self, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> Callable[[], None]:
        results = self.run({name: np.ascontiguousarray(array) for name, array in inputs.items()})
        for name, target in outputs.items():
            np.copyto(np.asarray(target), results[name])
        return lambda: None

    def new_state(self) -> np.ndarray:
        return np.zeros(self.spec.outputs["next"].shape, np.float32)

    def close(self) -> None:
        del self.run
