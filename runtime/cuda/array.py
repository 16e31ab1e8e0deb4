"""Arrays in GPU memory: ours, and views of other libraries'."""

import math
import weakref
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import InputError, require
from .driver import Device, call

_DLPACK_CUDA, _DLPACK_MANAGED = 2, 13


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """A contiguous GPU array. `torch.from_dlpack` and `cupy.asarray` take it without a copy."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype
    device: Device
    owner: object = None  # Keeps the memory alive.

    @staticmethod
    def empty(shape: tuple[int, ...], device: Device) -> "DeviceArray":
        """float32. It is freed with its last reference, and may outlive the engine."""
        with device:
            array = DeviceArray(int(call("cuMemAlloc", max(4 * math.prod(shape), 1))), shape, np.dtype("f4"), device)
        weakref.finalize(array, _free, array.address, device).atexit = False  # type: ignore[misc]
        return array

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
        # No stream is named, because an engine hands out an array only once it is complete.
        return {
            "version": 3,
            "data": (self.address, False),
            "shape": self.shape,
            "typestr": self.dtype.str,
            "strides": None,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self.device.index

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        with self.device:
            return _views().from_cuda_array_interface(self, -1).__dlpack__(**options)


def _free(address: int, device: Device) -> None:
    with device:
        call("cuMemFree", address)


def _views() -> Any:
    return require("cuda.core.utils").StridedMemoryView


def is_gpu_array(array: object) -> bool:
    if hasattr(array, "__dlpack_device__"):
        return array.__dlpack_device__()[0] in (_DLPACK_CUDA, _DLPACK_MANAGED)
    return hasattr(array, "__cuda_array_interface__")


def borrow(array: object, device: Device, stream: int) -> DeviceArray:
    """A view of another library's array. Work queued on `stream` from now on waits for whatever fills it."""
    view = _views().from_any_interface(array, stream)
    shape = tuple(view.shape)
    if view.device_id != device.index:
        raise InputError(f"The array is on cuda:{view.device_id} and the engine on cuda:{device.index}. Move one.")
    packed = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    if view.strides and any(n > 1 and have != want for n, have, want in zip(shape, view.strides, packed, strict=True)):
        raise InputError("The GPU array is not contiguous. Call .contiguous() or cupy.ascontiguousarray on it.")
    return DeviceArray(view.ptr, shape, np.dtype(view.dtype), device, view)
