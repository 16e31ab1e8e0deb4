"""Resizes frames in GPU memory to the network's size, and its maps back to the frames' size.

PyTorch does the work, because its bilinear resize samples where OpenCV's INTER_LINEAR does, reads any strides, needs no
compiling for a new size, and keeps its working memory for the next frame.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..arrays import check_frame_layout
from ..errors import BackendError, first_line
from .array import DeviceArray, StridedArray
from .driver import Device
from .memory import GpuMemory


class GpuResizer:
    """A `runtime.live.Resizer` on a GPU. Each resize is complete on return, so a decoder may reuse its frame."""

    def __init__(self, memory: GpuMemory) -> None:
        self._memory = memory

    def to_network(self, array: object, size: int) -> tuple[DeviceArray, tuple[int, ...]]:
        # Borrow the frame before switching CUDA streams, because the caller's current stream may still be filling it.
        frame = self._memory.borrow(array, _stream(self._memory.gpu.index).cuda_stream)
        check_frame_layout(frame.dtype, frame.shape)
        pixels = self._memory.empty((size, size, 3), np.uint8)
        with _on_resize_stream(self._memory.gpu):
            resized = _bilinear(_frame_as_tensor(frame).permute(2, 0, 1).float(), (size, size))
            _as_tensor(pixels).copy_(resized.round_().permute(1, 2, 0))
        return pixels, frame.shape[:2]

    def to_frame(self, result: DeviceArray, shape: tuple[int, ...]) -> DeviceArray:
        resized = self._memory.empty(shape, for_caller=True)
        with _on_resize_stream(self._memory.gpu):
            # Clamp the map, because interpolation can exceed 1 by a rounding error.
            torch.clamp(_bilinear(_as_tensor(result)[None], shape)[0], max=1, out=_as_tensor(resized))
        return resized


def _bilinear(channels: Tensor, shape: tuple[int, ...]) -> Tensor:
    return F.interpolate(channels[None], shape, mode="bilinear", align_corners=False)[0]


def _frame_as_tensor(frame: StridedArray) -> Tensor:
    """Convert a frame to a tensor.

    PyTorch has no negative strides, as in `bgr[..., ::-1]`, so such an axis is read forwards and then flipped.
    """
    reversed_axes = [axis for axis, stride in enumerate(frame.strides) if stride < 0]
    start = frame.address + sum(frame.strides[axis] * (frame.shape[axis] - 1) for axis in reversed_axes)
    tensor = _as_tensor(replace(frame, address=start, strides=tuple(map(abs, frame.strides))))
    return tensor.flip(reversed_axes) if reversed_axes else tensor


def _as_tensor(array: DeviceArray | StridedArray) -> Tensor:
    return torch.as_tensor(array, device=torch.device("cuda", array.device.index))


@functools.cache
def _stream(index: int) -> torch.cuda.Stream:
    """Return the CUDA stream for this GPU's resizes. Engines share it, as PyTorch caches memory for each stream."""
    return torch.cuda.Stream(index)


@contextmanager
def _on_resize_stream(gpu: Device) -> Iterator[None]:
    """Run PyTorch's work on the stream for resizes, and wait for that work at the end."""
    with gpu, torch.cuda.stream(_stream(gpu.index)):
        try:
            yield
        except RuntimeError as error:
            raise BackendError(
                f"PyTorch cannot resize on the GPU ({first_line(error)}). Check its free memory with nvidia-smi."
            ) from error
        finally:
            _stream(gpu.index).synchronize()
