"""Creates GPU memory and CUDA streams, events and graphs, and frees them together."""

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
    """Creates CUDA resources, and frees them all when it is closed. Use and close it inside `with device:`.

    It returns addresses and streams as plain integers.
    """

    def __init__(self, device: Device) -> None:
        super().__init__()
        self.device = device

    def _destroy_on_close(self, handle: Any, destroy: str) -> Any:
        self.callback(call, destroy, handle)
        return handle

    def memory(self, size: int) -> int:
        """Allocate `size` bytes on the GPU, and return their address."""
        return int(self._destroy_on_close(call("cuMemAlloc", max(size, 1)), "cuMemFree"))

    def pinned(self, tensor: TensorSpec) -> np.ndarray:
        """Allocate an array in pinned (page-locked) host memory, which the GPU can copy asynchronously."""
        address = int(self._destroy_on_close(call("cuMemHostAlloc", byte_size(tensor), 0), "cuMemFreeHost"))
        content = (ctypes.c_byte * byte_size(tensor)).from_address(address)
        return np.ctypeslib.as_array(content).view(tensor.dtype).reshape(tensor.shape)

    def stream(self) -> int:
        flags = int(bindings().CUstream_flags.CU_STREAM_NON_BLOCKING)
        return int(self._destroy_on_close(call("cuStreamCreate", flags), "cuStreamDestroy"))

    def event(self, timed: bool = False) -> Any:
        flags = 0 if timed else int(bindings().CUevent_flags.CU_EVENT_DISABLE_TIMING)
        return self._destroy_on_close(call("cuEventCreate", flags), "cuEventDestroy")

    def graph(self, stream: int, enqueue: Launch) -> Launch:
        """Capture what `enqueue` puts on `stream` as a CUDA graph, and return a function that replays it.

        If the capture fails, return `enqueue` itself.
        """
        # Run once first, because libraries set themselves up on their first run, which cannot be captured.
        enqueue()
        call("cuStreamSynchronize", stream)

        def capture() -> Launch:
            # The relaxed mode lets the garbage collector free GPU memory during the capture.
            call("cuStreamBeginCapture", stream, relaxed_capture())
            enqueue()
            graph = self._destroy_on_close(call("cuStreamEndCapture", stream), "cuGraphDestroy")
            executable = self._destroy_on_close(call("cuGraphInstantiate", graph, 0), "cuGraphExecDestroy")
            return lambda: call("cuGraphLaunch", executable, stream)

        return record_or_enqueue(stream, capture, enqueue)


def wait_for_stream(event: Any, source: int, target: int) -> None:
    """Make later work on the stream `target` wait for the work that is now queued on the stream `source`."""
    call("cuEventRecord", event, source)
    call("cuStreamWaitEvent", target, event, 0)
