"""Arrays in GPU memory: the arrays that an engine allocates, and views of other libraries' arrays."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import InputError, first_line, require
from .driver import Device

# These are DLPack's device types for GPU memory and for CUDA's managed memory.
_DLPACK_CUDA = 2
_DLPACK_MANAGED = 13


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """A contiguous GPU array. `torch.from_dlpack` and `cupy.asarray` take it without a copy."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype
    device: Device
    owner: object = None  # This reference keeps the memory from being freed.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> "DeviceArray":
        start, stop, step = rows.indices(len(self))
        if step != 1:
            raise InputError("A DeviceArray has only contiguous slices. Convert it with torch.from_dlpack first.")
        address = self.address + start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return replace(self, address=address, shape=(max(stop - start, 0), *self.shape[1:]), owner=self)

    def reshape(self, shape: tuple[int, ...]) -> "DeviceArray":
        if math.prod(shape) != math.prod(self.shape):
            raise InputError(f"Cannot reshape {self.shape} to {shape}. Keep the number of values.")
        return replace(self, shape=shape, owner=self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        # The interface names no CUDA stream to wait for, because an engine returns an array only once it is filled.
        return _interface(self.address, self.shape, self.dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self.device.index

    def __dlpack__(self, *, stream: int | None = None, dl_device: tuple[int, int] | None = None, **options: Any) -> Any:
        # Check `dl_device` here and do not pass it on, because cuda.core refuses even the device that the array is on.
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"The array is on cuda:{self.device.index}. Wrap it there, then copy it.")
        with self.device:
            return _views().from_cuda_array_interface(self, -1).__dlpack__(**options)


def _views() -> Any:
    """Return cuda.core's class for viewing GPU arrays. It is imported on first use, because it is optional."""
    return require("cuda.core.utils").StridedMemoryView


def is_gpu_array(array: object) -> bool:
    if hasattr(array, "__dlpack_device__"):
        return array.__dlpack_device__()[0] in (_DLPACK_CUDA, _DLPACK_MANAGED)
    return hasattr(array, "__cuda_array_interface__")


@dataclass(frozen=True, eq=False)
class StridedArray:
    """Another library's GPU array, in any layout. `strides` count values, not bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype
    device: Device
    owner: object

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        strides = tuple(stride * self.dtype.itemsize for stride in self.strides)
        return _interface(self.address, self.shape, self.dtype, strides)

    def as_contiguous(self) -> DeviceArray:
        """Return the same memory as a `DeviceArray`. Nothing is copied, so any other layout is an error."""
        axes = zip(self.shape, self.strides, _contiguous_strides(self.shape), strict=True)
        if 0 not in self.shape and any(length > 1 and stride != expected for length, stride, expected in axes):
            raise InputError("The GPU array is not contiguous. Call .contiguous() or cupy.ascontiguousarray on it.")
        return DeviceArray(self.address, self.shape, self.dtype, self.device, self.owner)


def borrow(array: object, device: Device, stream: int) -> StridedArray:
    """View another library's array, and make later work on the CUDA `stream` wait for the kernels that fill it."""
    try:
        view = _views().from_any_interface(array, stream)
        shape, dtype = tuple(view.shape), np.dtype(view.dtype)
    except (BufferError, NotImplementedError, TypeError) as error:
        raise InputError(f"The GPU array cannot be read ({first_line(error)}). Give a plain uint8 array.") from error
    if view.device_id != device.index:
        raise InputError(f"The array is on cuda:{view.device_id} and the engine on cuda:{device.index}. Move one.")
    return StridedArray(view.ptr, shape, tuple(view.strides or _contiguous_strides(shape)), dtype, device, view)


def _contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _interface(
    address: int, shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...] | None = None
) -> dict[str, Any]:
    return {"version": 3, "data": (address, False), "shape": shape, "typestr": dtype.str, "strides": strides}
