"""`Live`: the one way from a video's frames to their maps, raw or refined.

Each frame goes through three steps. `Live.push` does all three for an array, and `mam-run` gives each its own thread.

1. `Live.prepare` resizes the frame to the network's size and detects a scene cut.
2. `Live.infer` runs the engine, and gives a small `Result` for each frame.
3. `Result.low_res_map` or `Result.alpha` turns that into a map.
"""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, overload

import numpy as np

from .arrays import Array, CudaArray, HostMemory, Map, Memory, Pixels, check_host_frame
from .cuda.array import DeviceArray, is_gpu_array
from .cuda.memory import GpuMemory
from .errors import InputError, require
from .images import resize, to_frame_size
from .refinement import FrameView, Refiner, Region, RegionLogits, RgbView, fit_edges
from .refinement.regions import sigmoid
from .scenes import is_cut_between_thumbnails, read_thumbnails
from .schedule import Mapper, Scheduler
from .session import Session


@dataclass(frozen=True)
class PreparedFrame:
    """A frame that is ready for `Live.infer`."""

    view: Any  # The `FrameView` that was given. It is None for an array that is not refined, as nothing reads it again.
    shape: tuple[int, ...]  # The frame's own height and width.
    pixels: Array  # The frame at the network's size.
    after_cut: bool  # Whether a scene cut comes just before it. This is never true for a video's first frame.


@dataclass(frozen=True)
class Result:
    """What the engine found in a frame. The methods need no engine and keep no state, so any thread may call them."""

    frame: PreparedFrame
    output: Any  # The network's own map, or a `RegionLogits` if the video is refined.

    def low_res_map(self) -> np.ndarray:
        """The whole frame's map at the network's size, as float32 in [0, 1]."""
        if isinstance(self.output, RegionLogits):
            return sigmoid(self.output.resample(Region.whole(self.frame.shape), self.frame.pixels.shape[:2]))
        return self.output

    def alpha(self) -> np.ndarray:
        """For a refined video only: the map as uint8 at the frame's size, with its edges fitted to the frame."""
        return fit_edges(self.frame.view, self.output)


class Live:
    """One video on an engine, from `Engine.live`. Many can share the engine, and each may be used from any thread."""

    def __init__(self, session: Session, output: str, refine: bool) -> None:
        self._session = session
        self._output = output
        self._refine = refine
        self._lock = threading.Lock()
        self._mapper: Mapper[PreparedFrame] | None = None  # This is None until a video has started.
        self._resizer: Resizer = HostResizer()
        self._last_thumbnail: np.ndarray | None = None

    @overload
    def push(self, frame: np.ndarray) -> list[Map]: ...
    @overload
    def push(self, frame: CudaArray) -> list[DeviceArray]: ...
    @overload
    def push(self, frame: Pixels) -> list[Any]: ...
    def push(self, frame: Any) -> list[Any]:
        """Add the video's next frame.

        A frame that is refused with an InputError changes nothing. After any other error, the frames that were waiting
        get no maps, and the next frame starts a new video.

        Args:
            frame: uint8 RGB (H, W, 3) of any size, in host or GPU memory. Its memory may be reused once this returns.

        Returns:
            The float32 maps (H, W) that are now complete, in the order of their frames. There may be none.
        """
        with self._lock:
            return list(self._push(frame))

    def flush(self) -> list[Any]:
        """End the video, and return the maps of the frames that were still waiting. The next frame starts a new one."""
        with self._lock:
            return list(map(self._full_size_map, self.drain()))

    def run(self, frames: Iterable[Any]) -> Iterator[Any]:
        """Push each frame and then flush, lazily, so that only one full-size map exists at a time."""
        for maps in map(self._push, frames):
            yield from maps
        yield from map(self._full_size_map, self.drain())

    def prepare(self, view: FrameView, force_cut: bool = False) -> PreparedFrame:
        """Resize the next frame and detect a cut. This does not use the engine, so it may run beside `infer`.

        `view` must not change until its result has been used. `force_cut` is for a frame that is known to be unrelated
        to the previous one, such as a photo.
        """
        size = self._session.spec.size
        pixels = view.rgb(Region.whole(view.shape), (size, size))
        return PreparedFrame(view, view.shape, pixels, self._detect_cut(pixels, HostMemory(), force_cut))

    def infer(self, frame: PreparedFrame) -> Iterator[Result]:
        """Give the results that are now complete, in order. Read them to the end before the next call."""
        mapper = self._mapper or self._new_mapper(frame)
        self._mapper = None  # A mapper that fails cannot continue, so it is put back only after success.
        for finished, output in mapper.push(frame.view if self._refine else frame.pixels, frame, frame.after_cut):
            yield Result(finished, output)
        self._mapper = mapper

    def drain(self) -> Iterator[Result]:
        """End the video, and give the results of the frames that were still waiting."""
        mapper = self._mapper
        self._mapper = self._last_thumbnail = None
        if mapper:
            for finished, output in mapper.flush():
                yield Result(finished, output)

    def _new_mapper(self, first: PreparedFrame) -> Mapper[PreparedFrame]:
        schedule = Scheduler(self._session, self._session.memory_of(first.pixels), self._output)
        return Refiner(schedule) if self._refine else schedule.mapper()

    def _detect_cut(self, pixels: Array, memory: Memory, force_cut: bool = False) -> bool:
        (thumbnail,) = read_thumbnails(pixels.reshape((1, *pixels.shape)), memory)
        previous = self._last_thumbnail
        self._last_thumbnail = thumbnail
        return previous is not None and (force_cut or is_cut_between_thumbnails(previous, thumbnail))

    def _push(self, array: Any) -> Iterator[Array]:
        try:
            with self._session.use():
                frame = self._prepare_refined(array) if self._refine else self._prepare_raw(array)
        except InputError:
            raise
        except Exception:
            self._mapper = None
            raise
        return map(self._full_size_map, self.infer(frame))

    def _prepare_refined(self, array: Any) -> PreparedFrame:
        if is_gpu_array(array):
            raise InputError("Refinement takes frames in host memory. Copy them from the GPU, or leave refine off.")
        return self.prepare(RgbView(check_host_frame(array).copy()))

    def _prepare_raw(self, array: Any) -> PreparedFrame:
        """Like `prepare`, but the array may be on a GPU, and only its resized copy is kept."""
        if self._mapper is None:
            self._resizer = resizer_for(self._session.memory_of(array))
        elif is_gpu_array(array) == isinstance(self._resizer, HostResizer):
            raise InputError("Some frames are on a GPU and others in host memory. Keep a stream to one of them.")
        spec = self._session.spec
        pixels, shape = self._resizer.to_network(array, spec.size)
        # Only an engine with key frames gives wrong maps across a cut, so the others save the search.
        after_cut = spec.has_key_frames and self._detect_cut(pixels, self._session.memory_of(pixels))
        return PreparedFrame(None, shape, pixels, after_cut)

    def _full_size_map(self, result: Result) -> Array:
        if self._refine:
            return np.divide(result.alpha(), 255, dtype=np.float32)
        with self._session.use():
            return self._resizer.to_frame(result.output, result.frame.shape)


class Resizer(Protocol):
    """The two resizes around the network, for arrays in one kind of memory."""

    def to_network(self, frame: Any, size: int, /) -> tuple[Array, tuple[int, ...]]:
        """Check a caller's frame. Return a copy at the network's size, and the frame's own height and width."""

    def to_frame(self, saliency: Any, shape: tuple[int, ...], /) -> Array:
        """Return a copy of a map at this height and width, which the caller will own."""


class HostResizer:
    def to_network(self, frame: Any, size: int) -> tuple[np.ndarray, tuple[int, ...]]:
        frame = check_host_frame(frame)
        return resize(frame, size, size), frame.shape[:2]

    def to_frame(self, saliency: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        return saliency.copy() if saliency.shape == shape else to_frame_size(saliency, shape)


def resizer_for(memory: Memory) -> Resizer:
    if not isinstance(memory, GpuMemory):
        return HostResizer()
    require("torch")
    from .backends.pytorch.gpu_support import require_torch_cuda
    from .cuda.resize import GpuResizer

    require_torch_cuda(memory.gpu.index)
    return GpuResizer(memory)
