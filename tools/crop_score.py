"""Measure how much of each labelled object `--mode crop` keeps, and how often its window changes direction.

Usage: python -m tools.crop_score model.onnx DATA [--split val] [--aspect 9:16] [--fps 24] [--raw]

Each video goes through `mam-run`'s own code to PNG files. Template matching then locates each crop in its
input frame, to the nearest pixel, so the score does not depend on the camera's internal state.
"""

import argparse
import tempfile
from pathlib import Path

import cv2
import numpy as np

from mamnet.datasets import Video, find_videos
from runtime import Engine
from runtime.images import decode
from runtime.video.job import process
from runtime.video.reading import read_still
from runtime.video.settings import Settings


def locate_crops(video: Video, crops: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return each crop's offset, and for each labelled frame, the object pixels in it over those in the best crop."""
    offsets, coverage = [], []
    for frame, label in zip(video.frames, video.labels, strict=True):
        whole, crop = (np.ascontiguousarray(read_still(path)[..., 1]) for path in (frame, crops / f"{frame.stem}.png"))
        offsets.append(int(cv2.matchTemplate(whole, crop, cv2.TM_SQDIFF).argmin()))
        mask = decode(label, cv2.IMREAD_GRAYSCALE) > 0 if label else None
        if mask is not None and mask.any():
            axis = int(crop.shape[1] < whole.shape[1])
            in_each_window = np.convolve(mask.sum(1 - axis), np.ones(crop.shape[axis]), "valid")
            coverage.append(in_each_window[offsets[-1]] / in_each_window.max())
    return np.array(offsets), np.array(coverage)


def turns(offsets: np.ndarray) -> int:
    """Count the changes of direction, however small they are and however long the window rests in between."""
    steps = np.diff(offsets)
    return int(np.count_nonzero(np.diff(np.sign(steps[steps != 0]))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine")
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", default="val")
    parser.add_argument("--aspect", default="9:16")
    parser.add_argument("--fps", type=float, default=24)
    parser.add_argument("--raw", action="store_true")
    options = parser.parse_args()
    settings = Settings("crop", "png", fps=options.fps, raw=options.raw, aspect=options.aspect)
    paths, shares = [], []
    with Engine(options.engine) as engine:
        for video in find_videos(options.data, options.split):
            with tempfile.TemporaryDirectory() as work:
                crops = Path(work, "crops")
                process(video.frames[0].parent, crops, engine, settings)
                offsets, coverage = locate_crops(video, crops)
            paths.append(offsets)
            shares.append(coverage)
            print(f"{video.name:24} covers {coverage.mean():6.1%}, {turns(offsets)} turns", flush=True)
    seconds = sum(map(len, paths)) / options.fps
    steps = np.abs(np.concatenate([np.diff(offsets) for offsets in paths]))
    print(f"Coverage, relative to the best window: {np.mean([each.mean() for each in shares]):.1%} (mean of videos)")
    print(f"The same, as a mean of frames: {np.concatenate(shares).mean():.1%}")
    print(f"Changes of direction a second: {sum(map(turns, paths)) / seconds:.2f}")
    print(f"Longest step between two frames: {steps.max()} pixels")


if __name__ == "__main__":
    main()
