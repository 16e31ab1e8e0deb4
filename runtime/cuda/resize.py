"""The two resizes around the network, for frames in GPU memory.

PyTorch's bilinear resize samples where OpenCV's INTER_LINEAR does, reads any strides, needs no compiling for a new
size, and keeps its working memory for the next frame.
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
    """The `Resizer` protocol on a GPU. A resize is complete when it returns, so a decoder may reuse its frame."""

    def __init__(self, memory: GpuMemory) -> None:
        self._memory = memory

    def to_network(self, given: object, size: int) -> tuple[DeviceArray, tuple[int, ...]]:
        # Borrow the frame while PyTorch's current stream is still the caller's, because that stream may be filling it.
        frame = self._memory.borrow(given, _stream(self._memory.gpu.index).cuda_stream)
        check_frame_layout(frame.dtype, frame.shape)
        pixels = self._memory.empty((size, size, 3), np.uint8)
        with _working_on(self._memory.gpu):
            resized = _bilinear(_read(frame).permute(2, 0, 1).float(), (size, size))
            _as_tensor(pixels).copy_(resized.round_().permute(1, 2, 0))
        return pixels, frame.shape[:2]

    def to_frame(self, result: DeviceArray, shape: tuple[int, ...]) -> DeviceArray:
        resized = self._memory.empty(shape, for_caller=True)
        with _working_on(self._memory.gpu):
            # Interpolation can exceed 1 by a rounding error.
            torch.clamp(_bilinear(_as_tensor(result)[None], shape)[0], max=1, out=_as_tensor(resized))
        return resized


def _bilinear(planes: Tensor, shape: tuple[int, ...]) -> Tensor:
    return F.interpolate(planes[None], shape, mode="bilinear", align_corners=False)[0]


def _read(frame: StridedArray) -> Tensor:
    """Convert a frame to a tensor. PyTorch has no negative strides, as in `bgr[..., ::-1]`, so those are flipped."""
    backwards = [axis for axis, stride in enumerate(frame.strides) if stride < 0]
    start = frame.address + sum(frame.strides[axis] * (frame.shape[axis] - 1) for axis in backwards)
    tensor = _as_tensor(replace(frame, address=start, strides=tuple(map(abs, frame.strides))))
    return tensor.flip(backwards) if backwards else tensor


def _as_tensor(array: DeviceArray | StridedArray) -> Tensor:
    return torch.as_tensor(array, device=torch.device("cuda", array.device.index))


@functools.cache
def _stream(index: int) -> torch.cuda.Stream:
    """All engines on a GPU share this stream, because PyTorch caches memory separately for each stream."""
    return torch.cuda.Stream(index)


@contextmanager
def _working_on(gpu: Device) -> Iterator[None]:
    with gpu, torch.cuda.stream(_stream(gpu.index)):
        try:
            yield
        except RuntimeError as error:
            raise BackendError(
                f"PyTorch cannot resize on the GPU ({first_line(error)}). Check its free memory with nvidia-smi."
            ) from error
        finally:
            _stream(gpu.index).synchronize()
