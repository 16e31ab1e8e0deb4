"""`Engine`: from clips or a stream of frames to saliency maps."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn, overload

import numpy as np

from .arrays import CudaArray, Map, Pixels
from .backends import Backend, Library
from .backends.opening import open_backend
from .clips import CLIP_FRAMES
from .cuda.array import DeviceArray
from .errors import InputError
from .files import StrPath
from .inputs import check_clips, memory_of
from .live import Live
from .schedule import Schedule
from .session import Session


class Engine:
    """Runs a .plan, .onnx or .pt2 file from `mam-export`. It works from any thread, and results are the caller's.

    `device` is "cpu", "cuda" or "cuda:N". By default it is the first GPU if the file's library can use one.
    `threads` limits the cores that an .onnx file takes. Its `library` is "onnxruntime" or "openvino", and by default
    the faster one.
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
        self.spec, self.device = self.backend.spec, self.backend.device
        self.session = Session(self.backend)

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise InputError("An Engine cannot be pickled or copied. Pass its file's path, and open one in each process.")

    def close(self) -> None:
        """Free everything, once other threads have left the back end. Closing twice is harmless."""
        self.session.close()

    @overload
    def __call__(self, clips: np.ndarray) -> Map: ...
    @overload
    def __call__(self, clips: CudaArray) -> DeviceArray: ...
    @overload
    def __call__(self, clips: Pixels) -> Any: ...
    def __call__(self, clips: Any) -> Any:
        """uint8 RGB (4, S, S, 3) -> float32 (4, S, S) in [0, 1], with or without a leading batch axis.

        A GPU array gives a GPU array, and neither touches the host.
        """
        return self._infer(clips, "saliency", CLIP_FRAMES)

    @overload
    def motion(self, clips: np.ndarray) -> Map: ...
    @overload
    def motion(self, clips: CudaArray) -> DeviceArray: ...
    @overload
    def motion(self, clips: Pixels) -> Any: ...
    def motion(self, clips: Any) -> Any:
        """As a call, but three maps a clip: the motion between each pair of neighbouring frames."""
        self.spec.require_motion()
        return self._infer(clips, "motion", CLIP_FRAMES - 1)

    def live(self, *, refine: bool = False) -> Live:
        """A video of its own, whose frames the caller pushes. Take one for each camera.

        `refine` looks again at the objects, steadies the maps, and fits their edges to the full-size frames.
        """
        return Live(self.session, "saliency", refine)

    @overload
    def stream(self, frames: Iterable[np.ndarray], *, refine: bool = False) -> Iterator[Map]: ...
    @overload
    def stream(self, frames: Iterable[CudaArray], *, refine: bool = False) -> Iterator[DeviceArray]: ...
    @overload
    def stream(self, frames: Iterable[Pixels], *, refine: bool = False) -> Iterator[Any]: ...
    def stream(self, frames: Iterable[Any], *, refine: bool = False) -> Iterator[Any]:
        """uint8 RGB frames (H, W, 3) of any size -> one float32 map (H, W) each, in order, in constant memory.

        GPU frames give GPU maps. A frame's memory may be reused as soon as the next frame is asked for.
        """
        return self.live(refine=refine).run(frames)

    @overload
    def stream_motion(self, frames: Iterable[np.ndarray]) -> Iterator[Map]: ...
    @overload
    def stream_motion(self, frames: Iterable[CudaArray]) -> Iterator[DeviceArray]: ...
    @overload
    def stream_motion(self, frames: Iterable[Pixels]) -> Iterator[Any]: ...
    def stream_motion(self, frames: Iterable[Any]) -> Iterator[Any]:
        """As `stream`, but each frame's motion towards its successor. The last frame gets zeros."""
        self.spec.require_motion()
        return Live(self.session, "motion", refine=False).run(frames)

    @overload
    def predict(self, photo: np.ndarray, *, refine: bool = False) -> Map: ...
    @overload
    def predict(self, photo: CudaArray, *, refine: bool = False) -> DeviceArray: ...
    @overload
    def predict(self, photo: Pixels, *, refine: bool = False) -> Any: ...
    def predict(self, photo: Any, *, refine: bool = False) -> Any:
        """One uint8 RGB picture (H, W, 3) of any size -> its float32 map (H, W)."""
        (saliency,) = self.stream([photo], refine=refine)
        return saliency

    def _infer(self, given: Any, output: str, count: int) -> Any:
        size = self.spec.size
        with self.session.use() as backend:
            memory = memory_of(given, backend)
            clips = check_clips(given, memory, size)
            leading = clips.shape[:-4]
            clips = clips.reshape((leading[0] if leading else 1, *clips.shape[-4:]))
            maps = memory.empty((len(clips), count, size, size), for_caller=True)
        Schedule(self.session, memory, output).run_clips(clips, maps)
        return maps.reshape((*leading, count, size, size))
