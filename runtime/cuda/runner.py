"""Feeds a GPU program from pinned buffers, with copies overlapping compute."""

import itertools
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, Protocol

import numpy as np

from ..arrays import Array
from ..spec import STATES, Spec
from .array import DeviceArray
from .driver import Device, call
from .graphs import RECORDING, Launch
from .memory import GpuMemory
from .pool import Pool, byte_size, hand_over


class Program(Protocol):
    """The part that is particular to TensorRT, ONNX Runtime or PyTorch. It leaves its clean-up with the pool."""

    spec: Spec
    library: str

    def prepare(self, batch: int, addresses: Mapping[str, int], record: bool) -> Launch:
        """A function that queues one run of this batch size on the program's stream, on these fixed buffers.

        Only with `record` may it record a CUDA graph.
        """


class _Job:
    """A run on its way through a slot. Any thread may finish it, so a paused generator cannot block the slot."""

    def __init__(self, device: Device, done: Any, results: list[tuple[np.ndarray, np.ndarray]], in_use: object) -> None:
        self._device, self._done, self._results, self._in_use = device, done, results, in_use
        self._lock = threading.Lock()

    def finish(self) -> None:
        with self._lock:
            if self._done is not None:
                with self._device:
                    call("cuEventSynchronize", self._done)
                for target, pinned in self._results:
                    np.copyto(target, pinned)
                self._done, self._results, self._in_use = None, [], None


class _Slot:
    """One run's staging area, on the host and on the device."""

    def __init__(self, pool: Pool, spec: Spec) -> None:
        tensors = {name: tensor for name, tensor in (spec.inputs | spec.outputs).items() if name not in STATES}
        self.pinned = {name: pool.pinned(tensor) for name, tensor in tensors.items()}
        self.staged = {name: pool.memory(byte_size(tensor)) for name, tensor in tensors.items()}
        self.uploaded, self.computed, self.done = pool.event(), pool.event(), pool.event()
        self.job: _Job | None = None

    def drain(self) -> None:
        if self.job:
            self.job.finish()


class CudaRunner:
    """A graph needs fixed addresses, so the program has one set of buffers, and two slots take turns at it.

    Graphs are recorded here, for one clip and for a full batch, and never later: a recording and the application's
    other CUDA calls can break each other. The batch sizes between those two are queued kernel by kernel.
    """

    depth = 2
    works_after_fork = False

    def __init__(self, device: Device, load: Callable[[Pool, int], Program]) -> None:
        self.gpu, self.device = device, f"cuda:{device.index}"
        self._lock = threading.Lock()
        self._pool = pool = Pool(device)
        with RECORDING, device, ExitStack() as on_failure:
            on_failure.push(pool)
            self._upload, self._compute, self._download = pool.stream(), pool.stream(), pool.stream()
            self.memory = GpuMemory(pool, self._upload)
            self._program = load(pool, self._compute)
            self.spec, self.library = self._program.spec, self._program.library
            sizes = {name: byte_size(tensor) for name, tensor in (self.spec.inputs | self.spec.outputs).items()}
            self._bound = {name: pool.memory(size) for name, size in sizes.items()}
            for name, size in sizes.items():
                call("cuMemsetD8Async", self._bound[name], 0, size, self._compute)
            self._slots = [_Slot(pool, self.spec) for _ in range(self.depth)]
            self._turns = itertools.cycle(self._slots)
            self._start, self._stop = pool.event(timed=True), pool.event(timed=True)
            # The largest first, so that a smaller one can use the memory that it has set aside.
            self._launches = {
                batch: self._program.prepare(batch, self._bound, record=True)
                for batch in sorted({1, self.spec.max_batch}, reverse=True)
            }
            call("cuStreamSynchronize", self._compute)  # So that a library that cannot run fails now.
            on_failure.pop_all()

    def _launch(self, batch: int) -> Launch:
        if batch not in self._launches:
            with RECORDING:
                self._launches[batch] = self._program.prepare(batch, self._bound, record=False)
        return self._launches[batch]

    def state(self) -> DeviceArray:
        state = self.memory.empty(self.spec.outputs["next"].shape)
        self.memory.zero(state)
        return state

    def submit(self, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> Callable[[], None]:
        batch = len(next(iter(inputs.values())))
        with self._lock, self.gpu:
            slot = next(self._turns)
            slot.drain()
            launch = self._launch(batch)

            def on_device(name: str, array: Array) -> int:
                return array.address if isinstance(array, DeviceArray) else slot.staged[name]

            for name, array in inputs.items():
                if isinstance(array, np.ndarray):
                    slot.pinned[name][:batch] = array
                    call(
                        "cuMemcpyHtoDAsync",
                        slot.staged[name],
                        slot.pinned[name].ctypes.data,
                        array.nbytes,
                        self._upload,
                    )
            hand_over(slot.uploaded, self._upload, self._compute)
            for name, array in inputs.items():
                call("cuMemcpyDtoDAsync", self._bound[name], on_device(name, array), array.nbytes, self._compute)
            launch()
            for name, array in outputs.items():
                call("cuMemcpyDtoDAsync", on_device(name, array), self._bound[name], array.nbytes, self._compute)
            hand_over(slot.computed, self._compute, self._download)
            results = []
            for name, array in outputs.items():
                if isinstance(array, np.ndarray):
                    call(
                        "cuMemcpyDtoHAsync",
                        slot.pinned[name].ctypes.data,
                        slot.staged[name],
                        array.nbytes,
                        self._download,
                    )
                    results.append((array, slot.pinned[name][:batch]))
            call("cuEventRecord", slot.done, self._download)
            slot.job = _Job(self.gpu, slot.done, results, (inputs, outputs))
            return slot.job.finish

    def time_compute(self, batch: int) -> float:
        """Seconds that the GPU takes for one run on what its buffers hold, without any copy."""
        with self._lock, self.gpu:
            launch = self._launch(batch)
            call("cuEventRecord", self._start, self._compute)
            launch()
            call("cuEventRecord", self._stop, self._compute)
            call("cuEventSynchronize", self._stop)
            return float(call("cuEventElapsedTime", self._start, self._stop)) / 1000

    def close(self) -> None:
        with self._lock, RECORDING, self.gpu, self._pool:
            for slot in self._slots:
                slot.drain()
            for stream in (self._upload, self._compute, self._download):
                call("cuStreamSynchronize", stream)
            self._launches.clear()
