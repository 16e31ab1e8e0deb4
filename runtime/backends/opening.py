"""From an engine file to the back end that runs it. A library is imported only when its kind of file is opened."""

from pathlib import Path

from ..errors import InputError, UsageError
from ..spec import PLAN_SUFFIXES
from . import Backend, check_device


def open_backend(path: Path, device: str | None, threads: int | None, library: str | None = None) -> Backend:
    """Without a `device`, the first GPU if the file's library can use one, and otherwise the CPU."""
    check_device(device)
    if threads is not None and threads < 1:
        raise UsageError(f"threads is {threads}. Give 1 or more.")
    if library and path.suffix.lower() != ".onnx":
        raise UsageError(f"Only an .onnx file has a choice of library. Leave it out for {path}.")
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
