"""Follow the salient object in a camera's video. With an engine from `mam-export --stream`, it lags by one frame.

Usage: python examples/camera.py model.plan 0    (a camera's number, a file or a URL)
"""

import sys
from collections.abc import Iterator

import cv2
import numpy as np

from runtime import Engine


def frames(source: str) -> Iterator[np.ndarray]:
    capture = cv2.VideoCapture(int(source) if source.isdigit() else source)
    if not capture.isOpened():
        sys.exit("Cannot open that camera, file or URL.")
    while True:
        has_frame, frame = capture.read()
        if not has_frame:
            return
        yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)


with Engine(sys.argv[1]) as engine:
    for saliency in engine.stream(frames(sys.argv[2])):
        print(*cv2.boundingRect((saliency > 0.5).astype(np.uint8)), flush=True)
