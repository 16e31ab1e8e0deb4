"""Calls to the CUDA driver with error checking, and a device's primary context."""

import functools
import threading
import weakref
from types import ModuleType
from typing import Any

from ..errors import BackendError, UnavailableError, first_line, require

# These map a major version of CUDA to the oldest driver release and compute capability that it supports.
_OLDEST_DRIVER = {12: 525, 13: 580}
_OLDEST_ARCHITECTURE = {13: 75}


class _ThreadState(threading.local):
    """Each thread's stack of the graph capture modes that `Device.__exit__` restores."""

    def __init__(self) -> None:
        self.capture_modes: list[Any] = []


_thread = _ThreadState()


@functools.cache
def bindings() -> ModuleType:
    return require("cuda.bindings.driver")


def call(function: str, *arguments: Any) -> Any:
    """Call a function of the driver, raise an error if it fails, and return its first result after the status."""
    status, *results = getattr(bindings(), function)(*arguments)
    if int(status):
        kind = UnavailableError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else BackendError
        raise kind(f"CUDA failed in {function} with {status.name}. Check the GPU and its memory with nvidia-smi.")
    return results[0] if results else None


def relaxed_capture() -> Any:
    """Return the graph capture mode in which CUDA allows calls such as allocations while a capture is under way."""
    return bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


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


def has_gpu() -> bool:
    try:
        return count_devices() > 0
    except BackendError:
        return False


class Device:
    """A GPU's primary context, which torch and CuPy use too. `with device:` makes it current in any thread."""

    def __init__(self, index: int) -> None:
        count = count_devices()
        if index >= count:
            raise BackendError(f"There is no cuda:{index}, as this machine shows {count} GPUs. Choose one from cuda:0.")
        self.index = index
        self._handle = call("cuDeviceGet", index)
        self._context = call("cuDevicePrimaryCtxRetain", self._handle)
        weakref.finalize(self, call, "cuDevicePrimaryCtxRelease", self._handle).atexit = False  # type: ignore[misc]

    def __enter__(self) -> "Device":
        call("cuCtxPushCurrent", self._context)
        # Use the relaxed mode. By default this thread could not allocate or wait while another captures a CUDA graph.
        _thread.capture_modes.append(call("cuThreadExchangeStreamCaptureMode", relaxed_capture()))
        return self

    def __exit__(self, *_: object) -> None:
        call("cuThreadExchangeStreamCaptureMode", _thread.capture_modes.pop())
        call("cuCtxPopCurrent")

    @property
    def architecture(self) -> int:
        """The compute capability as one number, such as 89 for 8.9."""
        attribute = bindings().CUdevice_attribute
        major = call("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, self._handle)
        minor = call("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, self._handle)
        return int(10 * major + minor)

    def describe(self) -> str:
        """Return the GPU's name and architecture, such as "NVIDIA GeForce RTX 4090 (sm89)"."""
        name = call("cuDeviceGetName", 256, self._handle).partition(b"\0")[0].decode()
        return f"{name} (sm{self.architecture})"

    def require_cuda(self, version: str, library: str) -> None:
        """Fail unless this GPU and its driver run `library`, which was built for CUDA `version`, such as "13.0"."""
        needed = int(version.partition(".")[0])
        alternatives = "install the libraries for CUDA 12 as docs/install.md says, or run model.onnx on the CPU"
        if self.architecture < _OLDEST_ARCHITECTURE.get(needed, 0):
            raise UnavailableError(
                f"{self.describe()} is too old for {library}: CUDA {needed} needs sm{_OLDEST_ARCHITECTURE[needed]} "
                f"or later. Use a newer GPU, {alternatives}."
            )
        major, minor = divmod(int(call("cuDriverGetVersion")) // 10, 100)
        if major < needed:
            release = f" to {_OLDEST_DRIVER[needed]} or later" if needed in _OLDEST_DRIVER else ""
            raise UnavailableError(
                f"The NVIDIA driver is too old: it runs CUDA {major}.{minor}, and {library} needs CUDA {needed}. "
                f"Upgrade the driver{release}, {alternatives}."
            )

    def free_bytes(self) -> int:
        with self:
            return int(call("cuMemGetInfo"))
