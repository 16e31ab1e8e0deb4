"""How the paper's network is trained: its batches, their augmentation, and its loss.

In tensor shapes, N is the number of frames in a batch, and S is the network's input size.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from rich.progress import Progress
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import Dataset

from runtime import images

from ..labels import Label
from ..network import MMN, WIDTH, ConvBnRelu, Features, Head, fold_batch_norm, neighbours, resize
from ..resize_conv import STRIDES, ResizeConv, kernels_of
from .data import TrainingData, as_stills, labelled_clips, random_colour_matrix, read_clip, stack_labels
from .devices import Ranks
from .optimisation import counted_pixels, motion_loss, saliency_loss
from .recipe import RECIPES, Settings, Stage


class PaperTraining:
    """Supplies the training loop with the stages, batches and objective of the paper's network."""

    cache_bytes_per_frame = 0

    def __init__(self, network: MMN, settings: Settings, ranks: Ranks) -> None:
        self.network, self.settings, self.ranks = network, settings, ranks
        self.recipe = RECIPES[settings.recipe]
        self.stages = settings.stages()
        self.lr = settings.lr or self.recipe.lr

    def fill_cache(self, data: TrainingData, bar: Progress) -> None:
        """Do nothing, because this network has no cached features."""

    def batches(self, data: TrainingData, stage: Stage, seed: tuple[int, ...]) -> "PaperBatches":
        return PaperBatches(data, stage, self.settings.size_of(stage), self.recipe.quick, seed, self.ranks)

    def objective(self, stage: Stage) -> "PaperObjective":
        if self.network.motion_head:
            self.network.motion_head.requires_grad_(stage.frames > 1)
        return PaperObjective(self.network, self.settings.size_of(stage), stage.stride, self.settings.freeze_backbone)


class PaperBatch(NamedTuple):
    """Clips of any length, concatenated, so that BatchNorm sees stills and video frames together."""

    frames: Tensor  # uint8 (N, S, S, 3)
    labels: Tensor  # uint8 (N, S, S)
    ignored: Tensor | None  # bool (N, S, S): the pixels that count in no loss. It is None if there are none.
    labelled: Tensor  # The indices of the frames that have a label.
    before: Tensor  # For each frame, the index of the previous frame in its clip.
    after: Tensor  # For each frame, the index of the next frame in its clip.
    pairs: Tensor  # The index of the first frame of each pair that trains the motion head.

    def to(self, device: torch.device) -> "PaperBatch":
        return PaperBatch._make(x if x is None else x.to(device, non_blocking=True) for x in self)


def collate(clips: list[tuple[np.ndarray, list[Label], list[bool]]]) -> PaperBatch:
    """Join clips, each given as its frames, its labels, and whether each frame has a label."""
    labelled: list[bool] = []
    before, after, pairs = [], [], []
    for frames, _, has_label in clips:
        start = len(labelled)
        previous, following = neighbours(len(frames))
        before += [start + t for t in previous]
        after += [start + t for t in following]
        labelled += has_label
        middle = (len(frames) - 1) // 2  # Only the middle pair of a clip trains the motion head.
        if has_label[middle : middle + 2] == [True, True]:
            pairs.append(start + middle)
    return PaperBatch(
        torch.from_numpy(np.concatenate([frames for frames, _, _ in clips])),
        *stack_labels([label for _, labels, _ in clips for label in labels]),
        *(torch.tensor(indices, dtype=torch.long) for indices in (np.flatnonzero(labelled), before, after, pairs)),
    )


class PaperBatches(Dataset[PaperBatch]):
    """This process's batches. Each depends only on the seed and the step, so a resumed run sees the same data."""

    def __init__(
        self, data: TrainingData, stage: Stage, size: int, augments_strongly: bool, seed: tuple[int, ...], ranks: Ranks
    ) -> None:
        self.stage, self.size, self.seed, self.ranks = stage, size, seed, ranks
        self.augments_strongly = augments_strongly
        stills = data.stills + [still for video in data.videos for still in as_stills(video)]
        sources = data.videos if stage.frames > 1 else stills
        self.clips = [clip for video in sources for clip in labelled_clips(video, stage.frames)]
        self.steps_per_epoch = math.ceil(len(self.clips) / (stage.batch * ranks.count))
        self.stills = data.stills
        self.still_probabilities = data.sampling_probabilities(data.stills, area_smoothing=0.1)

    def __len__(self) -> int:
        return math.ceil(self.stage.epochs * self.steps_per_epoch)

    def __getitem__(self, step: int) -> PaperBatch:
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        order = np.random.default_rng([*self.seed, 0, epoch]).permutation(len(self.clips))
        start = (step_in_epoch * self.ranks.count + self.ranks.rank) * self.stage.batch
        chosen = [self.clips[index] for index in order.take(range(start, start + self.stage.batch), mode="wrap")]
        rng = np.random.default_rng([*self.seed, 1, step, self.ranks.rank])
        if self.stills:
            replayed = rng.choice(len(self.stills), self.stage.replay, p=self.still_probabilities)
            chosen += [(self.stills[index], [0]) for index in replayed]
        clips = []
        for video, indices in chosen:
            frames, labels, has_label = read_clip(video, indices[::-1] if rng.random() < 0.5 else indices)
            clips.append((*_augment(frames, labels, self.size, rng, self.augments_strongly), has_label))
        return collate(clips)


def _augment(
    frames: list[np.ndarray], labels: list[Label], size: int, rng: np.random.Generator, strongly: bool
) -> tuple[np.ndarray, list[Label]]:
    """Return a clip's stacked frames and its labels, resized to `size` and all with the same random changes.

    Half of the clips are flipped. `strongly` adds zoom, rotation, shift and colour jitter.
    """
    affine, colour = (_random_affine(rng), random_colour_matrix(rng)) if strongly else (None, None)
    direction = -1 if rng.random() < 0.5 else 1

    def resample(image: np.ndarray) -> np.ndarray:
        return images.resize(image, size, size) if affine is None else _warp(image, affine, size)

    frames = [resample(frame) if colour is None else cv2.transform(resample(frame), colour) for frame in frames]
    labels = [label.transformed(lambda image: resample(image)[:, ::direction]) for label in labels]
    return np.stack(frames)[:, :, ::direction], labels


def _random_affine(rng: np.random.Generator) -> np.ndarray:
    """Return a 2x3 matrix in coordinates where the image is a unit square centred on the origin."""
    zoom, aspect = np.exp(rng.uniform(-0.35, 0.25)), np.exp(rng.uniform(-0.15, 0.15))
    linear = cv2.getRotationMatrix2D((0, 0), rng.normal(0, 5), zoom)[:, :2] * [aspect, 1 / aspect]
    return np.column_stack([linear, rng.uniform(-0.08, 0.08, 2)])


def _warp(image: np.ndarray, affine: np.ndarray, size: int) -> np.ndarray:
    width_and_height = np.array(image.shape[1::-1])
    linear = affine[:, :2] * size / width_and_height
    shift = affine[:, 2] * size + (size - 1) / 2 - linear @ ((width_and_height - 1) / 2)
    return cv2.warpAffine(image, np.column_stack([linear, shift]), (size, size), borderMode=cv2.BORDER_REFLECT)


class PaperObjective(nn.Module):
    """Computes the loss of a batch, running all its frames at once.

    With `stride` 1 this is the exact network. With 4 or 8, the decoder stops at that stride and the heads are
    approximated, which is much cheaper.
    """

    def __init__(self, network: MMN, size: int, stride: int, freeze_backbone: bool) -> None:
        super().__init__()
        self.network, self.size, self.stride = network, size, stride
        self.resize_conv = ResizeConv(size)
        resnet = fold_batch_norm(network.encoder.resnet) if freeze_backbone else network.encoder.resnet
        # Keeping only a bound method stops the frozen copy from becoming a submodule, so it stays in eval mode.
        self.backbone: Callable[[Tensor], tuple[Tensor, ...]] = resnet.__call__

    def forward(self, batch: PaperBatch) -> Tensor:
        motion_head, motion = self.network.motion_head, None
        # All ranks must run the same BatchNorm layers, so a batch without a pair runs a dummy pair with zero weight.
        first = batch.pairs if len(batch.pairs) else batch.labelled[:1]
        second = batch.after[first]
        with torch.autocast("cuda", enabled=batch.frames.is_cuda):
            pyramid = self.pyramid(batch)
            saliency = self.logits(self.network.saliency_head, pyramid)
            if motion_head and motion_head.out.weight.requires_grad:
                motion = self.logits(motion_head, [torch.cat([level[first], level[second]], 1) for level in pyramid])
        labels = batch.labels[:, None] / 255
        counted = counted_pixels(batch.ignored, batch.labelled)
        loss = saliency_loss(
            saliency[batch.labelled].float(), labels[batch.labelled], with_ssim=self.stride == 1, counted=counted
        )
        if motion is not None:
            weight = 1 if len(batch.pairs) else 0
            counted_in_pair = counted_pixels(batch.ignored, first), counted_pixels(batch.ignored, second)
            loss = loss + weight * motion_loss(motion.float(), labels[first], labels[second], *counted_in_pair)
        return loss

    def predict(self, batch: PaperBatch) -> Tensor:
        """Return the saliency (N, S, S)."""
        return self.logits(self.network.saliency_head, self.pyramid(batch))[:, 0].sigmoid()

    def predict_clip(self, clip: Tensor) -> Tensor:
        frames = clip.cpu().numpy()
        unused_labels = [Label(frame[..., 0]) for frame in frames]
        return self.predict(collate([(frames, unused_labels, [False] * len(frames))]).to(clip.device))

    def pyramid(self, batch: PaperBatch) -> list[Tensor]:
        """Return the decoder's outputs at strides 4, 8 and 16. A decoder that stops at stride 8 omits stride 4."""
        network = self.network
        levels = self.backbone(batch.frames)
        finest = 1 if self.stride == 8 else 0
        reduced = [network.encoder.reduce[index](levels[index]) for index in range(finest, len(levels))]
        features = Features(reduced[:-1], network.astm.memory(levels[-1]))
        query = network.astm.query(levels[-1])
        return network.decode(reduced, query, features.take(batch.before), features.take(batch.after))

    def logits(self, head: Head, pyramid: Sequence[Tensor]) -> Tensor:
        if self.stride > 1:
            return resize(_approximate_head(head, pyramid), (self.size, self.size))
        first, *rest = head.units
        assert isinstance(first, ConvBnRelu)
        x = F.relu(first.bn(self.resize_conv(pyramid, kernels_of(first.conv.weight))))
        return head.out(nn.Sequential(*rest)(x))


def _approximate_head(head: Head, pyramid: Sequence[Tensor]) -> Tensor:
    """Run the head at the size of the finest level, with each 3x3 kernel summed to a 1x1 kernel.

    The real head reads upsampled features, which are smooth, so both kernel sizes produce nearly the same result.
    """

    def summed(conv: nn.Conv2d) -> Tensor:
        return conv.weight.sum((2, 3), keepdim=True)

    first, *rest = (unit for unit in head.units if isinstance(unit, ConvBnRelu))
    by_level = summed(first.conv).unflatten(1, (-1, len(STRIDES), WIDTH)).unbind(2)[-len(pyramid) :]
    mixed = [F.conv2d(level, weight.flatten(1, 2)) for level, weight in zip(pyramid, by_level, strict=True)]
    x = F.relu(first.bn(sum((resize(level, pyramid[0].shape[2:]) for level in mixed[1:]), mixed[0])))
    for unit in rest:
        x = F.relu(unit.bn(F.conv2d(x, summed(unit.conv))))
    return F.conv2d(x, summed(head.out), head.out.bias)
