"""A stage's batches. Each depends only on the seed and its step, so a resumed run sees the same data."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ...network import neighbours
from ..augment import augment
from ..corpus import Corpus, as_stills, read_window, windows
from ..recipe import Stage


class PaperBatch(NamedTuple):
    """Clips of any lengths, end to end, so that BatchNorm sees stills and video together."""

    frames: Tensor  # uint8 (N, S, S, 3)
    labels: Tensor  # uint8 (N, S, S)
    labelled: Tensor  # The frames that have a label.
    before: Tensor  # Each frame's neighbours.
    after: Tensor
    pairs: Tensor  # The first frames of the pairs that train the motion head.

    def to(self, device: torch.device) -> "PaperBatch":
        return PaperBatch(*(tensor.to(device, non_blocking=True) for tensor in self))


def collate(clips: list[tuple[np.ndarray, np.ndarray, list[bool]]]) -> PaperBatch:
    """Join clips, each given as its frames, its labels and which of those exist."""
    known: list[bool] = []
    before, after, pairs = [], [], []
    for frames, _, has_label in clips:
        start, middle = len(known), (len(frames) - 1) // 2
        earlier, later = neighbours(len(frames))
        before += [start + t for t in earlier]
        after += [start + t for t in later]
        known += has_label
        if has_label[middle : middle + 2] == [True, True]:
            pairs.append(start + middle)
    pixels = (torch.from_numpy(np.concatenate([clip[part] for clip in clips])) for part in (0, 1))  # type: ignore[misc]
    indices = (torch.tensor(values, dtype=torch.long) for values in (np.flatnonzero(known), before, after, pairs))
    return PaperBatch(*pixels, *indices)


class PaperBatches(Dataset[PaperBatch]):
    """Step -> this rank's batch."""

    def __init__(
        self, corpus: Corpus, stage: Stage, size: int, strong: bool, seed: tuple[int, ...], rank: int, ranks: int
    ) -> None:
        self.stage, self.size, self.strong, self.seed, self.rank, self.ranks = stage, size, strong, seed, rank, ranks
        stills = corpus.stills + [still for video in corpus.videos for still in as_stills(video)]
        sources = corpus.videos if stage.frames > 1 else stills
        self.windows = [window for video in sources for window in windows(video, stage.frames)]
        self.steps_per_epoch = math.ceil(len(self.windows) / (stage.batch * ranks))
        self.stills = corpus.stills
        # Objects fill less of a video frame than of a photograph, so replay favours the small ones.
        areas = [corpus.extent[label].area for still in self.stills for label in still.labels if label]
        weights = 1 / (0.1 + np.array(areas))
        self.replay_odds = weights / weights.sum()

    def __len__(self) -> int:
        return math.ceil(self.stage.epochs * self.steps_per_epoch)

    def __getitem__(self, step: int) -> PaperBatch:
        epoch, position = divmod(step, self.steps_per_epoch)
        order = np.random.default_rng([*self.seed, 0, epoch]).permutation(len(self.windows))
        start = (position * self.ranks + self.rank) * self.stage.batch
        chosen = [self.windows[index] for index in order.take(range(start, start + self.stage.batch), mode="wrap")]
        rng = np.random.default_rng([*self.seed, 1, step, self.rank])
        if self.stills:
            replayed = rng.choice(len(self.stills), self.stage.replay, p=self.replay_odds)
            chosen += [(self.stills[index], [0]) for index in replayed]
        clips = []
        for video, run in chosen:
            frames, labels, known = read_window(video, run[::-1] if rng.random() < 0.5 else run)
            clips.append((*augment(frames, labels, self.size, rng, self.strong), known))
        return collate(clips)
