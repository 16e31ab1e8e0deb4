"""Pixels and maps live in host memory or on a GPU, and most of the runtime treats both alike."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from .cuda.array import DeviceArray

Array = np.ndarray | DeviceArray
Map = NDArray[np.float32]


class CudaArray(Protocol):
    """A caller's array in GPU memory, from CuPy or pycuda."""

    @property
    def __cuda_array_interface__(self) -> Any: ...


class DLPackArray(Protocol):
    """A caller's array that may be in either memory, such as a torch tensor."""

    def __dlpack_device__(self) -> Any: ...


Pixels = DLPackArray | ArrayLike  # Their type does not say where they are, so neither does that of their maps.


class Memory(Protocol):
    """Makes and copies one of the two kinds of array. Each operation is complete when it returns."""

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32, for_caller: bool = False) -> Array:
        """`for_caller` marks an array that leaves the engine."""

    def concatenate(self, parts: Sequence[Any], target: Any) -> None:
        """Copy the values of `parts`, which have one shape, into `target`."""

    def zero(self, target: Any) -> None: ...

    def read_rows(self, frames: Any, count: int) -> np.ndarray:
        """(N, S, S, 3) -> (N, count, S, 3) in host memory: the middle row of each of `count` equal bands."""


class HostMemory:
    def empty(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32, for_caller: bool = False) -> np.ndarray:
        return np.empty(shape, dtype)

    def concatenate(self, parts: Sequence[np.ndarray], target: np.ndarray) -> None:
        np.stack(parts, out=target.reshape(len(parts), *parts[0].shape))

    def zero(self, target: np.ndarray) -> None:
        target.fill(0)

    def read_rows(self, frames: np.ndarray, count: int) -> np.ndarray:
        return frames[:, middle_rows(frames.shape[1], count)]


def middle_rows(height: int, count: int) -> np.ndarray:
    return (2 * np.arange(count) + 1) * height // (2 * count)
