"""Array types, checks of a caller's arrays, and `Memory`, which lets the runtime treat host and GPU arrays alike."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from .cuda.array import DeviceArray
from .errors import InputError

Array = np.ndarray | DeviceArray
Map = NDArray[np.float32]


class CudaArray(Protocol):
    """A caller's array in GPU memory, from CuPy or pycuda."""

    @property
    def __cuda_array_interface__(self) -> Any: ...


class DLPackArray(Protocol):
    """A caller's array that may be in either memory, such as a torch tensor."""

    def __dlpack_device__(self) -> Any: ...


Pixels = DLPackArray | ArrayLike  # These may be in either memory, so their maps have no static type.


class Memory(Protocol):
    """Allocates and copies arrays in host memory, or on one GPU. Each operation is complete when it returns."""

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32, for_caller: bool = False) -> Array:
        """Allocate an array. Set `for_caller` if it will be returned to the engine's caller."""

    def concatenate(self, parts: Sequence[Any], target: Any) -> None:
        """Copy the values of `parts`, which all have the same shape, into `target`."""

    def zero(self, target: Any) -> None: ...

    def read_rows(self, frames: Any, count: int) -> np.ndarray:
        """Copy the `middle_rows` of frames (N, height, width, 3) to a host array (N, count, width, 3)."""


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
    """Return the index of the middle row in each of `count` equal horizontal bands."""
    return (2 * np.arange(count) + 1) * height // (2 * count)


def as_host_array(pixels: Any) -> np.ndarray:
    try:
        return np.asarray(pixels)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError("The frames do not form one array. Give uint8 RGB frames of one size.") from error


def check_host_frame(pixels: Any) -> np.ndarray:
    frame = as_host_array(pixels)
    check_frame_layout(frame.dtype, frame.shape)
    return frame


def check_frame_layout(dtype: np.dtype, shape: tuple[int, ...]) -> None:
    if dtype != np.uint8 or len(shape) != 3 or shape[2] != 3 or 0 in shape:
        raise InputError(f"A frame is {dtype} {shape}. Give uint8 RGB (height, width, 3), not normalised.")
