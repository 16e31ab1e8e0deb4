"""The back end for plans of TensorRT 10, TensorRT 11 and TensorRT-RTX."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from ...cuda.driver import Device
from ...cuda.runner import CudaRunner
from ...errors import BackendError, InputError
from ...spec import read_spec
from .. import gpu_index
from .libraries import installed, library, no_library, require_driver
from .program import PlanDoesNotLoad, PlanProgram, cannot_load

__all__ = ["PlanDoesNotLoad", "cannot_load", "open_plan"]


def open_plan(path: Path, device: str | None) -> CudaRunner:
    spec = read_spec(path)
    if device == "cpu":
        raise InputError(f"{path} is a TensorRT plan, which runs only on a GPU. On a CPU, use model.onnx.")
    modules = installed()
    if not modules:
        raise no_library()
    try:
        gpu = Device(gpu_index(device))
    except BackendError as error:
        raise BackendError(f"{path} is a TensorRT plan. {error}") from error

    def open_with(module: str) -> CudaRunner:
        require_driver(module, gpu)
        return CudaRunner(gpu, partial(PlanProgram, path, spec, library(module)))

    builder = spec.built_by.partition(" ")[0]
    if builder in modules:
        return open_with(builder)
    # Another tool's plan does not say which of the libraries built it, so each is tried.
    try:
        return open_with(modules[0])
    except PlanDoesNotLoad:
        for module in modules[1:]:
            with suppress(PlanDoesNotLoad):
                return open_with(module)
        raise
