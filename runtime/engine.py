"""`Engine`: from clips or a stream of frames to saliency maps.

In shapes, B is the number of clips, S is the side of the network's input (`Engine.spec.size`), and H and W are the
height and width of a frame.
"""

import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, overload

import numpy as np

from .arrays import Array, CudaArray, Map, Memory, Pixels, as_host_array
from .backends import Backend, Library
from .backends.opening import open_backend
from .clips import CLIP_FRAMES
from .cuda.array import DeviceArray
from .cuda.memory import GpuMemory
from .errors import InputError
from .files import StrPath
from .schedule import Scheduler
from .session import Session

if TYPE_CHECKING:
    from .live import Live


class Engine:
    """Runs a file from `mam-export`. Any thread may call it, and the caller owns the results.

    Args:
        path: A .plan, .onnx or .pt2 file, or a back end that is open already.
        device: "cpu", "cuda" or "cuda:N". The default is the first GPU if the file's library can use one.
        threads: The most CPU cores that an .onnx file may use. The default is all of them.
        library: "onnxruntime" or "openvino", to run an .onnx file on a CPU. The default is the faster one.
    """

    def __init__(
        self,
        path: StrPath | Backend,
        device: str | None = None,
        threads: int | None = None,
        library: Library | None = None,
    ) -> None:
        self.backend = (
            open_backend(Path(path), device, threads, library) if isinstance(path, str | os.PathLike) else path
        )
        self.spec = self.backend.spec
        self.device = self.backend.device
        self.session = Session(self.backend)

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise InputError("An Engine cannot be pickled or copied. Pass its file's path, and open one in each process.")

    def close(self) -> None:
        """Wait for calls on other threads to leave the back end, then free everything. Closing twice is harmless."""
        self.session.close()

    @overload
    def __call__(self, clips: np.ndarray) -> Map: ...
    @overload
    def __call__(self, clips: CudaArray) -> DeviceArray: ...
    @overload
    def __call__(self, clips: Pixels) -> Any: ...
    def __call__(self, clips: Any) -> Any:
        """Compute the saliency maps of a clip, or of a batch of clips.

        Args:
            clips: uint8 RGB (4, S, S, 3) or (B, 4, S, S, 3), where S is `spec.size`. It may be in GPU memory.

        Returns:
            float32 (4, S, S) or (B, 4, S, S) in [0, 1], in the same kind of memory as `clips`.
        """
        return self._infer(clips, "saliency", CLIP_FRAMES)

    @overload
    def motion(self, clips: np.ndarray) -> Map: ...
    @overload
    def motion(self, clips: CudaArray) -> DeviceArray: ...
    @overload
    def motion(self, clips: Pixels) -> Any: ...
    def motion(self, clips: Any) -> Any:
        """Compute the motion between neighbouring frames. The engine must have been exported with `--motion`.

        Args:
            clips: uint8 RGB (4, S, S, 3) or (B, 4, S, S, 3), where S is `spec.size`. It may be in GPU memory.

        Returns:
            float32 (3, S, S) or (B, 3, S, S) in [0, 1], with one map for each pair of neighbouring frames.
        """
        self.spec.require_motion()
        return self._infer(clips, "motion", CLIP_FRAMES - 1)

    def live(self, *, refine: bool = False) -> "Live":
        """Start a video whose frames the caller pushes one by one. Use one for each camera.

        Args:
            refine: Whether to add a crop pass, temporal smoothing and edge fitting. The frames must be in host memory.
        """
        return self._live("saliency", refine)

    @overload
    def stream(self, frames: Iterable[np.ndarray], *, refine: bool = False) -> Iterator[Map]: ...
    @overload
    def stream(self, frames: Iterable[CudaArray], *, refine: bool = False) -> Iterator[DeviceArray]: ...
    @overload
    def stream(self, frames: Iterable[Pixels], *, refine: bool = False) -> Iterator[Any]: ...
    def stream(self, frames: Iterable[Any], *, refine: bool = False) -> Iterator[Any]:
        """Compute the saliency maps of a video lazily, in constant memory.

        Bars or a still page around the footage are left out: the network does not see them, and their map is zero.

        Args:
            frames: uint8 RGB frames (H, W, 3) of any size, all in host memory or all on the GPU. A frame's memory may
                be reused as soon as the next frame is asked for.
            refine: Whether to add a crop pass, temporal smoothing and edge fitting. The frames must be in host memory.

        Returns:
            One float32 map (H, W) in [0, 1] for each frame, in order, in the same kind of memory as the frames.
        """
        return self.live(refine=refine).run(frames)

    @overload
    def stream_motion(self, frames: Iterable[np.ndarray]) -> Iterator[Map]: ...
    @overload
    def stream_motion(self, frames: Iterable[CudaArray]) -> Iterator[DeviceArray]: ...
    @overload
    def stream_motion(self, frames: Iterable[Pixels]) -> Iterator[Any]: ...
    def stream_motion(self, frames: Iterable[Any]) -> Iterator[Any]:
        """Compute each frame's motion towards the next one. The engine must have been exported with `--motion`.

        Args:
            frames: uint8 RGB frames (H, W, 3) of any size, as for `stream`.

        Returns:
            One float32 map (H, W) in [0, 1] for each frame, in order. The last frame has no next frame, so its map is
            all zeros.
        """
        self.spec.require_motion()
        return self._live("motion", refine=False).run(frames)

    @overload
    def predict(self, photo: np.ndarray, *, refine: bool = False) -> Map: ...
    @overload
    def predict(self, photo: CudaArray, *, refine: bool = False) -> DeviceArray: ...
    @overload
    def predict(self, photo: Pixels, *, refine: bool = False) -> Any: ...
    def predict(self, photo: Any, *, refine: bool = False) -> Any:
        """Compute the saliency map of a single image.

        Args:
            photo: uint8 RGB (H, W, 3) of any size, in host or GPU memory.
            refine: Whether to add a crop pass and edge fitting. The image must be in host memory.

        Returns:
            float32 (H, W) in [0, 1], in the same kind of memory as `photo`.
        """
        (saliency,) = self.stream([photo], refine=refine)
        return saliency

    def _live(self, output: str, refine: bool) -> "Live":
        from .live import Live  # It needs OpenCV, which is slow to import, so import it only when needed.

        return Live(self.session, output, refine)

    def _infer(self, pixels: Any, output: str, maps_per_clip: int) -> Any:
        size = self.spec.size
        with self.session.use():
            memory = self.session.memory_of(pixels)
            clips = _check_clips(pixels, memory, size)
            batch_shape = clips.shape[:-4]  # This is empty for a single clip.
            clips = clips.reshape((math.prod(batch_shape), *clips.shape[-4:]))
            maps = memory.empty((len(clips), maps_per_clip, size, size), for_caller=True)
        Scheduler(self.session, memory, output).run_clips(clips, maps)
        return maps.reshape((*batch_shape, maps_per_clip, size, size))


def _check_clips(pixels: Any, memory: Memory, size: int) -> Array:
    clips = memory.borrow(pixels).as_contiguous() if isinstance(memory, GpuMemory) else as_host_array(pixels)
    clip_shape = (CLIP_FRAMES, size, size, 3)
    if clips.dtype != np.uint8 or clips.shape[-4:] != clip_shape or len(clips.shape) > 5:
        raise InputError(
            f"The clip is {clips.dtype} {clips.shape}. Give uint8 RGB {clip_shape} or a batch of them, not normalised. "
            "engine.stream takes frames of any size."
        )
    return clips
