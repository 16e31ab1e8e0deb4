"""The back end for any library that computes on a GPU. It overlaps the copies to and from the host with compute."""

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
from .graphs import CAPTURE_LOCK, Launch
from .memory import GpuMemory
from .resources import CudaResources, byte_size, wait_for_stream


class Program(Protocol):
    """The part of a `CudaRunner` that is specific to TensorRT, ONNX Runtime or PyTorch.

    A program is created with the runner's `CudaResources` and its CUDA stream for compute. It registers its clean-up
    with those resources.
    """

    spec: Spec
    library: str

    def prepare(self, batch: int, addresses: Mapping[str, int], record: bool) -> Launch:
        """Return a function that queues one run of this batch size on the program's CUDA stream.

        `addresses` maps each input and output to its fixed GPU buffer. The program may capture a CUDA graph only if
        `record` is true.
        """


class _Job:
    """A run in progress.

    Any thread may finish it. A caller may never ask for its result, for example by abandoning `Engine.stream`, so the
    next run that needs its slot must be able to finish it.

    `done` is the CUDA event that marks the run's end. `results` pairs each of the caller's output arrays with the
    pinned buffer that is copied into it. `in_use` keeps the run's arrays alive until the run has finished.
    """

    def __init__(self, gpu: Device, done: Any, results: list[tuple[np.ndarray, np.ndarray]], in_use: object) -> None:
        self._gpu, self._done, self._results, self._in_use = gpu, done, results, in_use
        self._lock = threading.Lock()

    def finish(self) -> None:
        """Wait for the run, and copy its results to the caller's arrays. A second call does nothing."""
        with self._lock:
            if self._done is not None:
                with self._gpu:
                    call("cuEventSynchronize", self._done)
                for target, pinned in self._results:
                    np.copyto(target, pinned)
                self._done, self._results, self._in_use = None, [], None


class _Slot:
    """The staging buffers of one run: `pinned` in host memory, and `staged` on the GPU."""

    def __init__(self, resources: CudaResources, spec: Spec) -> None:
        tensors = {name: tensor for name, tensor in (spec.inputs | spec.outputs).items() if name not in STATES}
        self.pinned = {name: resources.pinned(tensor) for name, tensor in tensors.items()}
        self.staged = {name: resources.memory(byte_size(tensor)) for name, tensor in tensors.items()}
        self.uploaded, self.computed, self.done = resources.event(), resources.event(), resources.event()
        self.job: _Job | None = None

    def drain(self) -> None:
        """Finish the run that last used this slot, so that its buffers can be reused."""
        if self.job:
            self.job.finish()


class CudaRunner:
    """A `Backend` that runs a `Program`, and copies its inputs and outputs.

    A CUDA graph needs fixed addresses, so the program has one set of buffers. Runs alternate between two slots of
    staging buffers, so that one run's copies to and from the host overlap with another run's compute.

    CUDA graphs are captured only in the constructor, because a capture and the application's other CUDA calls can break
    each other. One graph is for a single clip, and one for a full batch. Other batch sizes are queued kernel by kernel.
    """

    max_in_flight = 2
    works_after_fork = False

    def __init__(self, gpu: Device, load: Callable[[CudaResources, int], Program]) -> None:
        self._gpu = gpu
        self.device = f"cuda:{gpu.index}"  # This is the name that users see as `Engine.device`.
        self._lock = threading.Lock()
        self._resources = resources = CudaResources(gpu)
        with CAPTURE_LOCK, gpu, ExitStack() as on_failure:
            on_failure.push(resources)
            # These three are CUDA streams.
            self._upload, self._compute, self._download = resources.stream(), resources.stream(), resources.stream()
            self.memory = GpuMemory(resources, self._upload)
            self._program = load(resources, self._compute)
            self.spec, self.library = self._program.spec, self._program.library
            sizes = {name: byte_size(tensor) for name, tensor in (self.spec.inputs | self.spec.outputs).items()}
            self._buffers = {name: resources.memory(size) for name, size in sizes.items()}
            for name, size in sizes.items():
                call("cuMemsetD8Async", self._buffers[name], 0, size, self._compute)
            self._slots = [_Slot(resources, self.spec) for _ in range(self.max_in_flight)]
            self._slot_cycle = itertools.cycle(self._slots)
            self._start, self._stop = resources.event(timed=True), resources.event(timed=True)
            # Prepare the largest batch first, so that the smaller one can reuse the memory that it reserved.
            self._launches = {
                batch: self._program.prepare(batch, self._buffers, record=True)
                for batch in sorted({1, self.spec.max_batch}, reverse=True)
            }
            # Wait, so that a library that cannot run fails here and not later.
            call("cuStreamSynchronize", self._compute)
            on_failure.pop_all()

    def _launcher_for(self, batch: int) -> Launch:
        if batch not in self._launches:
            with CAPTURE_LOCK:
                self._launches[batch] = self._program.prepare(batch, self._buffers, record=False)
        return self._launches[batch]

    def new_state(self) -> DeviceArray:
        state = self.memory.empty(self.spec.outputs["next"].shape)
        self.memory.zero(state)
        return state

    def submit(self, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> Callable[[], None]:
        batch = len(next(iter(inputs.values())))
        with self._lock, self._gpu:
            slot = next(self._slot_cycle)
            slot.drain()
            launch = self._launcher_for(batch)

            def gpu_address(name: str, array: Array) -> int:
                return array.address if isinstance(array, DeviceArray) else slot.staged[name]

            for name, array in inputs.items():
                if isinstance(array, np.ndarray):
                    slot.pinned[name][:batch] = array
                    host_address = slot.pinned[name].ctypes.data
                    call("cuMemcpyHtoDAsync", slot.staged[name], host_address, array.nbytes, self._upload)
            wait_for_stream(slot.uploaded, self._upload, self._compute)
            for name, array in inputs.items():
                call("cuMemcpyDtoDAsync", self._buffers[name], gpu_address(name, array), array.nbytes, self._compute)
            launch()
            for name, array in outputs.items():
                call("cuMemcpyDtoDAsync", gpu_address(name, array), self._buffers[name], array.nbytes, self._compute)
            wait_for_stream(slot.computed, self._compute, self._download)
            results = []
            for name, array in outputs.items():
                if isinstance(array, np.ndarray):
                    host_address = slot.pinned[name].ctypes.data
                    call("cuMemcpyDtoHAsync", host_address, slot.staged[name], array.nbytes, self._download)
                    results.append((array, slot.pinned[name][:batch]))
            call("cuEventRecord", slot.done, self._download)
            slot.job = _Job(self._gpu, slot.done, results, (inputs, outputs))
            return slot.job.finish

    def time_compute(self, batch: int) -> float:
        """Return the GPU's time in seconds for one run on the current content of its buffers, without any copy."""
        with self._lock, self._gpu:
            launch = self._launcher_for(batch)
            call("cuEventRecord", self._start, self._compute)
            launch()
            call("cuEventRecord", self._stop, self._compute)
            call("cuEventSynchronize", self._stop)
            return float(call("cuEventElapsedTime", self._start, self._stop)) / 1000

    def close(self) -> None:
        with self._lock, CAPTURE_LOCK, self._gpu, self._resources:
            for slot in self._slots:
                slot.drain()
            for stream in (self._upload, self._compute, self._download):
                call("cuStreamSynchronize", stream)
            self._launches.clear()
