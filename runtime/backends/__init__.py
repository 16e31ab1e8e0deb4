"""The interface of a back end, which runs an engine file. Each library that can do so has a subpackage."""

import logging
import re
from collections.abc import Callable, Mapping
from typing import Literal, Protocol

from ..arrays import Array
from ..errors import BackendError, UsageError
from ..spec import Spec

Library = Literal["onnxruntime", "openvino"]  # These are the libraries that can run an ONNX file.


class Backend(Protocol):
    spec: Spec
    device: str
    library: str
    max_in_flight: (
        int  # The number of runs that it can overlap, and so the number that are worth starting before waiting.
    )
    works_after_fork: bool

    def submit(self, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> Callable[[], None]:
        """Start a run. The caller's `outputs` are filled once the returned function has returned."""

    def new_state(self) -> Array:
        """Allocate a stream engine's state, filled with zeros, in the memory that the back end computes in."""

    def close(self) -> None: ...


def on_gpu_or_cpu(on_gpu: Callable[[], Backend], on_cpu: Callable[[], Backend]) -> Backend:
    """Try the GPU, for when the user named no device. If it cannot be used, warn with the cause and use the CPU."""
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
