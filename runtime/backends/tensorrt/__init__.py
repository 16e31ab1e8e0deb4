"""TensorRT 10, 11 and RTX."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ...cuda.driver import Device
from ...cuda.pool import Pool
from ...cuda.runner import CudaRunner
from ...errors import BackendError, InputError
from ...spec import Spec, find_spec
from .. import gpu_index
from .libraries import Library, installed, library, no_library


def open_plan(path: Path, device: str | None) -> CudaRunner:
    spec = find_spec(path)
    if device == "cpu":
        raise InputError(f"{path} is a TensorRT plan, which runs only on a GPU. On a CPU, use model.onnx.")
    if not (modules := installed()):
        raise no_library()
    try:
        gpu = Device(gpu_index(device))
    except BackendError as error:
        raise BackendError(f"{path} is a TensorRT plan. {error}") from error
    builder = spec.built_by.partition(" ")[0] if spec else ""
    return CudaRunner(gpu, partial(PlanProgram, path, library(builder if builder in modules else modules[0])))


def cannot_load(path: Path, here: str, reason: str) -> BackendError:
    spec = find_spec(path)
    origin = f"was built by {spec.built_by} for {spec.built_for}" if spec else "is damaged or from another tool"
    source = "model.trt.onnx" if spec and spec.precision == "int8" else "model.onnx"
    return BackendError(
        f"{path} {origin}, and does not load with {here} ({reason}). Rebuild it here: mam-build {source}"
    )


class PlanProgram:
    def __init__(self, path: Path, library: Library, pool: Pool, stream: int) -> None:
        self.library, self._library, self._pool, self._stream = library.version, library, pool, stream
        # Python frees TensorRT's objects, which must go in the reverse order of their making.
        self._objects: list[Any] = []
        pool.callback(self._release)
        self._objects.append(library.trt.Runtime(library.logger))
        with library.listen() as log:
            self._objects.append(self._objects[0].deserialize_cuda_engine(path.read_bytes()))
        here = f"{library.version} on {pool.device.describe()}"
        if self._engine is None:
            raise cannot_load(path, here, log.failure())
        if not (spec := Spec.find(self._engine.name.encode(), path)):
            raise cannot_load(path, here, "it lacks the description that mam-build adds")
        self.spec = spec
        # The contexts of all batch sizes run on one stream, so they share their scratch memory.
        self._scratch = pool.memory(self._engine.device_memory_size_v2)
        self._kernels = f"kernels-{spec.backbone}-{spec.precision}-{spec.size}-{pool.device.index}"

    @property
    def _engine(self) -> Any:
        return self._objects[1]

    def _release(self) -> None:
        while self._objects:
            self._objects.pop()

    def prepare(self, batch: int, addresses: Mapping[str, int]) -> Callable[[], None]:
        """A recorded graph holds its context's state, so each batch size has its own context."""
        with self._library.listen() as log:
            context, kernels = self._new_context()
            ready = context is not None
            if ready:
                self._objects.append(context)
                context.set_device_memory(self._scratch, self._engine.device_memory_size_v2)
                ready = all(
                    context.set_input_shape(name, tensor.at(batch)) for name, tensor in self.spec.inputs.items()
                )
                ready = ready and all(context.set_tensor_address(name, address) for name, address in addresses.items())
        if not ready:
            raise BackendError(f"TensorRT cannot set the plan up ({log.failure()}). Rebuild it here with mam-build.")
        enqueue = partial(self._enqueue, len(self._objects) - 1)
        if not self._library.rtx:
            return self._pool.graph(self._stream, enqueue)
        enqueue()
        self._library.write_cache(self._kernels, kernels.serialize())
        return enqueue

    def _new_context(self) -> tuple[Any, Any]:
        trt = self._library.trt
        shared_scratch = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if not self._library.rtx:
            return self._engine.create_execution_context(shared_scratch), None
        # RTX compiles its kernels here, and records its own graph once they are final.
        config = self._engine.create_runtime_config()
        kernels = config.create_runtime_cache()
        self._objects += [kernels, config]
        if stored := self._library.read_cache(self._kernels):
            kernels.deserialize(stored)
        config.set_runtime_cache(kernels)
        config.set_execution_context_allocation_strategy(shared_scratch)
        config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        return self._engine.create_execution_context(config), kernels

    def _enqueue(self, context: int) -> None:
        with self._library.listen() as log:
            if not self._objects[context].execute_async_v3(self._stream):
                raise BackendError(f"TensorRT failed to run ({log.failure()}). Check the GPU with nvidia-smi.")
