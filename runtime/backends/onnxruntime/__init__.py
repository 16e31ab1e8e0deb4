"""ONNX Runtime, on the CPU or on CUDA."""

from functools import partial
from pathlib import Path

from ...cuda.driver import Device, has_gpu
from ...cuda.runner import CudaRunner
from ...errors import BackendError, InputError, require
from ...spec import Spec, read_spec
from .. import Backend, gpu_index, on_gpu_or_cpu
from .program import OnnxProgram
from .sessions import cpu_runner, cpu_session, has_cuda, library_name

__all__ = ["cpu_runner", "cpu_session", "has_cuda", "open_onnx"]


def open_onnx(path: Path, device: str | None, threads: int | None) -> Backend:
    spec, can_cuda = read_spec(path), has_cuda()
    on_cpu, on_gpu = partial(_on_cpu, path, spec, threads), partial(_on_gpu, path, spec, gpu_index(device))
    if device:
        return on_cpu() if device == "cpu" else on_gpu()
    return on_gpu_or_cpu(on_gpu, on_cpu) if can_cuda and not spec.cpu_only and has_gpu() else on_cpu()


def _on_cpu(path: Path, spec: Spec, threads: int | None) -> Backend:
    from .cpu_graph import load_for_cpu

    # TensorRT's INT8 graph has 8-bit weights, which ONNX Runtime's fast kernels overflow on many CPUs.
    as_written = spec.precision == "int8" and not spec.cpu_only
    return cpu_runner(spec, load_for_cpu(path), threads, as_written)


def _on_gpu(path: Path, spec: Spec, index: int) -> Backend:
    if spec.cpu_only:
        raise InputError(f"{path} is the INT8 graph for CPUs. On a GPU, run the plan built from model.trt.onnx.")
    gpu = Device(index)
    if not has_cuda():
        raise BackendError(
            "This ONNX Runtime has no CUDA support. Run model.plan, or uninstall onnxruntime and install the gpu "
            "extra on Python 3.11 or later."
        )
    if cuda := require("onnxruntime").cuda_version:  # A build from source may not say.
        gpu.require_cuda(cuda, library_name())
    return CudaRunner(gpu, partial(OnnxProgram, path, spec))
