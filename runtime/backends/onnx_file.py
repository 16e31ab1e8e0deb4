"""Which library runs an ONNX file, and on which device."""

from functools import partial
from pathlib import Path

from ..cuda.driver import has_gpu
from ..errors import InputError
from ..spec import Spec, read_spec
from . import Backend, gpu_index, on_gpu_or_cpu, onnxruntime
from .cpu import CpuRunner
from .openvino import library as openvino_library
from .openvino import openvino_runner

LIBRARIES = ("onnxruntime", "openvino")


def open_onnx(path: Path, device: str | None, threads: int | None, library: str | None) -> Backend:
    if library not in (None, *LIBRARIES):
        raise InputError(f"There is no library {library!r}. Choose {' or '.join(LIBRARIES)}.")
    if library == "openvino" and device not in (None, "cpu"):
        raise InputError(f"OpenVINO runs on the CPU, not on {device}. Leave one of the two out.")
    spec = read_spec(path)

    def on_cpu() -> Backend:
        return onnx_on_cpu(spec, path.read_bytes(), threads, library, str(path))

    on_gpu = partial(onnxruntime.on_gpu, path, spec, gpu_index(device))
    if device == "cpu" or library == "openvino":
        return on_cpu()
    if device:
        return on_gpu()
    can_use_gpu = onnxruntime.has_cuda() and not spec.cpu_only and has_gpu()
    return on_gpu_or_cpu(on_gpu, on_cpu) if can_use_gpu else on_cpu()


def onnx_on_cpu(
    spec: Spec, model: bytes, threads: int | None = None, library: str | None = None, name: str = "The graph"
) -> CpuRunner:
    """Without a `library`, on the faster one for this graph. `name` stands for it in errors."""
    # TensorRT's INT8 graph has 8-bit weights, which fast kernels overflow on many CPUs.
    as_written = spec.precision == "int8" and not spec.cpu_only
    if as_written and library == "openvino":
        raise InputError(f"{name} is the INT8 graph for TensorRT. Give OpenVINO the model.onnx that came with it.")
    if library == "openvino" or (library is None and not as_written and _openvino_is_faster(spec)):
        return openvino_runner(spec, model, threads, name)
    return onnxruntime.on_cpu(spec, model, threads, as_written, name)


def _openvino_is_faster(spec: Spec) -> bool:
    if spec.network == "lite":
        return openvino_library.usable()
    return spec.bfloat16 and openvino_library.has_bfloat16()
