"""PyTorch on a GPU: whether it can be used, its precision settings, and running a module in a `CudaRunner`."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...cuda.array import DeviceArray
from ...cuda.driver import Device
from ...cuda.graphs import CAPTURE_LOCK, Launch, record_or_enqueue
from ...cuda.resources import CudaResources
from ...errors import BackendError, UnavailableError, first_line, is_out_of_memory
from ...spec import Spec, TensorSpec

LIBRARY = f"PyTorch {torch.__version__}"
# cuDNN and torch.compile choose their GPU kernels in these first runs, which they cannot do during a graph capture.
_WARM_UP_RUNS = 3
# Patterns in PyTorch's messages that show a problem of the machine and not of the engine, each with the fix.
_MACHINE_PROBLEMS = {
    r"no kernel image": "Install a PyTorch that supports this GPU, or use device cpu.",
    r"libcudnn|cudnn.*(version|load|not.initialized)": (
        "cuDNN is missing, broken or of another version. Reinstall torch, and check LD_LIBRARY_PATH."
    ),
}


def require_torch_cuda(index: int = 0) -> None:
    """Raise an error that names the cause and the fix, unless PyTorch can compute on the GPU `index`."""
    if torch.version.cuda is None:
        raise UnavailableError(
            f"{LIBRARY} is a CPU-only build, as PyPI's is on Windows. "
            "Install a CUDA build from pytorch.org/get-started, or use device cpu."
        )
    Device(index).require_cuda(torch.version.cuda, LIBRARY)
    if not torch.cuda.is_available():
        raise UnavailableError(f"{LIBRARY} cannot start CUDA. Check the driver with nvidia-smi, or use device cpu.")


@contextmanager
def explained() -> Iterator[None]:
    """Turn a failure of PyTorch on the GPU into one line with the cause and the fix."""
    try:
        yield
    except RuntimeError as error:
        reason = first_line(error)
        failure = f"{LIBRARY} failed on the GPU ({reason})."
        if is_out_of_memory(error):
            raise UnavailableError(f"{failure} Free some GPU memory, or export with a smaller --max-batch.") from error
        for pattern, advice in _MACHINE_PROBLEMS.items():
            if re.search(pattern, reason, re.IGNORECASE):
                raise UnavailableError(f"{failure} {advice}") from error
        raise BackendError(f"{failure} Check the GPU with nvidia-smi, or use device cpu.") from error


@contextmanager
def full_precision_settings() -> Iterator[None]:
    """Let cuDNN pick its fastest kernels, with TF32 and autocast off, and then restore the application's settings.

    The settings belong to the whole process, so a lock makes engines take turns. `cudnn.flags` is avoided, because it
    raises an error once an application has set `fp32_precision`.
    """
    cudnn: Any = torch.backends.cudnn
    with CAPTURE_LOCK, ExitStack() as restore:

        def override(owner: object, name: str, value: object) -> None:
            if getattr(owner, name) != value:
                restore.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)

        override(cudnn, "enabled", True)
        override(cudnn, "benchmark", True)
        override(cudnn, "deterministic", False)
        # PyTorch has old switches for TF32 (`allow_tf32`, the matmul precision) and new ones (`fp32_precision`).
        # Reading an old switch raises an error if it disagrees with the new ones, and torch.compile reads the old
        # switches. So set the old switches first, which updates both kinds, unless the application has already made
        # them disagree.
        with suppress(RuntimeError):
            override(cudnn, "allow_tf32", False)
        with suppress(RuntimeError):
            if torch.get_float32_matmul_precision() != "highest":
                restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                torch.set_float32_matmul_precision("highest")
        for operation in (cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul):
            if operation.fp32_precision == "tf32":
                override(operation, "fp32_precision", "ieee")
        with torch.autocast("cuda", enabled=False):
            yield


class TorchProgram:
    """The `Program` that runs a PyTorch module.

    PyTorch captures the CUDA graphs itself, because its memory allocator must know about each capture.
    """

    library = LIBRARY

    def __init__(
        self, module: Callable[..., tuple[Tensor, ...]], spec: Spec, resources: CudaResources, stream: int
    ) -> None:
        self.spec, self._module, self._gpu = spec, module, resources.device
        self._stream = torch.cuda.ExternalStream(stream, resources.device.index)
        # The current stream may still be copying the weights to the GPU.
        self._stream.wait_stream(torch.cuda.current_stream(resources.device.index))
        self._graph_memory_pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        resources.callback(self._release)

    def _release(self) -> None:
        self._graphs.clear()
        del self._module
        torch.cuda.empty_cache()

    def prepare(self, batch: int, addresses: Mapping[str, int], record: bool) -> Launch:
        def buffer(name: str, tensor: TensorSpec) -> Tensor:
            return torch.as_tensor(DeviceArray(addresses[name], tensor.at(batch), np.dtype(tensor.dtype), self._gpu))

        inputs = [buffer(name, tensor) for name, tensor in self.spec.inputs.items()]
        outputs = [buffer(name, tensor) for name, tensor in self.spec.outputs.items()]

        def enqueue() -> None:
            with explained(), torch.no_grad(), full_precision_settings(), torch.cuda.stream(self._stream):
                for target, result in zip(outputs, self._module(*inputs), strict=True):
                    target.copy_(result)

        if not record:
            return enqueue
        for _ in range(_WARM_UP_RUNS):
            enqueue()
        return record_or_enqueue(self._stream.cuda_stream, partial(self._capture, batch, enqueue), enqueue)

    def _capture(self, batch: int, enqueue: Launch) -> Launch:
        # Avoid `torch.cuda.graph`, which waits for the whole device, and leaves our CUDA stream current if it fails.
        graph = torch.cuda.CUDAGraph()
        self._stream.synchronize()
        with torch.cuda.stream(self._stream):
            torch.cuda.empty_cache()  # Free the warm-up runs' memory, because the graph allocates from a separate pool.
            graph.capture_begin(self._graph_memory_pool, capture_error_mode="relaxed")
            try:
                enqueue()
            finally:
                graph.capture_end()
        self._graphs[batch] = graph
        return partial(self._replay, batch)

    def _replay(self, batch: int) -> None:
        with explained(), torch.cuda.stream(self._stream):
            self._graphs[batch].replay()
