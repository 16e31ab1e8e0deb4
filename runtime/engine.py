"""`Engine`: from clips or a stream of frames to saliency maps."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .backends import Backend, open_backend
from .clips import CLIP_FRAMES
from .cuda.array import DeviceArray
from .files import StrPath
from .inputs import check_clips, check_frame
from .schedule import Frame, run_clips, run_video
from .session import Session


class Engine:
    """Runs a .plan, .onnx or .pt2 file from `mam-export`. It works from any thread, and results are the caller's.

    `device` is "cpu", "cuda" or "cuda:N". By default it is the first GPU if the file's library can use one.
    `threads` limits the cores that ONNX Runtime takes.
    """

    def __init__(self, path: StrPath | Backend, device: str | None = None, threads: int | None = None) -> None:
        self.backend = open_backend(Path(path), device, threads) if isinstance(path, str | os.PathLike) else path
        self.spec, self.device = self.backend.spec, self.backend.device
        self._session = Session(self.backend)

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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

    def stream(self, frames: Iterable[Any]) -> Iterator[np.ndarray]:
        """uint8 RGB frames (H, W, 3) of any size -> one float32 map (H, W) each, in order, in constant memory."""
        return self._stream(frames, "saliency")

    def stream_motion(self, frames: Iterable[Any]) -> Iterator[np.ndarray]:
        """As `stream`, but each frame's motion towards its successor. The last frame gets zeros."""
        self.spec.require_motion()
        return self._stream(frames, "motion")

    def _infer(self, given: Any, output: str, count: int) -> Any:
        with self._session.use() as backend:
            clips = check_clips(given, backend)
        leading = clips.shape[:-4]
        clips = clips.reshape((leading[0] if leading else 1, *clips.shape[-4:]))
        shape = (len(clips), count, self.spec.size, self.spec.size)
        maps = DeviceArray.empty(shape, clips.device) if isinstance(clips, DeviceArray) else np.empty(shape, np.float32)
        run_clips(self._session, clips, output, maps)
        return maps.reshape((*leading, *shape[1:]))

    def _stream(self, frames: Iterable[Any], output: str) -> Iterator[np.ndarray]:
        from .images import resize  # OpenCV takes longer to import than all the rest.

        size = self.spec.size
        small = (Frame(resize(frame, size, size), frame.shape[:2]) for frame in map(check_frame, frames))
        for frame, result in run_video(self._session, small, output):
            resized = resize(result, *frame.shape)
            yield np.minimum(resized, 1, out=resized)  # Interpolation can pass it by a rounding error.
