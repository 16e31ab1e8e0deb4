"""Choosing the library and the device that run an engine file. A library is imported only when a file needs it."""

import logging
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import get_args

import numpy as np

from ..cuda.driver import has_gpu
from ..errors import AccuracyError, InputError, UsageError
from ..probe import probe_error
from ..spec import PLAN_SUFFIXES, Spec, read_spec
from . import Backend, Library, check_device, gpu_index, on_gpu_or_cpu, onnxruntime
from .cpu import CpuRunner
from .openvino import library as openvino_library
from .openvino import openvino_runner
from .tensorrt import open_plan

LIBRARIES = get_args(Library)


def open_backend(path: Path, device: str | None, threads: int | None, library: str | None = None) -> Backend:
    """Open an engine file. On a GPU, it must first reproduce the outputs that its export stored for the probe clips.

    Without a `device`, it runs on the first GPU if the file's library can use one, and otherwise on the CPU.
    """
    backend = open_unverified(path, device, threads, library)
    if backend.device == "cpu" or not backend.spec.probe_outputs:
        return backend
    with ExitStack() as on_failure:
        on_failure.callback(backend.close)
        error, tolerance = probe_error(backend), backend.spec.probe_tolerance
        if not error <= tolerance:
            fix = _fix_for_wrong_maps(path, backend.spec)
            raise AccuracyError(
                f"{path} gives wrong maps with {backend.library} on {backend.device}: its logits are off by "
                f"{error:.2f} on the probe clip, and the tolerance is {tolerance:.2f}. {fix}"
            )
        on_failure.pop_all()
    return backend


def _fix_for_wrong_maps(path: Path, spec: Spec) -> str:
    if path.suffix.lower() not in PLAN_SUFFIXES:
        return "Use a TensorRT plan, or device cpu."
    if not spec.built_by:  # Another tool built it, so its metadata came from the model.json beside it.
        return "It may be from an earlier export than the model.json beside it. Rebuild it with mam-build."
    return "Run mam-export on this GPU, which keeps more layers in FP32 until the plan is right."


def open_unverified(path: Path, device: str | None, threads: int | None = None, library: str | None = None) -> Backend:
    """Open an engine file without the self-test, for callers that compare its maps with PyTorch's themselves."""
    check_device(device)
    suffix = path.suffix.lower()
    if threads is not None and threads < 1:
        raise UsageError(f"threads is {threads}. Give 1 or more.")
    if library and suffix != ".onnx":
        raise UsageError(f"Only an .onnx file has a choice of library. Leave it out for {path}.")
    if suffix == ".onnx":
        return _open_onnx(path, device, threads, library)
    if suffix in PLAN_SUFFIXES:
        return open_plan(path, device)
    if suffix == ".pt2":
        from .pytorch import open_pt2

        return open_pt2(path, device)
    raise InputError(f"{path} is not an engine file. Give the .plan, .onnx or .pt2 file that mam-export wrote.")


def _open_onnx(path: Path, device: str | None, threads: int | None, library: str | None) -> Backend:
    if library not in (None, *LIBRARIES):
        raise UsageError(f"There is no library {library!r}. Choose {' or '.join(LIBRARIES)}.")
    if library == "openvino" and device not in (None, "cpu"):
        raise UsageError(f"OpenVINO runs on the CPU, not on {device}. Leave one of the two out.")
    spec = read_spec(path)

    def on_cpu() -> Backend:
        runner = onnx_on_cpu(spec, path, threads, library)
        return runner if library or runner.works_after_fork else _with_fork_fallback(runner, path, threads)

    on_gpu = partial(onnxruntime.on_gpu, path, spec, gpu_index(device))
    if device == "cpu" or library == "openvino":
        return on_cpu()
    if device:
        return on_gpu()
    can_use_gpu = not spec.cpu_only and has_gpu() and onnxruntime.has_cuda()
    return on_gpu_or_cpu(on_gpu, on_cpu) if can_use_gpu else on_cpu()


def onnx_on_cpu(spec: Spec, model: Path | bytes, threads: int | None = None, library: str | None = None) -> CpuRunner:
    """Run an ONNX file or its bytes on the CPU. Without a `library`, OpenVINO is preferred, since it is faster."""
    name = str(model) if isinstance(model, Path) else "The graph"
    # TensorRT's INT8 graph has full-range weights, which overflow in the optimised kernels of many CPUs.
    as_written = spec.precision == "int8" and not spec.cpu_only
    if as_written and library == "openvino":
        raise InputError(f"{name} is the INT8 graph for TensorRT. Give OpenVINO the model.onnx that came with it.")
    # The two libraries round INT8 differently, so an INT8 file stays on the one where it passed the accuracy gate.
    suits_openvino = spec.precision != "int8" or spec.gated_on_openvino
    on_openvino = library == "openvino" or (library is None and suits_openvino and openvino_library.usable())
    if spec.cpu_only and on_openvino != spec.gated_on_openvino:
        used, gated = ("OpenVINO", "ONNX Runtime") if on_openvino else ("ONNX Runtime", "OpenVINO")
        logging.getLogger(__name__).warning(
            "%s passed its accuracy gate on %s, but is running on %s, which rounds INT8 differently. "
            "Use %s, or export it again here.",
            name, gated, used, gated,
        )  # fmt: skip
    if on_openvino:
        return openvino_runner(spec, model, threads, name)
    content = model.read_bytes() if isinstance(model, Path) else model
    return onnxruntime.on_cpu(spec, content, threads, as_written, name)


def _with_fork_fallback(on_openvino: CpuRunner, path: Path, threads: int | None) -> CpuRunner:
    """OpenVINO would hang in a forked process, so such a process opens the file again, on ONNX Runtime."""
    spec, path = on_openvino.spec, path.resolve()

    @cache
    def reopened() -> CpuRunner:
        if read_spec(path) != spec:
            raise InputError(f"{path} has changed since the process that forked this one opened it. Open it again.")
        return onnx_on_cpu(spec, path, threads, "onnxruntime")

    def run(inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        runner = on_openvino if openvino_library.usable() else reopened()
        return dict(runner.run(inputs))

    return CpuRunner(spec, on_openvino.library, run, works_after_fork=True)
