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

_LEGACY_STREAM = 1  # CUDA's handle for the default stream.

# Reclaiming the memory that callers have dropped needs a wait for the whole device, so it is put off until there is
# this much of it.
RECLAIM_BLOCKS = 16
RECLAIM_BYTES = 128 * 2**20
MAX_SPARE_BYTES = 256 * 2**20  # Beyond this, the spare blocks are freed when none has the size that is needed.


class GpuMemory:
    """The `Memory` protocol on a GPU. It uses another stream than the network does, so it never waits for a run."""

    def __init__(self, resources: CudaResources, stream: int) -> None:
        self.gpu, self._stream = resources.device, stream
        self._recycler = Recycler(self.gpu)
        resources.callback(self._recycler.close)
        self._filled, self._lock = resources.event(), threading.Lock()

    def borrow(self, array: object, stream: int | None = None) -> StridedArray:
        """View another library's array, and make `stream` (by default our own) wait for the kernels that fill it."""
        stream = stream or self._stream
        with self._lock, self.gpu:
            # An array that names no stream was filled on the default one.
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

    A caller may drop an array before its kernels, on streams unknown to us, have read it. So a block that a caller has
    had is reused only after a wait for the whole device. The blocks that only we use are idle when we drop them.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._closed = False
        self._dropped: deque[_Block] = deque()  # The garbage collector appends to this, and must not take the lock.
        self._maybe_in_use: list[_Block] = []
        self._spare: defaultdict[int, list[int]] = defaultdict(list)  # Addresses for each size.

    def take(self, size: int, for_caller: bool) -> Lease:
        size = max(size, 1)
        with self._lock:
            while self._dropped:
                block = self._dropped.popleft()
                if block.for_caller:
                    self._maybe_in_use.append(block)
                else:
                    self._spare[block.size].append(block.address)
            address = self._spare[size].pop() if self._spare[size] else self._reclaim_or_allocate(size)
        lease = Lease(address)
        weakref.finalize(lease, self._drop, _Block(address, size, for_caller)).atexit = False  # type: ignore[misc]
        return lease

    def close(self) -> None:
        """Free what is not leased. The rest is freed as it is dropped."""
        with self._lock:
            self._closed = True
            self._dropped += self._maybe_in_use
            self._dropped += (_Block(address, size, False) for size, spare in self._spare.items() for address in spare)
            self._maybe_in_use.clear()
            self._spare.clear()
        self._free_dropped()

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
            if sum(other * len(spare) for other, spare in self._spare.items()) > MAX_SPARE_BYTES:
                while self._spare:
                    for address in self._spare.popitem()[1]:
                        call("cuMemFree", address)
            return int(call("cuMemAlloc", size))

    def _drop(self, block: _Block) -> None:
        self._dropped.append(block)
        if self._closed:
            self._free_dropped()

    def _free_dropped(self) -> None:
        with self._device, suppress(IndexError):  # Another thread may take the last one.
            while True:
                call("cuMemFree", self._dropped.popleft().address)
