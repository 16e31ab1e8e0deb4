"""One folder for each library that can run an engine file. What they share is here."""

import logging
import re
from collections.abc import Callable, Mapping
from typing import Literal, Protocol

from ..arrays import Array
from ..errors import BackendError, UsageError
from ..spec import Spec

Library = Literal["onnxruntime", "openvino"]  # What may run an ONNX file.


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
        raise UsageError(f"There is no device {device!r}. Give cpu, cuda or cuda:N.")
