"""The augmented views that lite trains on, and the disk cache of their deep features.

A view is a crop or an extension of a labelled frame. A view is the same in every epoch, so the frozen deep encoder has
to run on it only once.
"""

import math
import uuid
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import cv2
import numpy as np
import torch
from rich.progress import Progress
from torch import Tensor

from runtime.images import resize
from runtime.video.reading import read_still

from ..datasets import Video
from ..disk import cache_name, file_identity, require_free_space
from ..lite.encoders import STRIDE, DeepEncoder
from .data import Box

# "whole" is nearly the whole frame, "close" a crop around the objects, "far" the frame with its background extended,
# and "empty" a crop of the background. A "margin" below is the background between the objects and an edge of the frame.
Kind = Literal["whole", "close", "far", "empty"]

# The mean number of views of each kind for a labelled frame. Only photographs need far views, as their objects are big.
STILL_VIEWS: dict[Kind, float] = {"whole": 1, "close": 0.25, "far": 0.75, "empty": 0.2}
VIDEO_VIEWS: dict[Kind, float] = {"whole": 1.5, "close": 0.7, "empty": 0.2}

MIN_FAR_MARGIN = 0.1  # A far view extends only margins that are wider than this fraction of the frame.
MIN_EMPTY_MARGIN = 0.3  # An empty view needs a margin that is wider than this fraction of the frame.

FEATURES_FOLDER = "features-v1"  # Increase the number when the features, or the way that a view is rendered, change.
ENCODING_BATCH = 4
# The cache stores one byte for each value. On normalised features that adds 3% of noise, which does not harm training.
_CACHE_DTYPE = torch.float8_e4m3fn


@dataclass(frozen=True)
class View:
    """A fixed augmentation of frame `index` of `video`, whose objects lie in `box`. It fits nearby frames too."""

    video: Video
    index: int
    box: Box | None
    kind: Kind
    seed: int

    def render(self, image: np.ndarray, size: int) -> np.ndarray:
        """Apply the view to a frame or a mask, and resize the result to `size` x `size`."""
        rng = np.random.default_rng(self.seed)
        flipped = rng.random() < 0.5
        if self.box is None or self.kind == "whole":
            trim = rng.uniform(-0.05, 0.15, 4).clip(0)
            image = _crop(image, [0, 0, 1, 1] + trim * [1, 1, -1, -1])
        elif self.kind == "far":
            image = _extend_background(image, self.box, rng)
        elif self.kind == "close":
            image = _crop(image, _region_around(self.box, rng))
        else:
            image = _crop(image, _region_beside(self.box, rng))
        image = resize(image, size, size)
        return cv2.flip(image, 1) if flipped else image


def choose_views(video: Video, index: int, box: Box | None) -> list[View]:
    """Choose a frame's views. The frame's name is the random seed, so runs with any --seed can share one cache."""
    name = f"{video.name}/{video.frames[index].name}"
    rng = np.random.default_rng(zlib.crc32(name.encode(errors="surrogatepass")))  # A file name need not be UTF-8.
    margin = max(_margins(box)) if box else 0
    possible = {"whole": True, "close": box, "far": margin > MIN_FAR_MARGIN, "empty": margin > MIN_EMPTY_MARGIN}
    return [
        View(video, index, box, kind, int(rng.integers(2**31)))
        for kind, mean_count in (STILL_VIEWS if video.still else VIDEO_VIEWS).items()
        for _ in range(int(mean_count + rng.random()))
        if possible[kind]
    ]


def _margins(box: Box) -> Box:
    return box[0], box[1], 1 - box[2], 1 - box[3]


def _crop(image: np.ndarray, region: np.ndarray) -> np.ndarray:
    """Return the `region` of the image, given as left, top, right and bottom in fractions of the image's size."""
    height, width = image.shape[:2]
    left, top, right, bottom = (region * [width, height, width, height]).astype(int)
    return image[top : max(bottom, top + 1), left : max(right, left + 1)]


def _region_around(box: Box, rng: np.random.Generator) -> np.ndarray:
    width, height = np.maximum(np.subtract(box[2:], box[:2]), 0.1)
    return (box + rng.uniform(0.05, 0.45, 4) * [-width, -height, width, height]).clip(0, 1)


def _region_beside(box: Box, rng: np.random.Generator) -> np.ndarray:
    """Return a random region within the widest margin."""
    edge = int(np.argmax(_margins(box)))  # 0 to 3 mean left, top, right and bottom.
    depth = _margins(box)[edge] - 0.02
    length = min(depth * rng.uniform(1, 1.8), 1)
    start = rng.uniform(0, 1 - length)
    low, high = (0, depth) if edge < 2 else (1 - depth, 1)
    return np.array([start, low, start + length, high] if edge % 2 else [low, start, high, start + length])


def _extend_background(image: np.ndarray, box: Box, rng: np.random.Generator) -> np.ndarray:
    """Pad the image with reflections of its margins. The objects are not reflected, so no copy of them appears."""
    growth = rng.uniform(0.15, 0.5) * rng.uniform(0.5, 1.5, 4) * [1.5, 0.8, 1.5, 0.8]
    margins = _margins(box)
    for axis, (start, end) in enumerate([(1, 3), (0, 2)]):  # Top and bottom, then left and right.
        length = image.shape[axis]
        indices = np.arange(length)
        before = _reflected(indices, margins[start], int(growth[start] * length))[::-1]
        after = _reflected(indices[::-1], margins[end], int(growth[end] * length))
        image = image.take(np.concatenate([before, indices, after]), axis)
    return image


def _reflected(indices: np.ndarray, margin: float, count: int) -> np.ndarray:
    """Return `count` indices that run back and forth over the first `margin` (a fraction) of `indices`."""
    strip = indices[: int(margin * len(indices))]
    return np.resize(np.concatenate([strip, strip[::-1]]), count if margin > MIN_FAR_MARGIN else 0)


class FeatureCache:
    """Stores each view's deep features in a file. A changed frame or encoder leads to another file name."""

    def __init__(self, folder: Path, size: int, encoder_digest: str) -> None:
        self.folder = folder / FEATURES_FOLDER
        self.size, self._encoder_digest = size, encoder_digest
        self._shape = (1 + (size // STRIDE) ** 2, DeepEncoder.CHANNELS)
        self.bytes_per_view = math.prod(self._shape)

    def read(self, view: View) -> Tensor:
        """Return the view's tokens as raw bytes, which `to_floats` converts to floats."""
        return torch.from_numpy(np.fromfile(self._path(view), np.uint8)).view(self._shape)

    @staticmethod
    def to_floats(raw_bytes: Tensor) -> Tensor:
        return raw_bytes.view(_CACHE_DTYPE).float()

    def fill(self, views: Sequence[View], encode: Callable[[Tensor], Tensor], bar: Progress) -> None:
        """Encode and store the views that are not in the cache yet."""
        missing = [view for view in views if not self._contains(view)]
        require_free_space(self.folder, len(missing) * self.bytes_per_view)
        task = bar.add_task("Caching deep features", total=len(missing))
        for start in range(0, len(missing), ENCODING_BATCH):
            batch = missing[start : start + ENCODING_BATCH]
            frames = np.stack([view.render(read_still(view.video.frames[view.index]), self.size) for view in batch])
            for view, tokens in zip(batch, encode(torch.from_numpy(frames)).to(_CACHE_DTYPE).cpu(), strict=True):
                # Other processes may be reading the cache, so rename the file only once it is complete.
                temporary = self._path(view).with_suffix(f".{uuid.uuid4().hex}")
                temporary.write_bytes(tokens.view(torch.uint8).numpy().tobytes())
                temporary.replace(self._path(view))
            bar.advance(task, len(batch))
        bar.remove_task(task)

    def _path(self, view: View) -> Path:
        frame = file_identity(view.video.frames[view.index])
        key = (self._encoder_digest, self.size, *frame, view.box, view.kind, view.seed)
        return self.folder / f"{cache_name(key)}.fp8"

    def _contains(self, view: View) -> bool:
        """Whether the view's file exists and has its full size. A power cut may have truncated the file."""
        path = self._path(view)
        return path.is_file() and path.stat().st_size == self.bytes_per_view
