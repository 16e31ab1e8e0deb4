"""Checking the pixels that a caller gives."""

from typing import Any

import numpy as np

from .arrays import Array
from .backends import Backend
from .clips import CLIP_FRAMES
from .cuda.array import is_gpu_array
from .cuda.runner import CudaRunner
from .errors import InputError


def check_clips(clips: Any, backend: Backend) -> Array:
    """A clip or a batch of them, in host or GPU memory as it came."""
    if not is_gpu_array(clips):
        clips = _as_array(clips)
    elif isinstance(backend, CudaRunner):
        clips = backend.borrow(clips)
    else:
        raise InputError('The clip is on a GPU and the engine on the CPU. Copy it, or pass device="cuda".')
    clip = (CLIP_FRAMES, backend.spec.size, backend.spec.size, 3)
    if clips.dtype != np.uint8 or clips.shape[-4:] != clip or len(clips.shape) > 5:
        raise InputError(
            f"The clip is {clips.dtype} {clips.shape}. Give uint8 RGB {clip} or a batch of them, not normalised. "
            "engine.stream takes frames of any size."
        )
    return clips


def check_frame(frame: Any) -> np.ndarray:
    if is_gpu_array(frame):
        raise InputError("stream takes frames in host memory. Call the engine itself with clips that are on the GPU.")
    frame = _as_array(frame)
    if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or not frame.size:
        raise InputError(f"A frame is {frame.dtype} {frame.shape}. Give uint8 RGB (height, width, 3), not normalised.")
    return frame


def _as_array(pixels: Any) -> np.ndarray:
    try:
        return np.asarray(pixels)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError("The frames do not form one array. Give uint8 RGB frames of one size.") from error
