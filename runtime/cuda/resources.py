"""Memory, streams, events and graphs that are freed together."""

import ctypes
import math
from contextlib import ExitStack
from typing import Any

import numpy as np

from ..spec import TensorSpec
from .driver import Device, bindings, call, relaxed_capture
from .graphs import Launch, record_or_enqueue


def byte_size(tensor: TensorSpec) -> int:
    return math.prod(tensor.shape) * np.dtype(tensor.dtype).itemsize


class CudaResources(ExitStack):
    """Owns CUDA resources. Use and close it inside `with device:`. Addresses and streams are plain integers."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self.device = device

    def _own(self, handle: Any, destroy: str) -> Any:
        self.callback(call, destroy, handle)
        return handle

    def memory(self, size: int) -> int:
        return int(self._own(call("cuMemAlloc", max(size, 1)), "cuMemFree"))

    def pinned(self, tensor: TensorSpec) -> np.ndarray:
        address = int(self._own(call("cuMemHostAlloc", byte_size(tensor), 0), "cuMemFreeHost"))
        content = (ctypes.c_byte * byte_size(tensor)).from_address(address)
        return np.ctypeslib.as_array(content).view(tensor.dtype).reshape(tensor.shape)

    def stream(self) -> int:
        flags = int(bindings().CUstream_flags.CU_STREAM_NON_BLOCKING)
        return int(self._own(call("cuStreamCreate", flags), "cuStreamDestroy"))

    def event(self, timed: bool = False) -> Any:
        flags = 0 if timed else int(bindings().CUevent_flags.CU_EVENT_DISABLE_TIMING)
        return self._own(call("cuEventCreate", flags), "cuEventDestroy")

    def graph(self, stream: int, enqueue: Launch) -> Launch:
        """Record what `enqueue` puts on `stream` as a CUDA graph, and return a function that replays it.

        If the recording fails, return `enqueue` itself.
        """
        # Libraries set themselves up on their first run, which cannot be recorded.
        enqueue()
        call("cuStreamSynchronize", stream)

        def record() -> Launch:
            # The relaxed mode lets the garbage collector free GPU memory during the recording.
            call("cuStreamBeginCapture", stream, relaxed_capture())
            enqueue()
            graph = self._own(call("cuStreamEndCapture", stream), "cuGraphDestroy")
            runnable = self._own(call("cuGraphInstantiate", graph, 0), "cuGraphExecDestroy")
            return lambda: call("cuGraphLaunch", runnable, stream)

        return record_or_enqueue(stream, record, enqueue)


def wait_for_stream(event: Any, source: int, target: int) -> None:
    """Make later work on the stream `target` wait for the work that is now queued on the stream `source`."""
    call("cuEventRecord", event, source)
    call("cuStreamWaitEvent", target, event, 0)
