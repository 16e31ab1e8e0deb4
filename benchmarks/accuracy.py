"""Scores saliency maps against a labelled data set, and prints the results. `mam-eval` is built on this."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import compress, pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import cv2
import numpy as np

from mamnet.datasets import Video
from mamnet.labels import Label, read_label
from mamnet.metrics import Score, as_scored, average, boundary_f, score_frame, scored_frames, temporal_change
from runtime import Engine, InputError
from runtime.backends.cpu import usable_cores
from runtime.command import print_table
from runtime.errors import require
from runtime.images import decode, resize
from runtime.streams import show
from runtime.video.reading import read_still
from runtime.video.threads import prefetch

FORMAT = 1  # The version of the JSON file that `mam-eval` writes.
MEASURES = {"s_measure": "S", "mae": "MAE", "max_f": "max F", "boundary_f": "Boundary F", "flicker": "Flicker"}
_PREFETCHED_FRAMES = 8
_QUEUED_FRAMES_PER_CORE = 4

Prediction = np.ndarray | Path  # A frame's saliency map, or the image file that holds the map.
Predictions = Callable[[Video], Iterator[Prediction]]  # Yields a prediction for every frame of a video.
Result = TypeVar("Result")


class _FrameResult(NamedTuple):
    score: Score
    boundary_f: float
    area: float  # The fraction of the label that is foreground, not counting ignored pixels.
    change: float | None  # The result of `temporal_change`, or None if the previous frame has no map.


def from_engine(engine: Engine, refine: bool = False) -> Predictions:
    """Return the predictions of an engine, for `evaluate`.

    Args:
        engine: The `Engine` to run on each video. It must stay open until `evaluate` returns.
        refine: Whether to score refined maps, as `mam-run` draws them, rather than the network's raw maps.
    """
    return lambda video: engine.stream(_read_frames(video), refine=refine)


def _read_frames(video: Video) -> Iterator[np.ndarray]:
    return prefetch(map(read_still, video.frames), _PREFETCHED_FRAMES)


def from_folder(folder: Path, videos: Sequence[Video]) -> Predictions:
    """Return predictions that were saved as images, for `evaluate`.

    Args:
        folder: The folder that contains `<video>/<frame>.png`, or `<image>.png` for a data set of still images.
        videos: The data set. Each of its labelled frames must have a prediction.
    """

    def paths(video: Video) -> Iterator[Path]:
        return ((folder if video.still else folder / video.name) / f"{frame.stem}.png" for frame in video.frames)

    required_files = [path for video in videos for path, label in zip(paths(video), video.labels, strict=True) if label]
    if missing := [path for path in required_files if not path.is_file()]:
        raise InputError(
            f"{len(missing)} of {len(required_files)} labels have no prediction (first {missing[0]}). Add them."
        )
    return paths


def checkpoint_engine(ckpt: Path, size: int, device: str | None, backbone_file: Path | None = None) -> Engine:
    """Return an `Engine` that runs the reference network of a checkpoint in PyTorch."""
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
    """Score predictions against the labels of a data set.

    Args:
        videos: The data set, from `mamnet.datasets.find_videos`.
        predictions: The maps to score, from `from_engine` or `from_folder`.
        on_frame: Called after each predicted frame, for example to advance a progress bar.

    Returns:
        `s_measure`, `mae`, `max_f`, `boundary_f` and `flicker`, averaged over the videos. `frames` is the number of
        scored frames, and `videos` has the five scores of each video by name. Still images have no entry there, and
        their `flicker` is None.
    """
    videos, results = _score_in_parallel(videos, scored_frames, predictions, _score_saliency, on_frame)
    summary = _summarise(videos, [[frame.score for frame in frames] for frames in results])
    boundaries = [float(np.mean([frame.boundary_f for frame in frames])) for frames in results]
    flickers = [_measure_flicker(frames) for frames in results]
    for video, boundary, flicker in zip(videos, boundaries, flickers, strict=True):
        if not video.still:
            summary["videos"][video.name] |= {"boundary_f": boundary, "flicker": flicker}
    known_flickers = [flicker for flicker in flickers if flicker is not None]
    mean_flicker = float(np.mean(known_flickers)) if known_flickers else None
    return {"boundary_f": float(np.mean(boundaries)), "flicker": mean_flicker, **summary}


def _measure_flicker(frames: Sequence[_FrameResult]) -> float | None:
    """Return the mean temporal change of one video's maps, as a fraction of the mean area of its objects."""
    changes = [frame.change for frame in frames if frame.change is not None]
    area = np.mean([frame.area for frame in frames])
    return float(np.mean(changes) / area) if changes and area else None


def with_motion_labels(videos: Sequence[Video]) -> list[Video]:
    """Return the videos in which two adjacent frames both have a label."""
    return [video for video in videos if _labelled_pairs(video)]


def _labelled_pairs(video: Video) -> list[int]:
    """Return the index of each labelled frame whose next frame is labelled too."""
    return [t for t, pair in enumerate(pairwise(video.labels)) if all(pair)]


def evaluate_motion(
    videos: Sequence[Video], engine: Engine, on_frame: Callable[[], None] = lambda: None
) -> dict[str, Any]:
    """Return the motion head's S-measure, MAE and max F. Its target is where the labels of adjacent frames differ."""
    videos = with_motion_labels(videos)
    if not videos:
        raise InputError("Motion is scored on neighbouring frames that both have a label, and there are none.")

    def predictions(video: Video) -> Iterator[Prediction]:
        return engine.stream_motion(_read_frames(video))

    return _summarise(*_score_in_parallel(videos, _labelled_pairs, predictions, _score_motion, on_frame))


def _score_in_parallel(
    videos: Sequence[Video],
    frames_to_score: Callable[[Video], list[int]],
    predictions: Predictions,
    score: Callable[[Video, int, Prediction, Prediction | None], Result | None],
    on_frame: Callable[[], None],
) -> tuple[list[Video], list[list[Result]]]:
    """Call `score(video, index, prediction, previous prediction)` on the chosen frames. Return videos and results.

    `score` returns None for a frame whose pixels are all ignored. That frame is left out, and so is a video that has
    only such frames.
    """
    scored_indices = [set(frames_to_score(video)) for video in videos]
    require("py_sod_metrics")
    futures: list[list[Future[Result | None]]] = [[] for _ in videos]
    queued: deque[Future[Result | None]] = deque()
    with ThreadPoolExecutor(usable_cores()) as pool:  # NumPy and OpenCV release the GIL, so threads use every core.
        for number, video in enumerate(videos):
            previous = None
            for index, prediction in zip(range(len(video.frames)), predictions(video), strict=True):
                if index in scored_indices[number]:
                    queued.append(pool.submit(score, video, index, prediction, previous))
                    futures[number].append(queued[-1])
                    if len(queued) > _QUEUED_FRAMES_PER_CORE * usable_cores():
                        queued.popleft().result()  # Waiting here limits how many maps are in memory.
                previous = prediction
                on_frame()
    results = [list(filter(None, (future.result() for future in video_futures))) for video_futures in futures]
    if not any(results):
        raise InputError('Every pixel of the labels is marked "ignore" (255), so nothing can be scored. Label some.')
    return list(compress(videos, results)), list(filter(None, results))


def _summarise(videos: Sequence[Video], scores: list[list[Score]]) -> dict[str, Any]:
    means = list(map(average, scores))
    by_name = {video.name: mean.figures() for video, mean in zip(videos, means, strict=True) if not video.still}
    return {**average(means).figures(), "frames": sum(map(len, scores)), "videos": by_name}


def _score_saliency(
    video: Video, index: int, prediction: Prediction, previous: Prediction | None
) -> _FrameResult | None:
    frame = read_still(video.frames[index])
    label = _read_label(video, index, frame.shape)
    if label.ignores_everything:
        return None
    mask, ignored = label
    saliency = _read_map(prediction, mask.shape)
    change = None
    # A folder of predictions may have no file for the previous frame, if that frame has no label.
    if previous is not None and (not isinstance(previous, Path) or previous.is_file()):
        previous_frame = read_still(video.frames[index - 1])
        previous_ignored = None
        if video.labels[index - 1]:
            previous_ignored = _resized(_read_label(video, index - 1, previous_frame.shape), mask.shape).ignored
        grey, previous_grey = (
            resize(cv2.cvtColor(x, cv2.COLOR_RGB2GRAY), *mask.shape) for x in (frame, previous_frame)
        )
        previous_map = _read_map(previous, mask.shape)
        change = temporal_change(saliency, previous_map, grey, previous_grey, ignored, previous_ignored)
    is_object = mask > 127
    area = float(np.mean(is_object if ignored is None else is_object[~ignored]))
    boundary = boundary_f(saliency > 127, is_object, ignored)
    return _FrameResult(score_frame(saliency, mask, ignored), boundary, area, change)


def _score_motion(video: Video, index: int, prediction: Prediction, previous: Prediction | None) -> Score | None:
    first, second = (_read_label(video, t, read_still(video.frames[t]).shape) for t in (index, index + 1))
    second = _resized(second, first.mask.shape)
    ignored = [label.ignored for label in (first, second) if label.ignored is not None]
    target = Label(((first.mask > 128) != (second.mask > 128)) * np.uint8(255), np.any(ignored, 0) if ignored else None)
    return None if target.ignores_everything else score_frame(_read_map(prediction, target.mask.shape), *target)


def _read_label(video: Video, index: int, frame_shape: tuple[int, ...]) -> Label:
    path = video.labels[index]
    assert path
    return read_label(path, frame_shape)


def _resized(label: Label, shape: tuple[int, ...]) -> Label:
    return label.transformed(lambda image: resize(image, *shape))


def _read_map(prediction: Prediction, shape: tuple[int, ...]) -> np.ndarray:
    return as_scored(decode(prediction, cv2.IMREAD_GRAYSCALE) if isinstance(prediction, Path) else prediction, shape)


def difference(scores: dict[str, Any], first: dict[str, Any]) -> dict[str, float | None]:
    """Return `scores` minus `first` for each measure, or None for a measure that either result lacks."""
    return {key: None if None in (scores[key], first[key]) else scores[key] - first[key] for key in MEASURES}


def print_scores(results: list[dict[str, Any]]) -> None:
    """Print a table of the results of `evaluate`, each with its `name` and `refined` flag, by video and overall."""
    compares = len(results) > 1
    for number, result in enumerate(results, 1):
        name = f"{result['name']}, refined" if result["refined"] else result["name"]
        show(f"({number}) {name}" if compares else name)
    rows = [row for name in results[0]["videos"] for row in _rows(name, [each["videos"][name] for each in results])]
    rows += _rows(f"All ({results[0]['frames']} frames)", results)
    print_table("", ["Video", *([""] if compares else []), *MEASURES.values()], rows)
    for result in results:
        if motion := result.get("motion"):
            figures = ", ".join(f"{label} {motion[key]:.4f}" for key, label in MEASURES.items() if key in motion)
            show(f"Motion head of {result['name']}, on {motion['frames']} pairs of frames: {figures}")


def _rows(title: str, scores: list[dict[str, Any]]) -> list[list[str]]:
    """Return a table row for each result, followed by a row for each later result's difference from the first."""

    def cells(values: dict[str, Any], number_format: str = ".4f") -> list[str]:
        return ["" if values[key] is None else format(values[key], number_format) for key in MEASURES]

    if len(scores) == 1:
        return [[title, *cells(scores[0])]]
    rows = [[title if n == 1 else "", f"({n})", *cells(each)] for n, each in enumerate(scores, 1)]
    differences = [difference(each, scores[0]) for each in scores[1:]]
    return rows + [["", f"({n}) - (1)", *cells(each, "+.4f")] for n, each in enumerate(differences, 2)]
