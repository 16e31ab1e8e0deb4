"""`Engine`: from clips or a stream of frames to saliency maps."""

import os
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, NoReturn

from .backends import Backend, open_backend
from .clips import CLIP_FRAMES
from .cuda.array import is_gpu_array
from .errors import InputError
from .files import StrPath
from .inputs import check_clips, memory_of
from .schedule import Frame, Schedule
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
        library: Literal["onnxruntime", "openvino"] | None = None,
    ) -> None:
        self.backend = (
            open_backend(Path(path), device, threads, library) if isinstance(path, str | os.PathLike) else path
        )
        self.spec, self.device = self.backend.spec, self.backend.device
        self._session = Session(self.backend)

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise InputError("An Engine cannot be pickled or copied. Pass its file's path, and open one in each process.")

    def close(self) -> None:
        """Free everything, once other threads have left the back end. Closing twice is harmless."""
        self._session.close()

    def __call__(self, clips: Any) -> Any:
        """uint8 RGB (4, S, S, 3) -> float32 (4, S, S) in [0, 1], with or without a leading batch axis.

        A GPU array gives a GPU array, and neither touches the host.
        """
        return self._infer(clips, "saliency", CLIP_FRAMES)

    def motion(self, clips: Any) -> Any:
        """As a call, but three maps a clip: the motion between each pair of neighbouring frames."""
        self.spec.require_motion()
        return self._infer(clips, "motion", CLIP_FRAMES - 1)

    def stream(self, frames: Iterable[Any]) -> Iterator[Any]:
        """uint8 RGB frames (H, W, 3) of any size -> one float32 map (H, W) each, in order, in constant memory.

        GPU frames give GPU maps. A frame's memory may be reused as soon as the next frame is asked for.
        """
        return self._stream(frames, "saliency")

    def stream_motion(self, frames: Iterable[Any]) -> Iterator[Any]:
        """As `stream`, but each frame's motion towards its successor. The last frame gets zeros."""
        self.spec.require_motion()
        return self._stream(frames, "motion")

    def _infer(self, given: Any, output: str, count: int) -> Any:
        size = self.spec.size
        with self._session.use() as backend:
            memory = memory_of(given, backend)
            clips = check_clips(given, memory, size)
            leading = clips.shape[:-4]
            clips = clips.reshape((leading[0] if leading else 1, *clips.shape[-4:]))
            maps = memory.empty((len(clips), count, size, size), for_caller=True)
        Schedule(self._session, memory, output).run_clips(clips, maps)
        return maps.reshape((*leading, count, size, size))

    def _stream(self, frames: Iterable[Any], output: str) -> Iterator[Any]:
        from .resizing import resizer_for  # OpenCV takes longer to import than all the rest.

        frames = iter(frames)
        if not (first := list(islice(frames, 1))):
            return
        memory, on_gpu = memory_of(first[0], self.backend), is_gpu_array(first[0])
        resizer = resizer_for(memory)

        def to_network(frame: Any) -> Frame:
            if is_gpu_array(frame) != on_gpu:
                raise InputError("Some frames are on a GPU and others in host memory. Keep a stream to one of them.")
            with self._session.use():
                return Frame(*resizer.to_network(frame, self.spec.size))

        # Popped, so that the first frame's memory is not held until the stream ends.
        small = chain([to_network(first.pop())], map(to_network, frames))
        for frame, result in Schedule(self._session, memory, output).run_video(small):
            with self._session.use():
                resized = resizer.to_frame(result, frame.shape)
            yield resized
