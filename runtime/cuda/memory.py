"""An engine's arrays in GPU memory, and the copies between them."""

import math
import threading
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from .array import DeviceArray, StridedArray, borrow
from .driver import bindings, call
from .pool import Pool, hand_over
from .recycler import Recycler

_LEGACY_STREAM = 1


class GpuMemory:
    """The GPU's `Memory`. It works on a stream that the network does not run on, so it never waits for a run."""

    def __init__(self, pool: Pool, stream: int) -> None:
        self.gpu, self._stream = pool.device, stream
        self._recycler = Recycler(self.gpu)
        pool.callback(self._recycler.close)
        self._filled, self._lock = pool.event(), threading.Lock()

    def borrow(self, array: object, stream: int | None = None) -> StridedArray:
        """A view of another library's array. Our own work, or else that on `stream`, waits for whatever fills it."""
        stream = stream or self._stream
        with self._lock, self.gpu:
            # An array that names no stream was filled on the default one.
            hand_over(self._filled, _LEGACY_STREAM, stream)
            return borrow(array, self.gpu, stream)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32, for_caller: bool = False) -> DeviceArray:
        """It may outlive the engine."""
        lease = self._recycler.take(math.prod(shape) * np.dtype(dtype).itemsize, for_caller)
        return DeviceArray(lease.address, shape, np.dtype(dtype), self.gpu, lease)

    def concatenate(self, parts: Sequence[DeviceArray], target: DeviceArray) -> None:
        address = target.address
        with self.gpu:
            for part in parts:
                call("cuMemcpyDtoDAsync", address, part.address, part.nbytes, self._stream)
                address += part.nbytes
            call("cuStreamSynchronize", self._stream)

    def zero(self, target: DeviceArray) -> None:
        with self.gpu:
            call("cuMemsetD8Async", target.address, 0, target.nbytes, self._stream)
            call("cuStreamSynchronize", self._stream)

    def read_rows(self, frames: DeviceArray, count: int) -> np.ndarray:
        size = frames.shape[1]
        rows = np.empty((len(frames), count, size, 3), np.uint8)
        row_bytes, step, cuda = size * 3, size // count, bindings()
        # The frames lie end to end, so the rows are evenly spaced through all of them, and one copy takes them.
        copy = cuda.CUDA_MEMCPY2D()
        copy.srcMemoryType = cuda.CUmemorytype.CU_MEMORYTYPE_DEVICE
        copy.srcDevice, copy.srcPitch = frames.address + step // 2 * row_bytes, step * row_bytes
        copy.dstMemoryType = cuda.CUmemorytype.CU_MEMORYTYPE_HOST
        copy.dstHost, copy.dstPitch = rows.ctypes.data, row_bytes
        copy.WidthInBytes, copy.Height = row_bytes, len(frames) * count
        with self.gpu:
            call("cuMemcpy2DAsync", copy, self._stream)
            call("cuStreamSynchronize", self._stream)
        return rows
