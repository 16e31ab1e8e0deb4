"""A back end that many threads may use, and that any of them may close."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from .arrays import Array
from .backends import Backend
from .errors import AccuracyError, InputError
from .forks import after_fork, never_free

Wait = Callable[[], None]


class Session:
    def __init__(self, backend: Backend) -> None:
        self.spec, self.depth, self._backend = backend.spec, backend.depth, backend
        self._users, self._idle = 0, threading.Condition()
        self._refusal = ""  # Why it cannot be used any more.
        self._free = weakref.finalize(self, backend.close)
        _SESSIONS.add(self)

    def inherit(self) -> None:
        """In a forked child, where the back end stays the parent's to free."""
        if self._free.detach():
            never_free(self._backend)
            if self._users or not self._backend.works_after_fork:
                self._refusal = "This engine was opened before the process forked. Open one in each process."
        self._users, self._idle = 0, threading.Condition()

    def close(self) -> None:
        with self._idle:
            self._refusal = "This engine is closed. Open a new one."
            self._idle.wait_for(lambda: not self._users)
            self._free()

    @contextmanager
    def use(self) -> Iterator[Backend]:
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

    def submit(self, inputs: dict[str, Array], outputs: dict[str, Array]) -> Wait:
        """Start a run. The returned function waits until `outputs` are filled, and fails if they are not finite."""
        check = np.empty(self.spec.outputs["check"].at(len(next(iter(inputs.values())))), np.float32)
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
