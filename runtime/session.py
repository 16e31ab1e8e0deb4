"""`Session` wraps a back end (the library that runs the network), so that any thread may use it or close it."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from .arrays import Array, HostMemory, Memory
from .backends import Backend
from .cuda.array import is_gpu_array
from .cuda.runner import CudaRunner
from .errors import AccuracyError, InputError
from .forks import after_fork, never_free

Wait = Callable[[], None]


class Session:
    """Counts the threads that are using a back end, so that closing waits for them. It also checks every result."""

    def __init__(self, backend: Backend) -> None:
        self.spec = backend.spec
        self.max_in_flight = backend.max_in_flight
        self._backend = backend
        self._users = 0
        self._idle = threading.Condition()
        self._refusal = ""  # Once the back end cannot be used any more, this is the error message.
        self._free = weakref.finalize(self, backend.close)
        _SESSIONS.add(self)

    def inherit(self) -> None:
        """Reset the session in a forked child. Only the parent may free the back end."""
        if self._free.detach():
            never_free(self._backend)
            if self._users or not self._backend.works_after_fork:
                self._refusal = "This engine was opened before the process forked. Open one in each process."
        self._users = 0
        self._idle = threading.Condition()

    def close(self) -> None:
        with self._idle:
            self._refusal = "This engine is closed. Open a new one."
            self._idle.wait_for(lambda: not self._users)
            self._free()

    @contextmanager
    def use(self) -> Iterator[Backend]:
        """Keep the back end open until the block ends. This raises InputError if it is closed already."""
        with self._idle:
            if self._refusal:
                raise InputError(self._refusal)
            self._users += 1
        try:
            yield self._backend
        finally:
            with self._idle:
                self._users -= 1
                self._idle.notify_all()

    def memory_of(self, pixels: object) -> Memory:
        """Return the `Memory`, host or GPU, that holds `pixels`. Their maps are allocated there too."""
        if not is_gpu_array(pixels):
            return HostMemory()
        if isinstance(self._backend, CudaRunner):
            return self._backend.memory
        raise InputError('The pixels are on a GPU and the engine on the CPU. Copy them, or pass device="cuda".')

    def submit(self, inputs: dict[str, Array], outputs: dict[str, Array]) -> Wait:
        """Start a run. The returned function waits until `outputs` are filled, and raises if they are not finite."""
        batch_size = len(next(iter(inputs.values())))
        # The network's small `check` output summarises its maps, so a NaN is noticed without downloading them.
        check = np.empty(self.spec.outputs["check"].at(batch_size), np.float32)
        with self.use() as backend:
            finish = backend.submit(inputs, {**outputs, "check": check})

        def wait() -> None:
            finish()
            if not np.isfinite(check).all():
                raise AccuracyError(
                    "The engine's result is not finite, so there is no map. "
                    "Export it again in FP32, or with these frames as --calib."
                )

        return wait


_SESSIONS: weakref.WeakSet[Session] = weakref.WeakSet()


@after_fork
def _inherit_all() -> None:
    for session in _SESSIONS:
        session.inherit()
