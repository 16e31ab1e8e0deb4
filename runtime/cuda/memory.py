"""An engine's arrays in GPU memory: allocating them from reused blocks, and copying between them."""

import math
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from .array import DeviceArray, StridedArray, borrow
from .driver import Device, bindings, call
from .graphs import CAPTURE_LOCK
from .resources import CudaResources, wait_for_stream

_LEGACY_STREAM = 1  # This is CUDA's handle for its default stream.

# Reusing the blocks that callers have released needs a wait for the whole device. That wait is put off until there are
# this many such blocks, or this many bytes in them.
RECLAIM_BLOCKS = 16
RECLAIM_BYTES = 128 * 2**20
# When no spare block has the size that is needed, all spare blocks are freed if together they exceed this size.
MAX_SPARE_BYTES = 256 * 2**20


class GpuMemory:
    """Allocates and copies arrays on a GPU, as `runtime.arrays.Memory` specifies.

    Its CUDA stream is not the stream that runs the network, so a copy never waits for a run.
    """

    def __init__(self, resources: CudaResources, stream: int) -> None:
        self.gpu, self._stream = resources.device, stream
        self._recycler = Recycler(self.gpu)
        resources.callback(self._recycler.close)
        self._filled, self._lock = resources.event(), threading.Lock()

    def borrow(self, array: object, stream: int | None = None) -> StridedArray:
        """View another library's array, and make `stream` wait for the kernels that fill the array.

        `stream` defaults to the CUDA stream that this object copies on.
        """
        stream = stream or self._stream
        with self._lock, self.gpu:
            # Also wait for CUDA's default stream, which is what fills an array whose interface names no stream.
            wait_for_stream(self._filled, _LEGACY_STREAM, stream)
            return borrow(array, self.gpu, stream)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32, for_caller: bool = False) -> DeviceArray:
        """Allocate an array, which may outlive the engine. Set `for_caller` if the application will receive it."""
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
        """Copy `count` evenly spaced rows of each frame to the host."""
        height, width = frames.shape[1:3]
        rows = np.empty((len(frames), count, width, 3), np.uint8)
        row_bytes = width * 3
        step = height // count
        cuda = bindings()
        # The frames are contiguous, so the rows are evenly spaced across all of them, and one strided copy is enough.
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


class _Block(NamedTuple):
    address: int
    size: int
    for_caller: bool


class Lease:
    """A block of GPU memory. It returns to its recycler when this object is garbage collected."""

    def __init__(self, address: int) -> None:
        self.address = address


class Recycler:
    """An allocator that reuses blocks, so that a steady series of calls allocates no GPU memory.

    The application may release an array while its kernels are still reading it, on CUDA streams unknown to us. So a
    block that was returned to the application is reused only after a wait for the whole device. A block that only the
    engine used is idle when it is released, and is reused at once.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._closed = False
        self._released: deque[_Block] = deque()  # The garbage collector appends here, so it must work without the lock.
        self._maybe_in_use: list[_Block] = []
        self._spare: defaultdict[int, list[int]] = defaultdict(list)  # It maps a size to the addresses of idle blocks.

    def take(self, size: int, for_caller: bool) -> Lease:
        """Lease a block of `size` bytes. Set `for_caller` if the application will receive it."""
        size = max(size, 1)
        with self._lock:
            while self._released:
                block = self._released.popleft()
                if block.for_caller:
                    self._maybe_in_use.append(block)
                else:
                    self._spare[block.size].append(block.address)
            address = self._spare[size].pop() if self._spare[size] else self._reclaim_or_allocate(size)
        lease = Lease(address)
        weakref.finalize(lease, self._release, _Block(address, size, for_caller)).atexit = False  # type: ignore[misc]
        return lease

    def close(self) -> None:
        """Free every block that is not leased. From now on, a leased block is freed as soon as it is released."""
        with self._lock:
            self._closed = True
            self._released += self._maybe_in_use
            self._released += (_Block(address, size, False) for size, spare in self._spare.items() for address in spare)
            self._maybe_in_use.clear()
            self._spare.clear()
        self._free_released()

    def _reclaim_or_allocate(self, size: int) -> int:
        waiting = self._maybe_in_use
        with self._device:
            if len(waiting) >= RECLAIM_BLOCKS or sum(block.size for block in waiting) >= RECLAIM_BYTES:
                with CAPTURE_LOCK:
                    call("cuCtxSynchronize")
                for block in waiting:
                    self._spare[block.size].append(block.address)
                waiting.clear()
            if self._spare[size]:
                return self._spare[size].pop()
            if sum(block_size * len(spare) for block_size, spare in self._spare.items()) > MAX_SPARE_BYTES:
                while self._spare:
                    for address in self._spare.popitem()[1]:
                        call("cuMemFree", address)
            return int(call("cuMemAlloc", size))

    def _release(self, block: _Block) -> None:
        self._released.append(block)
        if self._closed:
            self._free_released()

    def _free_released(self) -> None:
        with self._device, suppress(IndexError):  # Another thread may empty the queue at any time.
            while True:
                call("cuMemFree", self._released.popleft().address)
