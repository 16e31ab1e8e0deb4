"""From a frame to the network's size, and from a map back to the frame's."""

from typing import Any, Protocol

import numpy as np

from .arrays import Array, Memory
from .cuda.memory import GpuMemory
from .errors import require
from .images import resize
from .inputs import as_host_array, check_frame_layout

# Interpolation can pass 1 by a rounding error. Leaving room for it is much cheaper than clipping at full size.
_JUST_BELOW_ONE = np.float32(1 - 2**-21)


class Resizer(Protocol):
    def to_network(self, given: Any, size: int) -> tuple[Array, tuple[int, ...]]:
        """A copy of a caller's frame at the network's size, and the height and width that it had."""

    def to_frame(self, result: Any, shape: tuple[int, ...]) -> Array:
        """A copy of a map at this height and width, for the caller."""


class HostResizer:
    def to_network(self, given: Any, size: int) -> tuple[np.ndarray, tuple[int, ...]]:
        frame = as_host_array(given)
        check_frame_layout(frame.dtype, frame.shape)
        return resize(frame, size, size), frame.shape[:2]

    def to_frame(self, result: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        return result.copy() if result.shape == shape else resize(np.minimum(result, _JUST_BELOW_ONE), *shape)


def resizer_for(memory: Memory) -> Resizer:
    if not isinstance(memory, GpuMemory):
        return HostResizer()
    require("torch")
    from .backends.pytorch.gpu_support import require_torch_cuda
    from .cuda.resize import GpuResizer

    require_torch_cuda(memory.gpu.index)
    return GpuResizer(memory)
