"""`Live`: the one path from a video's frames to their saliency maps.

A raw map is the network's output, resized to the frame. A refined map also has a crop pass, temporal smoothing and edge
fitting (see `refinement`). Both are computed on the active picture, which is the frame without any bars or still page
around the footage, and both are zero outside it.

Each frame goes through three steps. `Live.push` does all three for an array, and `mam-run` runs each on its own thread.

1. `Live.prepare` finds the active picture, detects a scene cut, and resizes the picture to the network's size.
2. `Live.infer` runs the engine, and yields a small `Result` for each frame.
3. A method of `Result` turns the result into a map.
"""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol, overload

import numpy as np

from .active_picture import PictureTracker, read_sample
from .arrays import Array, CudaArray, Map, Memory, Pixels, check_host_frame
from .cuda.array import DeviceArray, is_gpu_array
from .cuda.memory import GpuMemory
from .errors import InputError, require
from .images import to_frame_size
from .refinement import Refiner, RegionLogits, fit_edges
from .refinement.regions import sigmoid
from .scenes import CutDetector
from .schedule import Mapper, Scheduler
from .session import Session
from .views import CroppedView, FrameView, PixelSource, Region, RgbView, pad_to_frame


@dataclass(frozen=True)
class PreparedFrame:
    """A frame that is ready for `Live.infer`."""

    view: Any  # The caller's `FrameView`. It is None for an array that is not refined, as nothing reads that again.
    shape: tuple[int, ...]  # The height and width of the whole frame.
    picture: Region  # The active picture.
    pixels: Array  # The active picture at the network's size.
    after_cut: bool  # Whether a scene cut comes just before the frame. This is never true for a video's first frame.
    restarts: bool  # Whether the network must see this frame apart from the earlier ones.
    # If the active picture changes within a shot, the previous frame's motion map needs this frame as it would have
    # been cropped before the change. Otherwise this is None.
    pixels_as_before: Array | None = None

    @property
    def picture_view(self) -> FrameView:
        return self.view if self.picture.shape == self.shape else CroppedView(self.view, self.picture)


@dataclass(frozen=True)
class Result:
    """What the engine found in a frame. The methods need no engine and keep no state, so any thread may call them."""

    frame: PreparedFrame
    output: Any  # The network's map of the active picture, or a `RegionLogits` if the video is refined.

    def low_res_map(self) -> np.ndarray:
        """Return the whole frame's map at the network's size, as float32 in [0, 1]."""
        frame, values = self.frame, self.output
        shape = frame.pixels.shape[:2]
        region = frame.picture.scaled(frame.shape, shape)
        if isinstance(values, RegionLogits):
            values = sigmoid(values.resample(Region.whole(frame.picture.shape), shape))
        return pad_to_frame(to_frame_size(values, region.shape), region, shape)

    def raw_map(self) -> np.ndarray:
        """For a raw video only: return the whole frame's float32 map, to be resized to the frame by the caller.

        With bars it has the frame's size already, because a smaller map would lose detail and bleed into the bars.
        """
        frame = self.frame
        if frame.picture.shape == frame.shape:
            return self.output
        return HostResizer().to_frame(self.output, frame.picture, frame.shape)

    def alpha(self) -> np.ndarray:
        """For a refined video only: return the map as uint8 at the frame's size, with its edges fitted to the frame."""
        return pad_to_frame(fit_edges(self.frame.picture_view, self.output), self.frame.picture, self.frame.shape)


class Live:
    """One video on an engine, from `Engine.live`. Many can share the engine, and each may be used from any thread."""

    def __init__(self, session: Session, output: str, refine: bool) -> None:
        self._session = session
        self._output = output
        self._refine = refine
        self._lock = threading.Lock()
        # The mapper schedules the engine's runs for this video. It is None until a video has started.
        self._mapper: Mapper[PreparedFrame | None] | None = None
        self._resizer: Resizer = HostResizer()
        self._pictures: PictureTracker | None = None  # This is None until a frame has been prepared.
        self._cuts = CutDetector()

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
        """End the video, and return the maps of the frames that were still waiting. A later push starts a new video."""
        with self._lock:
            return list(map(self._full_size_map, self.drain()))

    def run(self, frames: Iterable[Any]) -> Iterator[Any]:
        """Push each frame and then flush, lazily, so that only one full-size map exists at a time."""
        for maps in map(self._push, frames):
            yield from maps
        yield from map(self._full_size_map, self.drain())

    def prepare(self, view: FrameView, force_cut: bool = False) -> PreparedFrame:
        """Do step 1 for the next frame. This does not use the engine, so it may run beside `infer`.

        `view` must not change until its result has been used. `force_cut` is for a frame that is known to be unrelated
        to the previous one, such as a photo.
        """
        return self._prepare(view, HostResizer(), force_cut)

    def infer(self, frame: PreparedFrame) -> Iterator[Result]:
        """Yield the results that are now complete, in order. Read them to the end before the next call."""
        mapper = self._mapper or self._new_mapper(frame)
        self._mapper = None  # A mapper that fails cannot continue, so it is put back only after success.
        if frame.pixels_as_before is not None:
            yield from _results(mapper.push(frame.pixels_as_before, None))
        yield from _results(mapper.push(frame.picture_view if self._refine else frame.pixels, frame, frame.restarts))
        self._mapper = mapper

    def drain(self) -> Iterator[Result]:
        """End the video, and yield the results that were still waiting. This is `flush` for callers of `infer`."""
        mapper = self._mapper
        self._mapper = self._pictures = None
        if mapper:
            yield from _results(mapper.flush())

    def _new_mapper(self, first: PreparedFrame) -> Mapper[PreparedFrame | None]:
        schedule = Scheduler(self._session, self._session.memory_of(first.pixels), self._output)
        return Refiner(schedule) if self._refine else schedule.mapper()

    def _prepare(self, view: PixelSource, resizer: "Resizer", force_cut: bool = False) -> PreparedFrame:
        spec, previous = self._session.spec, self._pictures
        if previous is None or force_cut:
            self._cuts = CutDetector()
        continues = previous is not None and previous.shape == view.shape and not force_cut
        pictures = previous if previous and continues else PictureTracker(view.shape)
        self._pictures = pictures
        earlier_picture = pictures.region

        sample = read_sample(view)
        pictures.update(view, sample)
        found_cut = self._cuts.push(sample, pictures.block)
        if found_cut:
            pictures.start_shot(view, sample)
        after_cut = found_cut or (force_cut and previous is not None)

        picture = pictures.region
        has_moved = continues and picture != earlier_picture
        pixels = resizer.to_network(view, picture, spec.size)
        needs_both_crops = has_moved and not after_cut and self._output == "motion"
        as_before = resizer.to_network(view, earlier_picture, spec.size) if needs_both_crops else None
        return PreparedFrame(view, view.shape, picture, pixels, after_cut, after_cut or has_moved, as_before)

    def _push(self, array: Any) -> Iterator[Array]:
        if self._mapper is None:
            self._pictures = None  # The video has not started, or an error has ended it.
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
        frame = self._prepare(self._resizer.view(array), self._resizer)
        # In an engine with key frames, a clip's frames all use deep features of one of them, so a clip must not span a
        # cut. Other engines run straight through a cut, as they do in the paper.
        ignores_cut = frame.after_cut and not self._session.spec.has_key_frames
        return replace(frame, view=None, restarts=frame.restarts and not ignores_cut)

    def _full_size_map(self, result: Result) -> Array:
        if self._refine:
            return np.divide(result.alpha(), 255, dtype=np.float32)
        with self._session.use():
            return self._resizer.to_frame(result.output, result.frame.picture, result.frame.shape)


def _results(outputs: Iterator[tuple[PreparedFrame | None, Any]]) -> Iterator[Result]:
    """Pair each output with its frame. An output without a frame belongs to `pixels_as_before`, and is dropped."""
    return (Result(frame, output) for frame, output in outputs if frame)


class Resizer(Protocol):
    """The two resizes around the network, for arrays in one kind of memory."""

    def view(self, frame: Any, /) -> PixelSource:
        """Check a caller's frame, and return a view of it without copying it."""

    def to_network(self, view: Any, region: Region, size: int, /) -> Array:
        """Return a copy of a region of the view, resized to a square of this size."""

    def to_frame(self, saliency: Any, region: Region, shape: tuple[int, ...], /) -> Array:
        """Return a new map of `shape` for the caller, with `saliency` resized into `region` and zeros elsewhere."""


class HostResizer:
    def view(self, frame: Any) -> RgbView:
        return RgbView(check_host_frame(frame))

    def to_network(self, view: PixelSource, region: Region, size: int) -> np.ndarray:
        return view.rgb(region, (size, size))

    def to_frame(self, saliency: np.ndarray, region: Region, shape: tuple[int, ...]) -> np.ndarray:
        resized = saliency.copy() if saliency.shape == region.shape else to_frame_size(saliency, region.shape)
        return pad_to_frame(resized, region, shape)


def resizer_for(memory: Memory) -> Resizer:
    if not isinstance(memory, GpuMemory):
        return HostResizer()
    require("torch")
    from .backends.pytorch.gpu_support import require_torch_cuda
    from .cuda.resize import GpuResizer

    require_torch_cuda(memory.gpu.index)
    return GpuResizer(memory)
