"""One folder for each library that can run an engine file. Each is imported only when its kind of file is opened."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

from ..arrays import Array
from ..errors import InputError
from ..spec import Spec


class Backend(Protocol):
    spec: Spec
    device: str
    library: str
    depth: int  # Runs that are worth having under way at once.

    def submit(self, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> Callable[[], None]:
        """Start a run. The caller's `outputs` are filled once the returned function has returned."""

    def state(self) -> Array:
        """A zeroed state of a stream engine, in the memory that the back end computes in."""

    def close(self) -> None: ...


def open_backend(path: Path, device: str | None, threads: int | None) -> Backend:
    """Without a `device`, the first GPU if the file's library can use one, and otherwise the CPU."""
    check_device(device)
    if threads is not None and threads < 1:
        raise InputError(f"threads is {threads}. Give 1 or more.")
    match path.suffix.lower():
        case ".onnx":
            from .onnxruntime import open_onnx

            return open_onnx(path, device, threads)
        case ".pt2":
            from .pytorch import open_pt2

            return open_pt2(path, device)
        case ".plan" | ".engine" | ".trt":
            from .tensorrt import open_plan

            return open_plan(path, device)
    raise InputError(f"{path} is not an engine file. Give the .plan, .onnx or .pt2 file that mam-export wrote.")


def gpu_index(device: str | None) -> int:
    return int((device or "").partition(":")[2] or 0)


def check_device(device: str | None) -> None:
    if device is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", device):
        raise InputError(f"There is no device {device!r}. Give cpu, cuda or cuda:N.")
