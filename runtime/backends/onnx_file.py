"""Which library runs an ONNX file, and on which device."""

from functools import cache, partial
from pathlib import Path
from typing import get_args

import numpy as np

from ..cuda.driver import has_gpu
from ..errors import InputError, UsageError
from ..spec import Spec, read_spec
from . import Backend, Library, gpu_index, on_gpu_or_cpu, onnxruntime
from .cpu import CpuRunner
from .openvino import library as openvino_library
from .openvino import openvino_runner

LIBRARIES = get_args(Library)


def open_onnx(path: Path, device: str | None, threads: int | None, library: str | None) -> Backend:
    if library not in (None, *LIBRARIES):
        raise UsageError(f"There is no library {library!r}. Choose {' or '.join(LIBRARIES)}.")
    if library == "openvino" and device not in (None, "cpu"):
        raise UsageError(f"OpenVINO runs on the CPU, not on {device}. Leave one of the two out.")
    spec = read_spec(path)

    def on_cpu() -> Backend:
        runner = onnx_on_cpu(spec, path, threads, library)
        return runner if library or runner.works_after_fork else _surviving_forks(runner, path, threads)

    on_gpu = partial(onnxruntime.on_gpu, path, spec, gpu_index(device))
    if device == "cpu" or library == "openvino":
        return on_cpu()
    if device:
        return on_gpu()
    can_use_gpu = not spec.cpu_only and has_gpu() and onnxruntime.has_cuda()
    return on_gpu_or_cpu(on_gpu, on_cpu) if can_use_gpu else on_cpu()


def onnx_on_cpu(spec: Spec, model: Path | bytes, threads: int | None = None, library: str | None = None) -> CpuRunner:
    """Without a `library`, on OpenVINO where that can be used, since it is the faster one."""
    name = str(model) if isinstance(model, Path) else "The graph"
    # TensorRT's INT8 graph has 8-bit weights, which fast kernels overflow on many CPUs.
    as_written = spec.precision == "int8" and not spec.cpu_only
    if as_written and library == "openvino":
        raise InputError(f"{name} is the INT8 graph for TensorRT. Give OpenVINO the model.onnx that came with it.")
    # The two libraries round INT8 differently, so it stays on the one where it passed its gate.
    suits_openvino = spec.precision != "int8" or spec.gated_on_openvino
    if library == "openvino" or (library is None and suits_openvino and openvino_library.usable()):
        return openvino_runner(spec, model, threads, name)
    return onnxruntime.on_cpu(spec, model.read_bytes() if isinstance(model, Path) else model, threads, as_written, name)


def _surviving_forks(on_openvino: CpuRunner, path: Path, threads: int | None) -> CpuRunner:
    """OpenVINO would hang in a forked process, so there the file is opened again, on ONNX Runtime."""
    spec, path = on_openvino.spec, path.resolve()

    @cache
    def reopened() -> CpuRunner:
        if read_spec(path) != spec:
            raise InputError(f"{path} has changed since the process that forked this one opened it. Open it again.")
        return onnx_on_cpu(spec, path, threads, "onnxruntime")

    def run(inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return dict((on_openvino if openvino_library.usable() else reopened()).run(inputs))

    return CpuRunner(spec, on_openvino.library, run, works_after_fork=True)
