"""GPU memory that is used again and again, so that a steady series of calls allocates none."""

import threading
import weakref
from collections import defaultdict, deque
from contextlib import suppress
from typing import NamedTuple

from .driver import Device, call
from .graphs import RECORDING

# Memory that callers have dropped is reclaimed once there is this much of it, to share the cost of the wait.
RECLAIM_BLOCKS, RECLAIM_BYTES = 16, 128 * 2**20
MOST_SPARE_BYTES = 256 * 2**20  # Kept for other sizes than the one in demand.


class _Block(NamedTuple):
    address: int
    size: int
    for_caller: bool


class Lease:
    """A block of memory, which returns to its recycler with the last reference to this."""

    def __init__(self, address: int) -> None:
        self.address = address


class Recycler:
    """A caller may drop an array while its kernels, on streams unknown to us, have yet to read it. So a block that a
    caller has had is used again only after a wait for the whole device. Our own blocks are idle when dropped.
    """

    def __init__(self, device: Device) -> None:
        self._device, self._lock, self._closed = device, threading.Lock(), False
        self._dropped: deque[_Block] = deque()  # The garbage collector fills it, and so cannot take the lock.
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
                with RECORDING:
                    call("cuCtxSynchronize")
                for block in waiting:
                    self._spare[block.size].append(block.address)
                waiting.clear()
            if self._spare[size]:
                return self._spare[size].pop()
            if sum(other * len(spare) for other, spare in self._spare.items()) > MOST_SPARE_BYTES:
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
