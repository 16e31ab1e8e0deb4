"""`mam-eval`'s job: scores by the authors' protocol."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from mamnet.datasets import Video
from mamnet.labels import Label, read_label
from mamnet.metrics import Score, average, score_frame, scored_frames
from runtime import Engine, InputError
from runtime.backends.cpu import usable_cores
from runtime.errors import require
from runtime.images import decode, read_image, resize
from runtime.video.threads import ahead

FORMAT = 1

# For each frame of a video: its map, or the file that holds it.
Predictions = Callable[[Video], Iterator[np.ndarray | Path]]
Truth = Callable[[], Label]  # Reads what one frame's map should be.


def from_engine(engine: Engine) -> Predictions:
    return lambda video: engine.stream(_frames(video))


def _frames(video: Video) -> Iterator[np.ndarray]:
    return ahead(map(read_image, video.frames), 8)


def from_folder(folder: Path, videos: Sequence[Video]) -> Predictions:
    """`<video>/<frame>.png`, or for a flat image set `<image>.png`."""

    def paths(video: Video) -> Iterator[Path]:
        return ((folder if video.still else folder / video.name) / f"{frame.stem}.png" for frame in video.frames)

    wanted = [path for video in videos for path, label in zip(paths(video), video.labels, strict=True) if label]
    if missing := [path for path in wanted if not path.is_file()]:
        raise InputError(f"{len(missing)} of {len(wanted)} labels have no prediction (first {missing[0]}). Add them.")
    return paths


def checkpoint_engine(ckpt: Path, size: int, device: str | None, backbone_file: Path | None = None) -> Engine:
    """The reference network in PyTorch."""
    import torch

    from mamnet.pretrained import load_network
    from runtime.backends import check_device, gpu_index
    from runtime.backends.pytorch import eager_runner
    from runtime.spec import Spec, check_size

    from .reference import Reference

    check_size(size)
    check_device(device)
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device != "cpu" and gpu_index(device) >= torch.cuda.device_count():
        raise InputError(f"PyTorch cannot use {device} here. Give --device cpu.")
    network = load_network(ckpt, backbone_file)
    module = Reference(network).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return Engine(eager_runner(module, Spec(size, network=network.name), device))


def evaluate(
    videos: Sequence[Video], predictions: Predictions, on_frame: Callable[[], None] = lambda: None
) -> dict[str, Any]:
    """The overall `s_measure`, `mae` and `max_f`, and the same for each of `videos`, unless they are stills."""
    truths = [{t: partial(_label, video, t) for t in scored_frames(video)} for video in videos]
    return _evaluate(videos, truths, predictions, on_frame)


def with_motion_labels(videos: Sequence[Video]) -> list[Video]:
    """Those in which two neighbouring frames both have a label."""
    return [video for video in videos if _labelled_pairs(video)]


def evaluate_motion(
    videos: Sequence[Video], engine: Engine, on_frame: Callable[[], None] = lambda: None
) -> dict[str, Any]:
    """As `evaluate`, for the motion head. Its truth is where the labels of two neighbouring frames differ."""
    if not (videos := with_motion_labels(videos)):
        raise InputError("Motion is scored on neighbouring frames that both have a label, and there are none.")
    truths = [{t: partial(_change, video, t) for t in _labelled_pairs(video)} for video in videos]
    return _evaluate(videos, truths, lambda video: engine.stream_motion(_frames(video)), on_frame)


def _labelled_pairs(video: Video) -> list[int]:
    return [t for t, pair in enumerate(pairwise(video.labels)) if all(pair)]


def _label(video: Video, index: int) -> Label:
    label = video.labels[index]
    assert label
    return read_label(label)


def _change(video: Video, index: int) -> Label:
    first = _label(video, index)
    second = resize(_label(video, index + 1).mask, *first.mask.shape)
    return first._replace(mask=((first.mask > 128) != (second > 128)) * np.uint8(255))


def _evaluate(
    videos: Sequence[Video],
    truths: Sequence[Mapping[int, Truth]],
    predictions: Predictions,
    on_frame: Callable[[], None],
) -> dict[str, Any]:
    """`truths` has, for each video, the frames to score."""
    require("py_sod_metrics")
    scores: dict[int, list[Score]] = defaultdict(list)
    under_way: deque[tuple[int, Future[Score]]] = deque()

    def collect(down_to: int) -> None:
        while len(under_way) > down_to:
            number, future = under_way.popleft()
            scores[number].append(future.result())

    # NumPy and OpenCV release the GIL, so threads use every core.
    with ThreadPoolExecutor(usable_cores()) as pool:
        for number, video in enumerate(videos):
            for index, prediction in zip(range(len(video.frames)), predictions(video), strict=True):
                if truth := truths[number].get(index):
                    under_way.append((number, pool.submit(_score, prediction, truth)))
                    collect(4 * usable_cores())
                on_frame()
        collect(0)
    by_video = [average(scores[number]) for number in range(len(videos))]
    return {
        **average(by_video).figures(),
        "frames": sum(map(len, truths)),
        "videos": {
            video.name: score.figures() for video, score in zip(videos, by_video, strict=True) if not video.still
        },
    }


def _score(prediction: np.ndarray | Path, truth: Truth) -> Score:
    if isinstance(prediction, Path):
        prediction = decode(prediction, cv2.IMREAD_GRAYSCALE)
    mask, ignored = truth()
    if ignored is not None:  # Whatever is predicted there counts as right.
        prediction = resize(prediction, *mask.shape)
        prediction, mask = np.where(ignored, prediction.min(), prediction), np.where(ignored, 0, mask)
    return score_frame(prediction, mask)
