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
from ..views import Region
from .array import DeviceArray, StridedArray
from .driver import Device
from .memory import GpuMemory


class GpuResizer:
    """A `runtime.live.Resizer` on a GPU. Each resize is complete on return, so a decoder may reuse its frame."""

    def __init__(self, memory: GpuMemory) -> None:
        self._memory = memory

    def view(self, given: object) -> "GpuView":
        # Borrow the frame while PyTorch's current stream is still the caller's, because that stream may be filling it.
        frame = self._memory.borrow(given, _stream(self._memory.gpu.index).cuda_stream)
        check_frame_layout(frame.dtype, frame.shape)
        return GpuView(frame, self._memory)

    def to_network(self, view: "GpuView", region: Region, size: int) -> DeviceArray:
        return view.resized(region, (size, size))

    def to_frame(self, result: DeviceArray, region: Region, shape: tuple[int, ...]) -> DeviceArray:
        resized = self._memory.empty(shape, for_caller=True)
        with _on_resize_stream(self._memory.gpu):
            target = _as_tensor(resized)
            if region.shape != shape:
                target.zero_()
            # Clamp the map, because interpolation can exceed 1 by a rounding error.
            torch.clamp(_bilinear(_as_tensor(result)[None], region.shape)[0], max=1, out=target[region.slices])
        return resized


class GpuView:
    """The `PixelSource` protocol for a frame in GPU memory. Only the resized pixels are downloaded."""

    def __init__(self, frame: StridedArray, memory: GpuMemory) -> None:
        self._frame, self._memory = frame, memory
        self.shape = frame.shape[0], frame.shape[1]

    def resized(self, region: Region, shape: tuple[int, int]) -> DeviceArray:
        pixels = self._memory.empty((*shape, 3), np.uint8)
        with _on_resize_stream(self._memory.gpu):
            resized = _bilinear(_frame_as_tensor(self._frame)[region.slices].permute(2, 0, 1).float(), shape)
            _as_tensor(pixels).copy_(resized.round_().permute(1, 2, 0))
        return pixels

    def rgb(self, region: Region, shape: tuple[int, int]) -> np.ndarray:
        return self._memory.read_rows(self.resized(region, shape).reshape((1, *shape, 3)), shape[0])[0]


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
