"""The GPU that plans are built for and files are checked on."""

from runtime import BackendError
from runtime.backends import check_device, gpu_index
from runtime.cuda.driver import Device


def find_gpu(device: str | None) -> Device:
    """`device` is "cuda:N", "cuda", None for the first GPU, or "cpu" for none. The error says why there is none."""
    check_device(device)
    if device == "cpu":
        raise BackendError("The device is cpu.")
    return Device(gpu_index(device))


def optional_gpu(device: str | None) -> Device | None:
    """As `find_gpu`, but only a GPU that was asked for must be there."""
    try:
        return find_gpu(device)
    except BackendError:
        if device in (None, "cpu"):
            return None
        raise
