"""Draw the README's image: a frame of the sample video beside its mask, overlay and cut-out.

Usage: python examples/sample_video.py sample.mp4
       python -m tools.sample_image sample.mp4 model.onnx docs/sample.jpg
"""

import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np

from runtime import Engine
from runtime.video.job import process
from runtime.video.settings import Mode, Settings

FRAME = 12
SQUARE = 15  # The side, in pixels, of a square of the checkerboard behind the cut-out.


def draw(video: str, engine: Engine, work: Path) -> np.ndarray:
    def output_frame(mode: Mode, flags: int = cv2.IMREAD_COLOR) -> np.ndarray:
        process(video, work / mode, engine, Settings(mode, "png"))
        return cv2.imread(str(work / mode / f"{FRAME:06d}.png"), flags)

    capture = cv2.VideoCapture(video)
    frame = [capture.read()[1] for _ in range(FRAME + 1)][-1]
    cut_out = output_frame("cutout", cv2.IMREAD_UNCHANGED)
    checkerboard = np.where((np.indices(frame.shape[:2]) // SQUARE).sum(0) % 2, 200, 240)[..., None]
    composite = checkerboard + (cut_out[..., :3] - checkerboard) * (cut_out[..., 3:] / 255)
    return np.hstack([frame, output_frame("mask"), output_frame("overlay"), composite.round().astype(np.uint8)])


if __name__ == "__main__":
    with Engine(sys.argv[2]) as opened, tempfile.TemporaryDirectory() as temporary:
        cv2.imwrite(sys.argv[3], draw(sys.argv[1], opened, Path(temporary)), [cv2.IMWRITE_JPEG_QUALITY, 88])
