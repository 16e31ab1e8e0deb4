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
    """The part that is specific to TensorRT, ONNX Runtime or PyTorch. It registers its clean-up with the resources."""

    spec: Spec
    library: str

    def prepare(self, batch: int, addresses: Mapping[str, int], record: bool) -> Launch:
        """Return a function that queues one run of this batch size on the program's stream, on these fixed buffers.

        It may record a CUDA graph only if `record` is true.
        """


class _Job:
    """A run in progress. Any thread may finish it, so that a paused generator cannot block its slot.

    `done` is the event that marks its end. `results` pairs each of the caller's arrays with the pinned buffer to copy
    into it. `in_use` keeps the run's arrays alive until then.
    """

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

    def __init__(self, resources: CudaResources, spec: Spec) -> None:
        tensors = {name: tensor for name, tensor in (spec.inputs | spec.outputs).items() if name not in STATES}
        self.pinned = {name: resources.pinned(tensor) for name, tensor in tensors.items()}
        self.staged = {name: resources.memory(byte_size(tensor)) for name, tensor in tensors.items()}
        self.uploaded, self.computed, self.done = resources.event(), resources.event(), resources.event()
        self.job: _Job | None = None

    def drain(self) -> None:
        if self.job:
            self.job.finish()


class CudaRunner:
    """A `Backend` around a `Program`.

    A CUDA graph needs fixed addresses, so the program has one set of buffers. Two staging slots take turns to feed it.

    Graphs are recorded only at opening, because a recording and the application's other CUDA calls can break each
    other. There is one for a single clip and one for a full batch. Other batch sizes are queued kernel by kernel.
    """

    max_in_flight = 2
    works_after_fork = False

    def __init__(self, device: Device, load: Callable[[CudaResources, int], Program]) -> None:
        self.gpu, self.device = device, f"cuda:{device.index}"
        self._lock = threading.Lock()
        self._resources = resources = CudaResources(device)
        with CAPTURE_LOCK, device, ExitStack() as on_failure:
            on_failure.push(resources)
            self._upload, self._compute, self._download = resources.stream(), resources.stream(), resources.stream()
            self.memory = GpuMemory(resources, self._upload)
            self._program = load(resources, self._compute)
            self.spec, self.library = self._program.spec, self._program.library
            sizes = {name: byte_size(tensor) for name, tensor in (self.spec.inputs | self.spec.outputs).items()}
            self._bound = {name: resources.memory(size) for name, size in sizes.items()}
            for name, size in sizes.items():
                call("cuMemsetD8Async", self._bound[name], 0, size, self._compute)
            self._slots = [_Slot(resources, self.spec) for _ in range(self.max_in_flight)]
            self._turns = itertools.cycle(self._slots)
            self._start, self._stop = resources.event(timed=True), resources.event(timed=True)
            # Prepare the largest batch first, so that the smaller one can reuse the memory that it reserved.
            self._launches = {
                batch: self._program.prepare(batch, self._bound, record=True)
                for batch in sorted({1, self.spec.max_batch}, reverse=True)
            }
            call("cuStreamSynchronize", self._compute)  # A library that cannot run should fail now, at opening.
            on_failure.pop_all()

    def _launcher_for(self, batch: int) -> Launch:
        if batch not in self._launches:
            with CAPTURE_LOCK:
                self._launches[batch] = self._program.prepare(batch, self._bound, record=False)
        return self._launches[batch]

    def new_state(self) -> DeviceArray:
        state = self.memory.empty(self.spec.outputs["next"].shape)
        self.memory.zero(state)
        return state

    def submit(self, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> Callable[[], None]:
        batch = len(next(iter(inputs.values())))
        with self._lock, self.gpu:
            slot = next(self._turns)
            slot.drain()
            launch = self._launcher_for(batch)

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
            wait_for_stream(slot.uploaded, self._upload, self._compute)
            for name, array in inputs.items():
                call("cuMemcpyDtoDAsync", self._bound[name], on_device(name, array), array.nbytes, self._compute)
            launch()
            for name, array in outputs.items():
                call("cuMemcpyDtoDAsync", on_device(name, array), self._bound[name], array.nbytes, self._compute)
            wait_for_stream(slot.computed, self._compute, self._download)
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
        """Return the GPU's time in seconds for one run on the current content of its buffers, without any copy."""
        with self._lock, self.gpu:
            launch = self._launcher_for(batch)
            call("cuEventRecord", self._start, self._compute)
            launch()
            call("cuEventRecord", self._stop, self._compute)
            call("cuEventSynchronize", self._stop)
            return float(call("cuEventElapsedTime", self._start, self._stop)) / 1000

    def close(self) -> None:
        with self._lock, CAPTURE_LOCK, self.gpu, self._resources:
            for slot in self._slots:
                slot.drain()
            for stream in (self._upload, self._compute, self._download):
                call("cuStreamSynchronize", stream)
            self._launches.clear()
