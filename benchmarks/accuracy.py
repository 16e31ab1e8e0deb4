"""`mam-eval`'s job: scores by the authors' protocol, and of how the masks look."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import pairwise, starmap
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import cv2
import numpy as np

from mamnet.datasets import Video
from mamnet.labels import Label, read_label
from mamnet.metrics import Score, as_scored, average, score_frame, scored_frames
from runtime import Engine, InputError
from runtime.backends.cpu import usable_cores
from runtime.errors import require
from runtime.images import decode, resize
from runtime.video.stills.reader import read_still
from runtime.video.threads import ahead

from .appearance import Appearance, boundary_f, change, mean_figures, video_figures

FORMAT = 1

# For each frame of a video: its map, or the file that holds it.
Predictions = Callable[[Video], Iterator[np.ndarray | Path]]
Truth = Callable[[], Label]  # Reads what one frame's map should be.
Scored = TypeVar("Scored")


class _Predicted(NamedTuple):
    """A frame's file, and its map or the file that holds that."""

    frame: Path
    saliency: np.ndarray | Path

    @property
    def exists(self) -> bool:
        return not isinstance(self.saliency, Path) or self.saliency.is_file()

    def read_map(self, shape: tuple[int, ...]) -> np.ndarray:
        saliency = self.saliency
        return as_scored(decode(saliency, cv2.IMREAD_GRAYSCALE) if isinstance(saliency, Path) else saliency, shape)

    def read_frame(self, shape: tuple[int, ...]) -> np.ndarray:
        return resize(cv2.cvtColor(read_still(self.frame), cv2.COLOR_RGB2GRAY), *shape)


def from_engine(engine: Engine, refine: bool = False) -> Predictions:
    return lambda video: engine.stream(_frames(video), refine=refine)


def _frames(video: Video) -> Iterator[np.ndarray]:
    return ahead(map(read_still, video.frames), 8)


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

    from .reference import ReferenceModule

    check_size(size)
    check_device(device)
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device != "cpu" and gpu_index(device) >= torch.cuda.device_count():
        raise InputError(f"PyTorch cannot use {device} here. Give --device cpu.")
    network = load_network(ckpt, backbone_file)
    module = ReferenceModule(network).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return Engine(eager_runner(module, Spec(size, network=network.name), device))


def evaluate(
    videos: Sequence[Video], predictions: Predictions, on_frame: Callable[[], None] = lambda: None
) -> dict[str, Any]:
    """`s_measure`, `mae`, `max_f`, `boundary_f` and `flicker`: overall, and for each of `videos` that is no still."""
    truths = [{t: partial(_label, video, t) for t in scored_frames(video)} for video in videos]
    frames = _score_frames(videos, truths, predictions, _score_with_appearance, on_frame)
    result = _summary(videos, [[score for score, _ in video] for video in frames])
    appearances = [video_figures([appearance for _, appearance in video]) for video in frames]
    for video, figures in zip(videos, appearances, strict=True):
        if not video.still:
            result["videos"][video.name] |= figures
    return mean_figures(appearances) | result


def with_motion_labels(videos: Sequence[Video]) -> list[Video]:
    """Those in which two neighbouring frames both have a label."""
    return [video for video in videos if _labelled_pairs(video)]


def evaluate_motion(
    videos: Sequence[Video], engine: Engine, on_frame: Callable[[], None] = lambda: None
) -> dict[str, Any]:
    """The authors' three scores of the motion head. Its truth is where the labels of two neighbouring frames differ."""
    if not (videos := with_motion_labels(videos)):
        raise InputError("Motion is scored on neighbouring frames that both have a label, and there are none.")
    truths = [{t: partial(_change, video, t) for t in _labelled_pairs(video)} for video in videos]
    scores = _score_frames(videos, truths, lambda video: engine.stream_motion(_frames(video)), _score, on_frame)
    return _summary(videos, scores)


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


def _score_frames(
    videos: Sequence[Video],
    truths: Sequence[Mapping[int, Truth]],
    predictions: Predictions,
    score: Callable[[Truth, _Predicted, _Predicted | None], Scored],
    on_frame: Callable[[], None],
) -> list[list[Scored]]:
    """`truths` has, for each video, the frames to score. `score` is also given the frame before."""
    require("py_sod_metrics")
    scores: list[list[Scored]] = [[] for _ in videos]
    under_way: deque[tuple[int, Future[Scored]]] = deque()

    def collect(down_to: int) -> None:
        while len(under_way) > down_to:
            number, future = under_way.popleft()
            scores[number].append(future.result())

    # NumPy and OpenCV release the GIL, so threads use every core.
    with ThreadPoolExecutor(usable_cores()) as pool:
        for number, video in enumerate(videos):
            before = None
            for index, predicted in enumerate(starmap(_Predicted, zip(video.frames, predictions(video), strict=True))):
                if truth := truths[number].get(index):
                    under_way.append((number, pool.submit(score, truth, predicted, before)))
                    collect(4 * usable_cores())
                before = predicted
                on_frame()
        collect(0)
    return scores


def _summary(videos: Sequence[Video], scores: list[list[Score]]) -> dict[str, Any]:
    by_video = list(map(average, scores))
    return {
        **average(by_video).figures(),
        "frames": sum(map(len, scores)),
        "videos": {
            video.name: score.figures() for video, score in zip(videos, by_video, strict=True) if not video.still
        },
    }


def _score(truth: Truth, predicted: _Predicted, _: _Predicted | None) -> Score:
    label = truth()
    return score_frame(*_without_ignored(predicted.read_map(label.mask.shape), label))


def _score_with_appearance(truth: Truth, predicted: _Predicted, before: _Predicted | None) -> tuple[Score, Appearance]:
    label, changed = truth(), None
    shape = label.mask.shape
    grey = predicted.read_map(shape)
    if before and before.exists:
        changed = change(grey, before.read_map(shape), predicted.read_frame(shape), before.read_frame(shape))
    grey, mask = _without_ignored(grey, label)
    is_object = mask > 127
    return score_frame(grey, mask), Appearance(boundary_f(grey > 127, is_object), float(is_object.mean()), changed)


def _without_ignored(grey: np.ndarray, label: Label) -> tuple[np.ndarray, np.ndarray]:
    """The map and the mask. Whatever is predicted where the label says to ignore counts as right."""
    if label.ignored is None:
        return grey, label.mask
    return np.where(label.ignored, grey.min(), grey), np.where(label.ignored, 0, label.mask)
