"""Loading a plan, verifying its tensors against its metadata, and running it on our buffers and our stream."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ...checksum import without_checksum
from ...cuda.graphs import Launch
from ...cuda.resources import CudaResources
from ...errors import BackendError, InputError, UnavailableError, is_out_of_memory
from ...spec import Spec, find_spec
from .libraries import Log, TensorRt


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
    """A loaded plan. Each batch size has its own execution context, since a CUDA graph captures a context's state.

    The contexts all run on one stream, never at the same time, so they may share a profile and their scratch memory.
    """

    def __init__(self, path: Path, spec: Spec, library: TensorRt, resources: CudaResources, stream: int) -> None:
        self.spec, self.library = spec, library.version
        self._path, self._library, self._resources, self._stream = path, library, resources, stream
        # TensorRT's objects must be freed in the reverse order of their creation, so only this list refers to them.
        self._objects: list[Any] = []
        resources.callback(self._release)
        try:
            self._objects.append(library.trt.Runtime(library.logger))
        except TypeError as error:  # The bindings raise this if the runtime cannot start.
            raise UnavailableError(f"{library.version} does not start. Check the NVIDIA driver's version.") from error
        as_built = without_checksum(path.read_bytes())  # TensorRT may have a checksum of its own.
        with library.listen() as log:
            self._objects.append(self._objects[0].deserialize_cuda_engine(as_built))
        if self._engine is None:
            _raise_if_out_of_memory(log)
            raise cannot_load(path, f"{library.version} on {resources.device.describe()}", log.failure())
        check_plan(library.trt, self._engine, spec, path)
        self._profiles = read_profiles(self._engine, spec)
        self._scratch_size = self._engine.device_memory_size_v2  # This is enough for every profile.
        self._scratch = resources.memory(self._scratch_size)
        self._kernels = f"kernels-{spec.backbone}-{spec.precision}-{spec.size}-{resources.device.index}"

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
                _raise_if_out_of_memory(log)
                raise BackendError(
                    f"TensorRT cannot set the plan up ({log.failure()}). "
                    "Check the GPU's free memory with nvidia-smi, or rebuild the plan here with mam-build."
                )
        for name, tensor in self.spec.outputs.items():
            shape = tuple(context.get_tensor_shape(name))
            if shape != tensor.at(batch):
                raise mismatch(self._path, f"{name} has the shape {shape}, not {tensor.at(batch)}")
        enqueue = partial(self._enqueue, len(self._objects) - 1)
        if not self._library.rtx:
            return self._resources.graph(self._stream, enqueue) if record else enqueue
        for _ in range(2):  # TensorRT-RTX compiles its kernels in the first run, and captures a graph in the second.
            enqueue()
        self._library.write_cache(self._kernels, kernels.serialize())
        return enqueue

    def _bind(self, context: Any, batch: int, addresses: Mapping[str, int]) -> bool:
        # A context starts on profile 0. Changing the profile resets its shapes, so that is done first.
        profile = best_profile(self._profiles, batch)
        if profile and not context.set_optimization_profile_async(profile, self._stream):
            return False
        if not all(context.set_input_shape(name, tensor.at(batch)) for name, tensor in self.spec.inputs.items()):
            return False
        context.set_device_memory(self._scratch, self._scratch_size)
        return all(context.set_tensor_address(name, address) for name, address in addresses.items())

    def _new_context(self, record: bool) -> tuple[Any, Any]:
        """Return a new execution context, and for TensorRT-RTX its cache of compiled kernels."""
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


def _raise_if_out_of_memory(log: Log) -> None:
    """A full GPU says nothing about the plan, so it gets an error of its own. TensorRT reports it only in its log."""
    if is_out_of_memory(RuntimeError(" ".join(log.errors))):
        raise UnavailableError(f"The GPU has too little free memory for the plan ({log.failure()}). Free some.")


class Profile(NamedTuple):
    """The batch sizes that an optimisation profile takes, and the one that its kernels were chosen for."""

    smallest: int
    tuned: int
    largest: int


def best_profile(profiles: Sequence[Profile], batch: int) -> int | None:
    """The index of the profile that was tuned nearest to `batch`. In a tie, the one with the smaller range wins."""
    fitting = [
        (abs(profile.tuned - batch), profile.largest - profile.smallest, index)
        for index, profile in enumerate(profiles)
        if profile.smallest <= batch <= profile.largest
    ]
    return min(fitting)[-1] if fitting else None


def read_profiles(engine: Any, spec: Spec) -> list[Profile]:
    name = next(iter(spec.inputs))
    batch = engine.get_tensor_shape(name)[0]
    if batch > 0:  # The batch size is fixed.
        return [Profile(batch, batch, batch)]
    return [
        Profile(*(shape[0] for shape in engine.get_tensor_profile_shape(name, index)))
        for index in range(engine.num_optimization_profiles)
    ]


def check_plan(trt: Any, engine: Any, spec: Spec, path: Path) -> None:
    """Our buffers are sized from the metadata, so a plan that differs from it would read or write past them."""
    tensors = spec.inputs | spec.outputs
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    if set(names) != set(tensors):
        raise mismatch(path, f"its tensors are {', '.join(names)}, not {', '.join(tensors)}")
    types = {"uint8": trt.DataType.UINT8, "float32": trt.DataType.FLOAT}
    for name, tensor in tensors.items():
        shape, dtype = tuple(engine.get_tensor_shape(name)), engine.get_tensor_dtype(name)
        if dtype != types[tensor.dtype]:
            raise mismatch(path, f"{name} is {dtype.name}, not {tensor.dtype}")
        layout = engine.get_tensor_format(name)
        if layout != trt.TensorFormat.LINEAR:
            raise mismatch(path, f"{name} has the format {layout.name}, not LINEAR")
        # The length of a dynamic axis (-1) is known only once the batch size is set, so `prepare` checks it.
        if len(shape) != len(tensor.shape) or any(
            have not in (want, -1) for have, want in zip(shape[1:], tensor.shape[1:], strict=True)
        ):
            raise mismatch(path, f"{name} has the shape {shape}, not {tensor.shape}")
    profiles = read_profiles(engine, spec)
    if any(best_profile(profiles, batch) is None for batch in range(1, spec.max_batch + 1)):
        ranges = " and ".join(f"{profile.smallest} to {profile.largest}" for profile in profiles)
        name, tensor = next(iter(spec.inputs.items()))
        one, full = (f"{name}:{'x'.join(map(str, shape))}" for shape in (tensor.at(1), tensor.shape))
        raise mismatch(
            path,
            f"it takes batches of {ranges}, not 1 to {spec.max_batch}",
            f"Build it with mam-build, or with trtexec --minShapes={one} --optShapes={full} --maxShapes={full}",
        )


def mismatch(
    path: Path, how: str, fix: str = "Keep it beside its own export's model.json, or rebuild it with mam-build."
) -> InputError:
    return InputError(f"{path} does not match its metadata: {how}. {fix}")
