"""The back end that runs an exported PyTorch program (`model.pt2`), on a GPU without TensorRT or on a CPU."""

import logging
from collections.abc import Callable
from functools import partial
from itertools import chain, repeat
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, fx

from ...cuda.driver import Device, has_gpu
from ...cuda.graphs import CAPTURE_LOCK
from ...cuda.runner import CudaRunner
from ...errors import NO_MEMORY, BackendError, InputError, first_line, is_out_of_memory
from ...spec import Spec, read_spec
from .. import Backend, gpu_index, on_gpu_or_cpu
from ..cpu import CpuRunner
from .fusion import fuse_convolutions
from .gpu_support import LIBRARY, TorchProgram, explained, require_torch_cuda


def open_pt2(path: Path, device: str | None, inductor: bool = False) -> Backend:
    """Open a .pt2 file on `device`. If `device` is None, use a GPU where possible, and otherwise the CPU.

    On a GPU, cuDNN fuses each convolution with its ReLU. With `inductor`, torch.compile optimises the program instead,
    which takes minutes of tuning.
    """
    spec = read_spec(path)
    on_cpu = partial(_on_cpu, path, spec)
    on_gpu = partial(_on_gpu, path, spec, gpu_index(device), inductor)
    if device:
        return on_cpu() if device == "cpu" else on_gpu()
    return on_gpu_or_cpu(on_gpu, on_cpu) if has_gpu() or torch.cuda.is_available() else on_cpu()


def _on_cpu(path: Path, spec: Spec) -> Backend:
    return eager_runner(fuse_convolutions(_load_verified(path, spec)).float(), spec)


def _on_gpu(path: Path, spec: Spec, index: int, inductor: bool) -> Backend:
    require_torch_cuda(index)
    gpu = Device(index)
    module = _load_verified(path, spec)
    with CAPTURE_LOCK, explained():
        module = module.to(torch.device("cuda", index))
    if inductor:
        run = torch.compile(module, mode="max-autotune-no-cudagraphs", dynamic=False)
    else:
        run = fuse_convolutions(module)
    return CudaRunner(gpu, partial(TorchProgram, run, spec))


def _load_verified(path: Path, spec: Spec) -> fx.GraphModule:
    """Load the program, and verify that its inputs and outputs match the file's metadata."""
    module = load_module(path)
    spec.require_tensors(_shapes(module.graph, spec), str(path))
    return module


def load_module(path: Path) -> fx.GraphModule:
    logging.getLogger("torch.export").setLevel(logging.ERROR)
    try:
        with path.open("rb") as file:
            module = torch.export.load(file).module(check_guards=False)
    except Exception as error:  # A damaged archive can raise nearly anything.
        if is_out_of_memory(error):
            raise BackendError(f"PyTorch cannot load {path}. {NO_MEMORY}") from error
        raise InputError(
            f"{path} is damaged, or from a newer PyTorch than {torch.__version__} ({first_line(error)}). "
            "Export it again."
        ) from error
    # Remove PyTorch's assertions of the export's data type and device, because the program works with any.
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_tensor_metadata.default):
        module.graph.erase_node(node)
    module.recompile()
    return module.requires_grad_(False).to(memory_format=torch.channels_last)


def _shapes(graph: fx.Graph, spec: Spec) -> dict[str, torch.Size]:
    """Return the shapes of the program's inputs and outputs. They are unnamed, so they take the names in `spec`."""
    nodes = [*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes]
    names = chain(spec.inputs, spec.outputs, repeat("unexpected"))
    return {name: node.meta["val"].shape for name, node in zip(names, nodes, strict=False)}


def eager_runner(module: Callable[..., tuple[Tensor, ...]], spec: Spec, device: str = "cpu") -> CpuRunner:
    """Return a back end that calls `module` on `device`, with its inputs and outputs in host memory."""

    @torch.no_grad()
    def run(inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        outputs = module(*(torch.tensor(inputs[name], device=device) for name in spec.inputs))
        return {name: value.cpu().numpy() for name, value in zip(spec.outputs, outputs, strict=True)}

    return CpuRunner(spec, LIBRARY, run)
