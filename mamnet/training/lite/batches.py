"""Lite's batches. Each depends only on the seed and its step, so a resumed run sees the same data."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from runtime.video.stills.reader import read_still

from ...labels import read_mask
from ...lite.encoders import STRIDE, DeepEncoder
from ..augment import random_colour
from ..corpus import Corpus
from ..recipe import Stage
from .cache import FeatureCache
from .views import View

VIDEO_SHARE = 0.25  # Where there are stills too, this part of the key frames comes from videos.
MOVED_SHARE = 0.55  # This part of the stills gets a made-up second frame, for the memory read to learn from.
# A view has the same deep features in every epoch. Dropping some channels keeps it from being learnt by heart.
CHANNEL_DROPOUT = 0.05
REACH = 3  # Frames from a key frame to its second frame. In a clip it is at most 2, but other footage moves faster.

Labelled = tuple[np.ndarray, np.ndarray]  # A frame and its label.


class LiteBatch(NamedTuple):
    """K key frames, then a second frame for each of the first few of them."""

    frames: Tensor  # uint8 (N, S, S, 3)
    labels: Tensor  # uint8 (N, S, S)
    tokens: Tensor  # The key frames' deep features, as the cache stores them.
    unscored: int  # This many key frames at the start get no loss, since their second frames show nearly the same.

    def to(self, device: torch.device) -> "LiteBatch":
        frames, labels, tokens = (x.to(device, non_blocking=True) for x in (self.frames, self.labels, self.tokens))
        return LiteBatch(frames, labels, tokens, self.unscored)


class LiteBatches(Dataset[LiteBatch]):
    """Step -> this rank's batch. All have one shape, since a CPU compiles its kernels anew for each."""

    def __init__(
        self,
        corpus: Corpus,
        views: Sequence[View],
        cache: FeatureCache,
        stage: Stage,
        seed: tuple[int, ...],
        ranks: int,
    ) -> None:
        self.cache, self.stage, self.seed = cache, stage, seed
        self.steps_per_epoch = math.ceil(len(views) / (stage.batch * ranks))
        self.stills, self.moving = ([view for view in views if view.video.still == still] for still in (True, False))
        # Objects fill less of a video frame than of a photograph, so the small ones are favoured.
        areas = [corpus.extent[label].area for view in self.stills for label in view.video.labels if label]
        self.still_odds = (weights := 1 / (0.3 + np.array(areas))) / weights.sum()
        share = VIDEO_SHARE if self.stills else 1
        self.from_videos = math.ceil(stage.batch * share) if self.moving else 0
        self.moved = math.ceil((stage.batch - self.from_videos) * MOVED_SHARE)

    def __len__(self) -> int:
        return math.ceil(self.stage.epochs * self.steps_per_epoch)

    def __getitem__(self, step: int) -> LiteBatch:
        rng = np.random.default_rng([*self.seed, step])
        views = [self.moving[rng.integers(len(self.moving))] for _ in range(self.from_videos)]
        if count := self.stage.batch - len(views):
            stills = [self.stills[index] for index in rng.choice(len(self.stills), count, p=self.still_odds)]
            views = stills[: self.moved] + views + stills[self.moved :]
        keys: list[Labelled] = []
        others: list[Labelled] = []
        tokens = []
        for number, view in enumerate(views):
            key, colour, mirrored = self._read(view, view.index), random_colour(rng), rng.random() < 0.5
            keys.append(_vary(key, colour, mirrored))
            if number < self.moved + self.from_videos:
                others.append(_vary(self._second_frame(view, key, rng), colour, mirrored))
            kept = torch.from_numpy(rng.random(DeepEncoder.CHANNELS) > CHANNEL_DROPOUT)
            stored = self.cache.read(view) * kept  # In FP8, too, a byte of zero means zero.
            tokens.append(self._mirror(stored) if mirrored else stored)
        frames, labels = (torch.from_numpy(np.stack(part)) for part in zip(*keys, *others, strict=True))
        return LiteBatch(frames, labels, torch.stack(tokens), unscored=max(self.moved - 1, 0))

    def _read(self, view: View, index: int) -> Labelled:
        size, label = self.cache.size, view.video.labels[index]
        assert label
        return view.render(read_still(view.video.frames[index]), size), view.render(read_mask(label), size)

    def _second_frame(self, view: View, key: Labelled, rng: np.random.Generator) -> Labelled:
        """A labelled frame nearby, or for want of one the key frame with a little motion."""
        if nearby := [index for index in view.video.labelled if 0 < abs(index - view.index) <= REACH]:
            return self._read(view, rng.choice(nearby))
        sources = _random_motion(self.cache.size, rng)
        frame, label = (cv2.remap(x, sources, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT) for x in key)  # type: ignore[call-overload]
        return frame, label

    def _mirror(self, tokens: Tensor) -> Tensor:
        """Mirror the grid of tokens. That is close enough to the tokens that the mirrored frame would give."""
        grid = tokens[1:].unflatten(0, (self.cache.size // STRIDE, -1))
        return torch.cat([tokens[:1], grid.flip(1).flatten(0, 1)])


def _random_motion(size: int, rng: np.random.Generator) -> np.ndarray:
    """For each pixel, where it comes from: a turn, zoom and shift of the camera, and a smooth bending."""
    knots = np.dstack(np.meshgrid(*[np.linspace(-size / 2, size / 2, 6)] * 2))
    turn = cv2.getRotationMatrix2D((0, 0), rng.normal(0, 2), np.exp(rng.normal(0, 0.04)))[:, :2]
    shift, bending = rng.normal(0, size / 40, 2), rng.normal(0, size * rng.uniform(0.004, 0.028), knots.shape)
    flow = (knots @ turn.T - knots + shift + bending).astype(np.float32)
    pixels = np.dstack(np.meshgrid(*[np.arange(size, dtype=np.float32)] * 2))
    return pixels + cv2.resize(flow, (size, size), interpolation=cv2.INTER_CUBIC)


def _vary(labelled: Labelled, colour: np.ndarray, mirrored: bool) -> Labelled:
    frame, label = cv2.transform(labelled[0], colour), labelled[1]
    return (cv2.flip(frame, 1), cv2.flip(label, 1)) if mirrored else (frame, label)
