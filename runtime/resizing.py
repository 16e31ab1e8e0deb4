"""From a frame to the network's size, and from a map back to the frame's."""

from typing import Any, Protocol

import numpy as np

from .arrays import Array, Memory
from .cuda.memory import GpuMemory
from .errors import require
from .images import resize
from .inputs import check_host_frame

# Interpolation can pass 1 by a rounding error. Leaving room for it is much cheaper than clipping at full size.
_JUST_BELOW_ONE = np.float32(1 - 2**-21)


def to_frame_size(saliency: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A map, as floats in [0, 1] or as uint8, at a frame's height and width. One that has them is returned as it is."""
    if saliency.shape == shape:
        return saliency
    return resize(saliency if saliency.dtype == np.uint8 else np.minimum(saliency, _JUST_BELOW_ONE), *shape)


class Resizer(Protocol):
    def to_network(self, given: Any, size: int) -> tuple[Array, tuple[int, ...]]:
        """A copy of a caller's frame at the network's size, and the height and width that it had."""

    def to_frame(self, result: Any, shape: tuple[int, ...]) -> Array:
        """A copy of a map at this height and width, for the caller."""


class HostResizer:
    def to_network(self, given: Any, size: int) -> tuple[np.ndarray, tuple[int, ...]]:
        frame = check_host_frame(given)
        return resize(frame, size, size), frame.shape[:2]

    def to_frame(self, result: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        return result.copy() if result.shape == shape else to_frame_size(result, shape)


def resizer_for(memory: Memory) -> Resizer:
    if not isinstance(memory, GpuMemory):
        return HostResizer()
    require("torch")
    from .backends.pytorch.gpu_support import require_torch_cuda
    from .cuda.resize import GpuResizer

    require_torch_cuda(memory.gpu.index)
    return GpuResizer(memory)
