"""Checked driver calls, and a device's primary context."""

import functools
import weakref
from types import ModuleType
from typing import Any

from ..errors import BackendError, first_line, require


@functools.cache
def bindings() -> ModuleType:
    return require("cuda.bindings.driver")


def call(function: str, *arguments: Any) -> Any:
    """Call the driver, and return its result without the status."""
    status, *results = getattr(bindings(), function)(*arguments)
    if int(status):
        raise BackendError(
            f"CUDA failed in {function} with {status.name}. Check the GPU and its memory with nvidia-smi."
        )
    return results[0] if results else None


def count_devices() -> int:
    bindings()
    try:
        call("cuInit", 0)
    except (RuntimeError, OSError) as error:
        reason = (
            first_line(error).partition(". ")[0] if isinstance(error, BackendError) else "no NVIDIA driver is installed"
        )
        raise BackendError(
            f"No NVIDIA GPU can be used here ({reason}). Use a machine with one, or run model.onnx on the CPU."
        ) from error
    return int(call("cuDeviceGetCount"))


def require_driver(cuda: int, user: str) -> None:
    """Fail unless the driver runs programs built for this major version of CUDA. `user` names such a program."""
    major, minor = divmod(int(call("cuDriverGetVersion")) // 10, 100)
    if major < cuda:
        raise BackendError(f"The NVIDIA driver is too old: it runs CUDA {major}.{minor}, and {user} needs {cuda}.")


def has_gpu() -> bool:
    try:
        return count_devices() > 0
    except BackendError:
        return False


class Device:
    """A GPU's primary context, which torch and CuPy use too. `with device:` makes it current in any thread."""

    def __init__(self, index: int) -> None:
        if index >= (count := count_devices()):
            raise BackendError(f"There is no cuda:{index}, as this machine shows {count} GPUs. Choose one from cuda:0.")
        self.index = index
        self._handle = call("cuDeviceGet", index)
        self._context = call("cuDevicePrimaryCtxRetain", self._handle)
        weakref.finalize(self, call, "cuDevicePrimaryCtxRelease", self._handle).atexit = False  # type: ignore[misc]

    def __enter__(self) -> "Device":
        call("cuCtxPushCurrent", self._context)
        return self

    def __exit__(self, *_: object) -> None:
        call("cuCtxPopCurrent")

    def describe(self) -> str:
        """Such as "NVIDIA GeForce RTX 4090 (sm89)"."""
        name = call("cuDeviceGetName", 256, self._handle).partition(b"\0")[0].decode()
        attribute = bindings().CUdevice_attribute
        major = call("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, self._handle)
        minor = call("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, self._handle)
        return f"{name} (sm{major}{minor})"

    def free_bytes(self) -> int:
        with self:
            return int(call("cuMemGetInfo"))
