"""The back end that runs ONNX files with ONNX Runtime, on the CPU or on CUDA."""

from functools import partial
from pathlib import Path

from ...cuda.driver import Device
from ...cuda.runner import CudaRunner
from ...errors import InputError, UnavailableError, require
from ...spec import Spec
from .. import Backend
from ..cpu import CpuRunner
from .program import OnnxProgram
from .sessions import cpu_runner, cpu_session, has_cuda, library_name

__all__ = ["cpu_runner", "cpu_session", "has_cuda", "on_cpu", "on_gpu"]


def on_cpu(spec: Spec, model: bytes, threads: int | None, as_written: bool, name: str) -> CpuRunner:
    """Open an ONNX file's content with `cpu_runner`, after converting any FP16 layers meant for a GPU to FP32."""
    if spec.precision != "fp32" and not spec.cpu_only:
        from .fp32 import in_fp32

        model = in_fp32(model, name)
    return cpu_runner(spec, model, threads, as_written, name)


def on_gpu(path: Path, spec: Spec, index: int) -> Backend:
    """Open an ONNX file with the CUDA provider, on the GPU with this index."""
    if spec.cpu_only:
        raise InputError(f"{path} is the INT8 graph for CPUs. On a GPU, run the plan built from model.trt.onnx.")
    gpu = Device(index)
    if not has_cuda():
        raise UnavailableError(
            "This ONNX Runtime has no CUDA support. Run model.plan, or uninstall onnxruntime and install the gpu "
            "extra on Python 3.11 or later."
        )
    cuda_version = require("onnxruntime").cuda_version
    if cuda_version:  # A build from source may leave it empty.
        gpu.require_cuda(cuda_version, library_name())
    return CudaRunner(gpu, partial(OnnxProgram, path, spec))
