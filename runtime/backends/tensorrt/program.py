"""Running a plan on our buffers and our stream."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ...cuda.graphs import Launch
from ...cuda.pool import Pool
from ...digest import without_digest
from ...errors import BackendError
from ...spec import Spec, find_spec
from .libraries import TensorRt
from .tensors import best_profile, check_plan, mismatch, read_profiles


class PlanDoesNotLoad(BackendError):
    """The plan is for another GPU or another TensorRT, or is damaged."""


def cannot_load(path: Path, here: str, reason: str) -> PlanDoesNotLoad:
    spec = find_spec(path)
    origin = f"was built by {spec.built_by} for {spec.built_for}" if spec else "is damaged or from another tool"
    source = "model.trt.onnx" if spec and spec.precision == "int8" else "model.onnx"
    return PlanDoesNotLoad(
        f"{path} {origin}, and does not load with {here} ({reason}). Rebuild it here: mam-build {source}"
    )


class PlanProgram:
    """A recorded graph holds its context's state, so each batch size has its own context.

    They all run on one stream, never at the same time, so they may share a profile and their scratch memory.
    """

    def __init__(self, path: Path, spec: Spec, library: TensorRt, pool: Pool, stream: int) -> None:
        self.spec, self.library = spec, library.version
        self._path, self._library, self._pool, self._stream = path, library, pool, stream
        # Python frees TensorRT's objects, which must go in the reverse order of their making.
        self._objects: list[Any] = []
        pool.callback(self._release)
        self._objects.append(library.trt.Runtime(library.logger))
        as_built = without_digest(path.read_bytes())  # In case TensorRT keeps a checksum of its own.
        with library.listen() as log:
            self._objects.append(self._objects[0].deserialize_cuda_engine(as_built))
        if self._engine is None:
            raise cannot_load(path, f"{library.version} on {pool.device.describe()}", log.failure())
        check_plan(library.trt, self._engine, spec, path)
        self._profiles = read_profiles(self._engine, spec)
        self._scratch_size = self._engine.device_memory_size_v2  # Enough for every profile.
        self._scratch = pool.memory(self._scratch_size)
        self._kernels = f"kernels-{spec.backbone}-{spec.precision}-{spec.size}-{pool.device.index}"

    @property
    def _engine(self) -> Any:
        return self._objects[1]

    def _release(self) -> None:
        while self._objects:
            self._objects.pop()

    def prepare(self, batch: int, addresses: Mapping[str, int], record: bool) -> Launch:
        with self._library.listen() as log:
            context, kernels = self._new_context(record)
            self._objects.append(context)
            if context is None or not self._bind(context, batch, addresses):
                raise BackendError(
                    f"TensorRT cannot set the plan up ({log.failure()}). "
                    "Check the GPU's free memory with nvidia-smi, or rebuild the plan here with mam-build."
                )
        for name, tensor in self.spec.outputs.items():
            if (shape := tuple(context.get_tensor_shape(name))) != tensor.at(batch):
                raise mismatch(self._path, f"{name} has the shape {shape}, not {tensor.at(batch)}")
        enqueue = partial(self._enqueue, len(self._objects) - 1)
        if not self._library.rtx:
            return self._pool.graph(self._stream, enqueue) if record else enqueue
        for _ in range(2):  # RTX compiles its kernels, and then records its own graph.
            enqueue()
        self._library.write_cache(self._kernels, kernels.serialize())
        return enqueue

    def _bind(self, context: Any, batch: int, addresses: Mapping[str, int]) -> bool:
        # A context starts on profile 0. Changing that forgets its shapes, so it comes first.
        profile = best_profile(self._profiles, batch)
        if profile and not context.set_optimization_profile_async(profile, self._stream):
            return False
        if not all(context.set_input_shape(name, tensor.at(batch)) for name, tensor in self.spec.inputs.items()):
            return False
        context.set_device_memory(self._scratch, self._scratch_size)
        return all(context.set_tensor_address(name, address) for name, address in addresses.items())

    def _new_context(self, record: bool) -> tuple[Any, Any]:
        """The context, and with RTX its cache of kernels."""
        trt = self._library.trt
        shared_scratch = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if not self._library.rtx:
            return self._engine.create_execution_context(shared_scratch), None
        config = self._engine.create_runtime_config()
        kernels = config.create_runtime_cache()
        self._objects += [kernels, config]
        if stored := self._library.read_cache(self._kernels):
            kernels.deserialize(stored)
        config.set_runtime_cache(kernels)
        config.set_execution_context_allocation_strategy(shared_scratch)
        config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        config.cuda_graph_strategy = (
            trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE if record else trt.CudaGraphStrategy.DISABLED
        )
        return self._engine.create_execution_context(config), kernels

    def _enqueue(self, context: int) -> None:
        with self._library.listen() as log:
            if not self._objects[context].execute_async_v3(self._stream):
                raise BackendError(f"TensorRT failed to run ({log.failure()}). Check the GPU with nvidia-smi.")
