"""`Engine`: from clips or a stream of frames to saliency maps."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .backends import Backend, open_backend
from .clips import CLIP_FRAMES, Clip, cut_clips, cut_overlapping
from .cuda.array import is_gpu_array
from .cuda.runner import Array, CudaRunner
from .errors import AccuracyError, InputError
from .files import StrPath

Wait = Callable[[], None]


class _Frame(NamedTuple):
    """A frame at the network's size, and the height and width that it had."""

    pixels: np.ndarray
    shape: tuple[int, ...]


class Engine:
    """Runs a .plan, .onnx or .pt2 file from `mam-export`. It works from any thread, and results are the caller's.

    `device` is "cpu", "cuda" or "cuda:N". By default it is the first GPU if the file's library can use one.
    `threads` limits the cores that ONNX Runtime takes.
    """

    def __init__(self, path: StrPath | Backend, device: str | None = None, threads: int | None = None) -> None:
        is_path = isinstance(path, str) or hasattr(path, "__fspath__")
        self.backend: Backend = open_backend(Path(path), device, threads) if is_path else path  # type: ignore[arg-type,assignment]
        self.spec, self.device = self.backend.spec, self.backend.device
        self._calls, self._closed, self._idle = 0, False, threading.Condition()
        self._free = weakref.finalize(self, self.backend.close)

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free everything, once other threads have left the back end. Closing twice is harmless."""
        with self._idle:
            self._closed = True
            self._idle.wait_for(lambda: not self._calls)
            self._free()

    def __call__(self, clips: Any) -> Any:
        """uint8 RGB (4, S, S, 3) -> float32 (4, S, S) in [0, 1], with or without a leading batch axis.

        A GPU array gives a GPU array, and neither touches the host.
        """
        return self._infer(clips, "saliency", CLIP_FRAMES)

    def motion(self, clips: Any) -> Any:
        """As a call, but three maps a clip: the motion between each pair of neighbouring frames."""
        self._need_motion()
        return self._infer(clips, "motion", CLIP_FRAMES - 1)

    def stream(self, frames: Iterable[Any]) -> Iterator[np.ndarray]:
        """uint8 RGB frames (H, W, 3) of any size -> one float32 map (H, W) each, in order, in constant memory."""
        return self._stream(frames, "saliency")

    def stream_motion(self, frames: Iterable[Any]) -> Iterator[np.ndarray]:
        """As `stream`, but each frame's motion towards its successor. The last frame gets zeros."""
        self._need_motion()
        return self._stream(frames, "motion")

    def _need_motion(self) -> None:
        if not self.spec.motion:
            raise InputError("This engine has no motion head. Export it with --motion.")

    @contextmanager
    def _open(self) -> Iterator[Backend]:
        with self._idle:
            if self._closed:
                raise InputError("This engine is closed. Open a new one.")
            self._calls += 1
        try:
            yield self.backend
        finally:
            with self._idle:
                self._calls -= 1
                self._idle.notify_all()

    def _submit(self, inputs: dict[str, Array], outputs: dict[str, Array]) -> Wait:
        check = np.empty(self.spec.outputs["check"].at(len(next(iter(inputs.values())))), np.float32)
        with self._open() as backend:
            finish = backend.submit(inputs, {**outputs, "check": check})

        def wait() -> None:
            finish()
            if not np.isfinite(check).all():
                raise AccuracyError(
                    "The engine's result is not finite, so there is no map. "
                    "Export it again without --fp16, or with these frames as --calib."
                )

        return wait

    def _infer(self, clips: Any, output: str, count: int) -> Any:
        size = self.spec.size
        with self._open() as backend:
            if not is_gpu_array(clips):
                clips = _as_array(clips)
            elif isinstance(backend, CudaRunner):
                clips = backend.borrow(clips)
            else:
                raise InputError('The clip is on a GPU and the engine on the CPU. Copy it, or pass device="cuda".')
            clip = (CLIP_FRAMES, size, size, 3)
            if clips.dtype != np.uint8 or clips.shape[-4:] != clip or len(clips.shape) > 5:
                raise InputError(
                    f"The clip is {clips.dtype} {clips.shape}. Give uint8 RGB {clip} or a batch of them, "
                    "not normalised. engine.stream takes frames of any size."
                )
            leading = clips.shape[:-4]
            clips = clips.reshape((leading[0] if leading else 1, *clip))
            shape = (len(clips), count, size, size)
            on_gpu = isinstance(backend, CudaRunner) and not isinstance(clips, np.ndarray)
            maps = backend.empty(shape) if on_gpu else np.empty(shape, np.float32)  # type: ignore[attr-defined]
        if self.spec.stream:
            for index in range(len(clips)):
                frames = clips[index : index + 1].reshape((CLIP_FRAMES, 1, size, size, 3))
                targets = maps[index : index + 1].reshape((count, 1, size, size))
                steps = self._steps(_rows(frames), output, _rows(targets))
                deque(steps, maxlen=0)
        else:
            parts = (slice(start, start + self.spec.max_batch) for start in range(0, len(clips), self.spec.max_batch))
            for wait in [self._submit({"clips": clips[part]}, {output: maps[part]}) for part in parts]:
                wait()
        return maps.reshape((*leading, *shape[1:]))

    def _stream(self, frames: Iterable[Any], output: str) -> Iterator[np.ndarray]:
        from .images import resize  # OpenCV takes longer to import than all the rest.

        size = self.spec.size
        small = (_Frame(resize(frame, size, size), frame.shape[:2]) for frame in map(_check_frame, frames))
        run = self._frame_by_frame if self.spec.stream else self._clip_by_clip
        for frame, result in run(small, output):
            # Interpolation can overshoot by a rounding error.
            yield np.minimum(resized := resize(result, *frame.shape), 1, out=resized)

    def _clip_by_clip(self, frames: Iterator[_Frame], output: str) -> Iterator[tuple[_Frame, np.ndarray]]:
        from .scenes import is_cut

        cut = cut_overlapping if output == "motion" else cut_clips
        clips = cut(frames, (lambda a, b: is_cut(a.pixels, b.pixels)) if self.spec.share_deep > 1 else None)
        under_way: deque[tuple[Wait, list[Clip[_Frame]], np.ndarray]] = deque()
        while (batch := list(islice(clips, self.spec.max_batch))) or under_way:
            if batch:
                pixels = np.array([[frame.pixels for frame in clip.frames] for clip in batch])
                maps = np.empty(self.spec.outputs[output].at(len(batch)), np.float32)
                under_way.append((self._submit({"clips": pixels}, {output: maps}), batch, maps))
            if not batch or len(under_way) == self.backend.depth:
                wait, done, maps = under_way.popleft()
                wait()
                for clip, results in zip(done, maps, strict=True):
                    yield from zip(clip.frames[clip.keep], results[clip.keep], strict=True)
                    if output == "motion" and clip.ends:
                        yield clip.frames[-1], np.zeros_like(results[0])

    def _frame_by_frame(self, frames: Iterator[_Frame], output: str) -> Iterator[tuple[_Frame, np.ndarray]]:
        waiting: deque[_Frame] = deque()

        def pixels() -> Iterator[np.ndarray]:
            for frame in frames:
                waiting.append(frame)
                yield frame.pixels[None, None]

        def targets() -> Iterator[np.ndarray]:
            while True:
                yield np.empty(self.spec.outputs[output].shape, np.float32)

        for result in self._steps(pixels(), output, targets()):
            yield waiting.popleft(), np.asarray(result)[0, 0]
        for frame in waiting:
            yield frame, np.zeros(frame.pixels.shape[:2], np.float32)

    def _steps(self, frames: Iterator[Array], output: str, targets: Iterator[Array]) -> Iterator[Array]:
        """Run a stream engine over a video, and yield each of `targets` once it holds its map."""
        with self._open() as backend:
            states = [backend.state() for _ in range(3)]
        delay = 2 if output == "motion" else 1
        for t, frame in enumerate(_repeat_last(frames)):
            inputs = {"frame": frame, "before": states[max(t - 2, 0) % 3], "current": states[(t - 1) % 3]}
            outputs = {"next": states[t % 3], **({output: next(targets)} if t >= delay else {})}
            wait = self._submit(inputs, outputs)
            if t >= delay:
                wait()
                yield outputs[output]


def _rows(array: Array) -> Iterator[Array]:
    return (array[index : index + 1] for index in range(len(array)))


def _repeat_last(frames: Iterator[Array]) -> Iterator[Array]:
    """The last frame is its own successor."""
    frame = None
    for frame in frames:
        yield frame
    if frame is not None:
        yield frame


def _as_array(pixels: Any) -> np.ndarray:
    try:
        return np.asarray(pixels)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError("The frames do not form one array. Give uint8 RGB frames of one size.") from error


def _check_frame(frame: Any) -> np.ndarray:
    if is_gpu_array(frame):
        raise InputError("stream takes frames in host memory. Call the engine itself with clips that are on the GPU.")
    frame = _as_array(frame)
    if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or not frame.size:
        raise InputError(f"A frame is {frame.dtype} {frame.shape}. Give uint8 RGB (height, width, 3), not normalised.")
    return frame
