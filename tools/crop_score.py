"""How well `--mode crop` frames a labelled data set's objects, and how calmly.

Usage: python -m tools.crop_score model.onnx DATA [--split val] [--aspect 9:16] [--fps 24] [--raw]

Each video goes through `mam-run`'s own code to PNG files. The window is then found by looking for each output in its
input, to the nearest pixel, so the score takes nothing on trust.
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
from runtime.video.settings import Settings
from runtime.video.stills.reader import read_still


def follow(video: Video, crops: Path) -> tuple[np.ndarray, np.ndarray]:
    """Each frame's offset. For each frame with an object, its pixels in the window and in the best window."""
    offsets, held = [], []
    for frame, label in zip(video.frames, video.labels, strict=True):
        whole, crop = (np.ascontiguousarray(read_still(path)[..., 1]) for path in (frame, crops / f"{frame.stem}.png"))
        offsets.append(int(cv2.matchTemplate(whole, crop, cv2.TM_SQDIFF).argmin()))
        if label and (mask := decode(label, cv2.IMREAD_GRAYSCALE) > 0).any():
            axis = int(crop.shape[1] < whole.shape[1])
            in_each_window = np.convolve(mask.sum(1 - axis), np.ones(crop.shape[axis]), "valid")
            held.append((in_each_window[offsets[-1]], in_each_window.max()))
    return np.array(offsets), np.array(held)


def turns(offsets: np.ndarray) -> int:
    """Changes of direction, however small, and however long the window rests between."""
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
                process(video.frames[0].parent, crops := Path(work, "crops"), engine, settings)
                offsets, held = follow(video, crops)
            paths.append(offsets)
            shares.append(held[:, 0] / held[:, 1])
            print(f"{video.name:24} holds {shares[-1].mean():6.1%}, {turns(offsets)} turns", flush=True)
    seconds = sum(map(len, paths)) / options.fps
    steps = np.abs(np.concatenate([np.diff(offsets) for offsets in paths]))
    print(f"Holds, of what the best window would: {np.mean([each.mean() for each in shares]):.1%} (mean of videos)")
    print(f"The same, as a mean of frames: {np.concatenate(shares).mean():.1%}")
    print(f"Changes of direction a second: {sum(map(turns, paths)) / seconds:.2f}")
    print(f"Longest step between two frames: {steps.max()} pixels")


if __name__ == "__main__":
    main()
