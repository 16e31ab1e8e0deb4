"""The views of the labelled frames that lite learns from. Each is fixed, so that its deep features can be cached."""

import zlib
from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np

from runtime.images import resize

from ...datasets import Video
from ..corpus import Box

Kind = Literal["whole", "close", "far", "empty"]

# The views of each kind that a labelled frame gives, on average. Objects in photographs are large already, so those
# are also seen from afar. "close" is the crop around the objects, and "empty" a part of the frame without them.
STILL_VIEWS: dict[Kind, float] = {"whole": 1, "close": 0.25, "far": 0.75, "empty": 0.2}
VIDEO_VIEWS: dict[Kind, float] = {"whole": 1.5, "close": 0.7, "empty": 0.2}

LEAST_MARGIN = 0.1  # A far view extends a margin of background only if it is wider than this share of the frame.
LEAST_EMPTY = 0.3  # An empty view needs a margin that is wider than this share.


@dataclass(frozen=True)
class View:
    """A way to look at frame `index` of `video`, whose objects lie in `box`, and at the frames around it."""

    video: Video
    index: int
    box: Box | None
    kind: Kind
    seed: int

    def render(self, image: np.ndarray, size: int) -> np.ndarray:
        """A frame or its label, as (size, size)."""
        rng = np.random.default_rng(self.seed)
        mirrored = rng.random() < 0.5
        if self.box is None or self.kind == "whole":
            image = _crop(image, [0, 0, 1, 1] + rng.uniform(-0.05, 0.15, 4).clip(0) * [1, 1, -1, -1])
        elif self.kind == "far":
            image = _extend(image, self.box, rng)
        else:
            image = _crop(image, _around(self.box, rng) if self.kind == "close" else _beside(self.box, rng))
        image = resize(image, size, size)
        return cv2.flip(image, 1) if mirrored else image


def views_of(video: Video, index: int, box: Box | None) -> list[View]:
    """A frame's views. They depend on its name alone, so runs with other seeds or held-out data share one cache."""
    rng = np.random.default_rng(zlib.crc32(f"{video.name}/{video.frames[index].name}".encode()))
    widest_margin = max(_margins(box)) if box else 0
    possible = {"whole": True, "close": box, "far": widest_margin > LEAST_MARGIN, "empty": widest_margin > LEAST_EMPTY}
    return [
        View(video, index, box, kind, int(rng.integers(2**31)))
        for kind, mean in (STILL_VIEWS if video.still else VIDEO_VIEWS).items()
        for _ in range(int(mean + rng.random()))
        if possible[kind]
    ]


def _margins(box: Box) -> Box:
    return box[0], box[1], 1 - box[2], 1 - box[3]


def _crop(image: np.ndarray, window: np.ndarray) -> np.ndarray:
    left, top, right, bottom = (window * np.tile(image.shape[1::-1], 2)).astype(int)
    return image[top : max(bottom, top + 1), left : max(right, left + 1)]


def _around(box: Box, rng: np.random.Generator) -> np.ndarray:
    extent = np.tile(np.maximum(np.subtract(box[2:], box[:2]), 0.1), 2)
    return (box + extent * rng.uniform(0.05, 0.45, 4) * [-1, -1, 1, 1]).clip(0, 1)


def _beside(box: Box, rng: np.random.Generator) -> np.ndarray:
    """A window in the widest margin."""
    side = int(np.argmax(_margins(box)))
    depth = _margins(box)[side] - 0.02
    length = min(depth * rng.uniform(1, 1.8), 1)
    start = rng.uniform(0, 1 - length)
    across, along = (0, depth) if side < 2 else (1 - depth, 1), (start, start + length)
    (left, right), (top, bottom) = (along, across) if side % 2 else (across, along)
    return np.array([left, top, right, bottom])


def _extend(image: np.ndarray, box: Box, rng: np.random.Generator) -> np.ndarray:
    """A wider scene, made by mirroring the margins. The objects are not mirrored, so there is no second copy."""
    growth = rng.uniform(0.15, 0.5) * rng.uniform(0.5, 1.5, 4) * [1.5, 0.8, 1.5, 0.8]
    margins = _margins(box)
    for axis, (start, end) in enumerate([(1, 3), (0, 2)]):
        positions = np.arange(length := image.shape[axis])
        before = _mirrored(positions, margins[start], int(growth[start] * length))[::-1]
        after = _mirrored(positions[::-1], margins[end], int(growth[end] * length))
        image = image.take(np.concatenate([before, positions, after]), axis)
    return image


def _mirrored(positions: np.ndarray, margin: float, count: int) -> np.ndarray:
    """`count` positions that go back and forth over the first `margin` of `positions`."""
    strip = positions[: int(margin * len(positions))]
    return np.resize(np.concatenate([strip, strip[::-1]]), count if margin > LEAST_MARGIN else 0)
