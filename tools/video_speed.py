"""Time mam-run at 1080p against its engine alone, and without inference against a transcode and an OpenCV loop.

Usage: python -m tools.video_speed --engine model.onnx --frames DIR    (a folder of frames, scaled to 1080p)
With --rival OTHER.onnx, it instead compares refined `--mode replace` with both engines' raw one.
"""

import argparse
import statistics
import tempfile
from collections import deque
from collections.abc import Callable, Iterable
from itertools import cycle, islice, takewhile
from pathlib import Path

import av
import cv2
import numpy as np

from benchmarks.contenders import seconds
from runtime import Engine
from runtime.backends.cpu import CpuRunner
from runtime.images import list_images, resize
from runtime.spec import Spec
from runtime.video.job import process
from runtime.video.reading import read_still
from runtime.video.settings import Settings
from runtime.video.writing.video_sink import X264


def encode(path: Path, frames: Iterable[av.VideoFrame]) -> None:
    """Encode with the codec settings that mam-run uses."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 25, X264)
        stream.width, stream.height, stream.thread_type = 1920, 1080, "AUTO"
        for frame in frames:
            frame.pict_type = 0  # Let the encoder choose the frame type, instead of copying the source's.
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def transcode(source: Path, target: Path) -> None:
    """Decode and encode with nothing in between, using the same FFmpeg build as mam-run."""
    with av.open(str(source)) as container:
        container.streams.video[0].thread_type = "AUTO"
        encode(target, container.decode(video=0))


def opencv_loop(source: Path, target: Path, saliency: np.ndarray) -> None:
    capture, tint = cv2.VideoCapture(str(source)), np.full((1080, 1920, 3), (80, 48, 255), np.uint8)

    def blend(frame: np.ndarray) -> av.VideoFrame:
        cv2.cvtColor(cv2.resize(frame, saliency.shape), cv2.COLOR_BGR2RGB)
        alpha = cv2.resize(saliency, (1920, 1080)) / 2
        return av.VideoFrame.from_ndarray(cv2.blendLinear(tint, frame, alpha, 1 - alpha), "bgr24")

    encode(target, (blend(frame) for _, frame in takewhile(lambda read: read[0], iter(capture.read, None))))


def report(contenders: dict[str, Callable[[], object]], frames: int, rounds: int) -> None:
    times = [[seconds(work) for work in contenders.values()] for _ in range(rounds)]
    for name, column in zip(contenders, zip(*times, strict=True), strict=True):
        print(f"{name}: {frames / statistics.median(column):.2f} FPS", flush=True)


def write_1080p(path: Path, images: list[np.ndarray], count: int) -> None:
    encode(path, (av.VideoFrame.from_ndarray(resize(i, 1080, 1920), "rgb24") for i in islice(cycle(images), count)))


def compare_refinement(engine_path: Path, rival_path: Path, images: list[np.ndarray], work: Path) -> None:
    video = work / "in.mp4"
    write_1080p(video, images, len(images))
    with Engine(engine_path) as engine, Engine(rival_path) as rival:

        def replace(chosen: Engine, raw: bool) -> Callable[[], object]:
            chosen.predict(images[0])  # The first run is slower.
            return lambda: process(video, work / "out.mp4", chosen, Settings("replace", raw=raw), overwrite=True)

        contenders = {
            "The engine, refined": replace(engine, raw=False),
            "The engine, --raw": replace(engine, raw=True),
            "The rival, --raw": replace(rival, raw=True),
        }
        report(contenders, len(images), 3)


def measure_pipeline(engine_path: Path, images: list[np.ndarray], work: Path) -> None:
    short, long, out = work / "short.mp4", work / "long.mp4", work / "out.mp4"
    for path, count in ((short, 80), (long, 240)):
        write_1080p(path, images, count)
    with Engine(engine_path) as engine:
        size = engine.spec.size
        small = [resize(image, size, size) for image in islice(cycle(images), 80)]
        maps = engine(small[:4])[None]
        with_engine = {
            "The engine alone": lambda: deque(engine.stream(small), 0),
            "mam-run --mode mask --raw": lambda: process(
                short, out, engine, Settings("mask", raw=True), overwrite=True
            ),
        }
        report(with_engine, 80, 3)
    instant = Engine(CpuRunner(Spec(size), "", lambda _: {"saliency": maps, "check": np.zeros((1, 4 * size))}))
    without = {
        "Bare transcode": lambda: transcode(long, out),
        "OpenCV loop": lambda: opencv_loop(long, out, maps[0, 0]),
        "mam-run --mode overlay --raw, no inference": lambda: process(long, out, instant, Settings(raw=True), True),
    }
    report(without, 240, 3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", type=Path, required=True)
    parser.add_argument("--frames", type=Path, required=True)
    parser.add_argument("--rival", type=Path)
    args = parser.parse_args()
    frames = [read_still(path) for path in list_images(args.frames)]
    with tempfile.TemporaryDirectory() as temporary:
        if args.rival:
            compare_refinement(args.engine, args.rival, frames, Path(temporary))
        else:
            measure_pipeline(args.engine, frames, Path(temporary))
