"""Checking the pixels that a caller gives."""

from typing import Any

import numpy as np

from .arrays import Array, HostMemory, Memory
from .backends import Backend
from .clips import CLIP_FRAMES
from .cuda.array import is_gpu_array
from .cuda.memory import GpuMemory
from .cuda.runner import CudaRunner
from .errors import InputError


def memory_of(pixels: Any, backend: Backend) -> Memory:
    """Where `pixels` are, which is where their maps will be."""
    if not is_gpu_array(pixels):
        return HostMemory()
    if isinstance(backend, CudaRunner):
        return backend.memory
    raise InputError('The pixels are on a GPU and the engine on the CPU. Copy them, or pass device="cuda".')


def check_clips(given: Any, memory: Memory, size: int) -> Array:
    """A clip or a batch of them, in host or GPU memory as it came."""
    clips = memory.borrow(given).as_contiguous() if isinstance(memory, GpuMemory) else as_host_array(given)
    clip = (CLIP_FRAMES, size, size, 3)
    if clips.dtype != np.uint8 or clips.shape[-4:] != clip or len(clips.shape) > 5:
        raise InputError(
            f"The clip is {clips.dtype} {clips.shape}. Give uint8 RGB {clip} or a batch of them, not normalised. "
            "engine.stream takes frames of any size."
        )
    return clips


def check_host_frame(given: Any) -> np.ndarray:
    frame = as_host_array(given)
    check_frame_layout(frame.dtype, frame.shape)
    return frame


def check_frame_layout(dtype: np.dtype, shape: tuple[int, ...]) -> None:
    if dtype != np.uint8 or len(shape) != 3 or shape[2] != 3 or 0 in shape:
        raise InputError(f"A frame is {dtype} {shape}. Give uint8 RGB (height, width, 3), not normalised.")


def as_host_array(pixels: Any) -> np.ndarray:
    try:
        return np.asarray(pixels)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError("The frames do not form one array. Give uint8 RGB frames of one size.") from error
