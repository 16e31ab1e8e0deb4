"""One folder for each library that can run an engine file. Each is imported only when its kind of file is opened."""

import logging
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

from ..arrays import Array
from ..errors import BackendError, InputError
from ..spec import PLAN_SUFFIXES, Spec


class Backend(Protocol):
    spec: Spec
    device: str
    library: str
    depth: int  # Runs that are worth having under way at once.
    works_after_fork: bool

    def submit(self, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> Callable[[], None]:
        """Start a run. The caller's `outputs` are filled once the returned function has returned."""

    def state(self) -> Array:
        """A zeroed state of a stream engine, in the memory that the back end computes in."""

    def close(self) -> None: ...


def open_backend(path: Path, device: str | None, threads: int | None, library: str | None = None) -> Backend:
    """Without a `device`, the first GPU if the file's library can use one, and otherwise the CPU."""
    check_device(device)
    if threads is not None and threads < 1:
        raise InputError(f"threads is {threads}. Give 1 or more.")
    if library and path.suffix.lower() != ".onnx":
        raise InputError(f"Only an .onnx file has a choice of library. Leave it out for {path}.")
    match path.suffix.lower():
        case ".onnx":
            from .onnx_file import open_onnx

            return open_onnx(path, device, threads, library)
        case ".pt2":
            from .pytorch import open_pt2

            return open_pt2(path, device)
        case suffix if suffix in PLAN_SUFFIXES:
            from .tensorrt import open_plan

            return open_plan(path, device)
    raise InputError(f"{path} is not an engine file. Give the .plan, .onnx or .pt2 file that mam-export wrote.")


def on_gpu_or_cpu(on_gpu: Callable[[], Backend], on_cpu: Callable[[], Backend]) -> Backend:
    """For a machine with a GPU when no device was named. If the GPU cannot be used, a warning says why."""
    try:
        return on_gpu()
    except BackendError as error:
        logging.getLogger(__name__).warning("Running on the CPU, because the GPU cannot be used. %s", error)
    return on_cpu()


def gpu_index(device: str | None) -> int:
    return int((device or "").partition(":")[2] or 0)


def check_device(device: str | None) -> None:
    if device is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", device):
        raise InputError(f"There is no device {device!r}. Give cpu, cuda or cuda:N.")
