"""A PyTorch module on our buffers and our stream."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...cuda.array import DeviceArray
from ...cuda.graphs import RECORDING, Launch, record_or_enqueue
from ...cuda.pool import Pool
from ...errors import BackendError, first_line
from ...spec import Spec
from .gpu_support import LIBRARY


@contextmanager
def explained() -> Iterator[None]:
    """Turn a failure of PyTorch on the GPU into one line with the cause and the fix."""
    try:
        yield
    except RuntimeError as error:
        reason = first_line(error)
        if isinstance(error, torch.cuda.OutOfMemoryError):
            advice = "Free some GPU memory, or export with a smaller --max-batch."
        elif "cudnn" in reason.lower():
            advice = "cuDNN is missing, broken or of another version. Reinstall torch, and check LD_LIBRARY_PATH."
        else:
            advice = "Check that this PyTorch supports the GPU, or use device cpu."
        raise BackendError(f"{LIBRARY} failed on the GPU ({reason}). {advice}") from error


@contextmanager
def exact_and_tuned() -> Iterator[None]:
    """The fastest kernels that keep all of FP32's digits. The settings are the process's, so engines take turns."""
    matmul = torch.backends.cuda.matmul
    with RECORDING, ExitStack() as restore:
        restore.enter_context(torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False))
        restore.enter_context(torch.autocast("cuda", enabled=False))
        if matmul.fp32_precision == "tf32":  # The application has turned it on for its own models.
            matmul.allow_tf32 = False
            restore.callback(setattr, matmul, "allow_tf32", True)
        yield


class TorchProgram:
    """PyTorch records the graphs, because its allocator must know of the recording."""

    library = LIBRARY

    def __init__(self, module: Callable[..., tuple[Tensor, ...]], spec: Spec, pool: Pool, stream: int) -> None:
        self.spec, self._module, self._gpu = spec, module, pool.device
        self._stream = torch.cuda.ExternalStream(stream, pool.device.index)
        self._stream.wait_stream(torch.cuda.current_stream(pool.device.index))  # Which is moving the weights.
        self._memory = torch.cuda.graph_pool_handle()
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        pool.callback(self._release)

    def _release(self) -> None:
        self._graphs.clear()
        del self._module
        torch.cuda.empty_cache()

    def prepare(self, batch: int, addresses: Mapping[str, int], record: bool) -> Launch:
        inputs, outputs = (
            [
                torch.as_tensor(DeviceArray(addresses[name], tensor.at(batch), np.dtype(tensor.dtype), self._gpu))
                for name, tensor in tensors.items()
            ]
            for tensors in (self.spec.inputs, self.spec.outputs)
        )

        def enqueue() -> None:
            with explained(), torch.no_grad(), exact_and_tuned(), torch.cuda.stream(self._stream):
                for target, result in zip(outputs, self._module(*inputs), strict=True):
                    target.copy_(result)

        if not record:
            return enqueue
        for _ in range(3):  # cuDNN and torch.compile choose their kernels, which cannot be recorded.
            enqueue()
        return record_or_enqueue(self._stream.cuda_stream, partial(self._record, batch, enqueue), enqueue)

    def _record(self, batch: int, enqueue: Launch) -> Launch:
        # Not `torch.cuda.graph`, which waits for the whole device, and after a failure stays on our stream.
        graph = torch.cuda.CUDAGraph()
        self._stream.synchronize()
        with torch.cuda.stream(self._stream):
            torch.cuda.empty_cache()  # The graph has its own memory, so that of the runs before it is not needed.
            graph.capture_begin(self._memory, capture_error_mode="relaxed")
            try:
                enqueue()
            finally:
                graph.capture_end()
        self._graphs[batch] = graph
        return partial(self._replay, batch)

    def _replay(self, batch: int) -> None:
        with explained(), torch.cuda.stream(self._stream):
            self._graphs[batch].replay()
