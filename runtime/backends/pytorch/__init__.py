"""A PyTorch program (`model.pt2`), for GPUs without TensorRT. It also runs on a CPU."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, fx

from ...cuda.array import DeviceArray
from ...cuda.driver import Device
from ...cuda.pool import Pool
from ...cuda.runner import CudaRunner
from ...errors import BackendError, InputError, first_line
from ...spec import Spec, read_spec
from .. import Backend, gpu_index
from ..cpu import CpuRunner
from .fusion import fuse_convolutions

LIBRARY = f"PyTorch {torch.__version__}"


def open_pt2(path: Path, device: str | None, inductor: bool = False) -> Backend:
    """On a GPU, cuDNN fuses the convolutions. With `inductor`, torch.compile does, after minutes of tuning."""
    spec = read_spec(path)
    if device == "cpu" or (device is None and not torch.cuda.is_available()):
        return eager_runner(fuse_convolutions(_load(path)).float(), spec)
    gpu = Device(gpu_index(device))
    if not torch.cuda.is_available():
        raise BackendError("This PyTorch cannot use CUDA. Install a build for this driver, or use device cpu.")
    module = _load(path).to(torch.device("cuda", gpu.index))
    if inductor:
        run = torch.compile(module, mode="max-autotune-no-cudagraphs", dynamic=False)
    else:
        run = fuse_convolutions(module)
    return CudaRunner(gpu, partial(TorchProgram, run, spec))


def _load(path: Path) -> fx.GraphModule:
    logging.getLogger("torch.export").setLevel(logging.ERROR)
    try:
        with path.open("rb") as file:
            module = torch.export.load(file).module(check_guards=False)
    except Exception as error:  # A damaged archive can raise nearly anything.
        raise InputError(
            f"{path} is damaged, or from a newer PyTorch than {torch.__version__} ({first_line(error)}). "
            "Export it again."
        ) from error
    # These pin the type and device of the export, and the program is right for any.
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_tensor_metadata.default):
        module.graph.erase_node(node)
    module.recompile()
    return module.requires_grad_(False).to(memory_format=torch.channels_last)


def eager_runner(module: Callable[..., tuple[Tensor, ...]], spec: Spec, device: str = "cpu") -> CpuRunner:
    """Plain calls of `module`, from host memory to host memory."""

    @torch.no_grad()
    def run(inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        outputs = module(*(torch.tensor(inputs[name], device=device) for name in spec.inputs))
        return {name: value.cpu().numpy() for name, value in zip(spec.outputs, outputs, strict=True)}

    return CpuRunner(spec, LIBRARY, run)


class TorchProgram:
    """One CUDA graph for each batch size. PyTorch records it, because its allocator must know of the recording."""

    library = LIBRARY

    def __init__(self, module: Callable[..., tuple[Tensor, ...]], spec: Spec, pool: Pool, stream: int) -> None:
        self.spec, self._module, self._gpu = spec, module, pool.device
        self._stream = torch.cuda.ExternalStream(stream, pool.device.index)
        self._memory = torch.cuda.graph_pool_handle()
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        pool.callback(self._release)

    def _release(self) -> None:
        self._graphs.clear()
        del self._module
        torch.cuda.empty_cache()

    def prepare(self, batch: int, addresses: Mapping[str, int]) -> Callable[[], None]:
        inputs, outputs = (
            [
                torch.as_tensor(DeviceArray(addresses[name], tensor.at(batch), np.dtype(tensor.dtype), self._gpu))
                for name, tensor in tensors.items()
            ]
            for tensors in (self.spec.inputs, self.spec.outputs)
        )

        def run() -> None:
            for target, result in zip(outputs, self._module(*inputs), strict=True):
                target.copy_(result)

        torch.cuda.synchronize(self._gpu.index)  # The weights were moved on another stream.
        tuned = torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False)
        with torch.no_grad(), tuned, torch.cuda.stream(self._stream):
            for _ in range(3):
                run()
            self._graphs[batch] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graphs[batch], self._memory, self._stream, capture_error_mode="relaxed"):
                run()
        return partial(self._replay, batch)

    def _replay(self, batch: int) -> None:
        with torch.cuda.stream(self._stream):
            self._graphs[batch].replay()
