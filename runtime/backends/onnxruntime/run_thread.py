"""One thread that makes calls on behalf of all others."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future


class RunThread:
    """Unlike a ThreadPoolExecutor, it goes on serving an application's threads after its main thread has ended."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], None], Future[None]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="mam-onnxruntime", daemon=True).start()

    def call(self, function: Callable[[], None]) -> None:
        """Returns when `function` has, and raises what it raises."""
        done: Future[None] = Future()
        self._calls.put((function, done))
        try:
            done.result()
        finally:
            done.exception()  # After Ctrl-C too, the call must end before its buffers are used again or freed.

    def stop(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        for function, done in iter(self._calls.get, None):
            try:
                done.set_result(function())
            except Exception as error:
                done.set_exception(error)
