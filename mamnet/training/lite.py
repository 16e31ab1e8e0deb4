"""How the lite network is trained: its batches and its loss.

Lite runs its deep encoder only on some frames, called key frames (unrelated to a codec's), and the frames near a key
frame reuse its deep features. In training, each key frame is a view: a fixed crop of a labelled frame. The deep
encoder is frozen, so each view's deep features, or tokens, are computed once and then read from a cache.

In tensor shapes, N is the number of frames in a batch, and S is the network's input size.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
import torch
from rich.progress import Progress
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import Dataset

from .. import checkpoint
from ..labels import Label
from ..lite.encoders import STRIDE, DeepEncoder
from ..lite.network import Decoded, Lite, to_pixels
from .data import TrainingData, random_colour_matrix, read_clip, stack_labels
from .devices import Fp32ConvOnCpu, Ranks, mixed_precision
from .optimisation import counted_pixels, motion_loss, saliency_loss
from .recipe import LITE_RECIPE, Settings, Stage
from .views import VIDEO_VIEWS, FeatureCache, View, choose_views

# On a CPU, each minute of --minutes allows this many views. One Zen 5 core encodes them in 20 seconds.
VIEWS_PER_MINUTE = 250
FINE_TUNING_LR_FACTOR = 0.2  # At the full learning rate, a checkpoint would forget what it had learnt.
VIDEO_FRACTION = 0.25  # If there are stills too, this fraction of the key frames comes from videos.
WARPED_FRACTION = 0.55  # This fraction of the stills gets a warped copy as a second frame, to train the attention.
# A view has the same deep features in every epoch. Dropping some channels keeps the network from memorising them.
CHANNEL_DROPOUT = 0.05
# A key frame is paired with a second frame up to this many frames away. At inference no frame is more than 2 away
# from its key frame, but a larger distance prepares the network for faster motion.
MAX_FRAME_DISTANCE = 3
STRIDE8_LOSS_WEIGHT, STRIDE16_LOSS_WEIGHT = 0.4, 0.3

Example = tuple[np.ndarray, Label]  # A frame and its label.


class LiteTraining:
    """Supplies the training loop with lite's stages, batches and objective. Creating it freezes some layers."""

    recipe = LITE_RECIPE

    def __init__(self, network: Lite, settings: Settings, ranks: Ranks) -> None:
        self.network, self.settings, self.ranks = network, settings, ranks
        self.stages = settings.override(list(self.recipe.stages))
        self.lr = settings.lr or self.recipe.lr * (FINE_TUNING_LR_FACTOR if settings.ckpt else 1)
        self.cache = FeatureCache(settings.cache_folder, settings.size, checkpoint.digest(network.deep.state_dict()))
        self.cache_bytes_per_frame = int(sum(VIDEO_VIEWS.values()) * self.cache.bytes_per_view)
        self.views: list[View] = []
        # Training the first and the depthwise convolutions is slow on a CPU and gains little, so they are frozen too.
        depthwise = {name: m for name, m in network.named_modules() if isinstance(m, nn.Conv2d) and m.groups > 1}
        for module in (network.deep, network.shallow.conv_stem, network.shallow.bn1, *depthwise.values()):
            module.requires_grad_(False)
        for name, conv in depthwise.items():
            if conv.stride != (1, 1):  # With a stride, the backward pass is fifteen times slower in bfloat16.
                network.set_submodule(name, Fp32ConvOnCpu(conv))

    def fill_cache(self, data: TrainingData, bar: Progress) -> None:
        """Choose the views to train on, and cache their deep features."""
        self.views = [
            view
            for video in data.stills + data.videos
            for index, label in enumerate(video.labels)
            if label
            for view in choose_views(video, index, data.foreground[label].box)
        ]
        if self.settings.minutes and self.ranks.device.type == "cpu":
            order = np.random.default_rng(self.settings.seed).permutation(len(self.views))
            self.views = [self.views[index] for index in order[: math.ceil(VIEWS_PER_MINUTE * self.settings.minutes)]]
        self.cache.fill(self.views, self._encode, bar)

    @torch.no_grad()
    def _encode(self, frames: Tensor) -> Tensor:
        with mixed_precision(self.ranks.device):
            return self.network.deep(self.network.normalise(frames.to(self.ranks.device)))

    def batches(self, data: TrainingData, stage: Stage, seed: tuple[int, ...]) -> "LiteBatches":
        return LiteBatches(data, self.views, self.cache, stage, seed, self.ranks)

    def objective(self, stage: Stage) -> "LiteObjective":
        return LiteObjective(self.network)


class LiteBatch(NamedTuple):
    """The key frames, followed by the second frames. The i-th second frame belongs to the i-th key frame."""

    frames: Tensor  # uint8 (N, S, S, 3)
    labels: Tensor  # uint8 (N, S, S)
    ignored: Tensor | None  # bool (N, S, S): the pixels that count in no loss. It is None if there are none.
    tokens: Tensor  # The key frames' deep features, as the raw bytes from the cache.
    # The first this many key frames skip the network's decoder to save time. Their second frames are warped copies,
    # which teach the decoder nearly the same.
    encoder_only_count: int

    def to(self, device: torch.device) -> "LiteBatch":
        return LiteBatch._make(x.to(device, non_blocking=True) if isinstance(x, Tensor) else x for x in self)


class LiteBatches(Dataset[LiteBatch]):
    """This process's batches. Each depends only on the seed and the step, so a resumed run sees the same data.

    All batches have the same shape, because PyTorch compiles its CPU kernels again for each new shape.
    """

    def __init__(
        self,
        data: TrainingData,
        views: Sequence[View],
        cache: FeatureCache,
        stage: Stage,
        seed: tuple[int, ...],
        ranks: Ranks,
    ) -> None:
        self.cache, self.stage, self.seed = cache, stage, (*seed, ranks.rank)
        self.steps_per_epoch = math.ceil(len(views) / (stage.batch * ranks.count))
        self.still_views = [view for view in views if view.video.still]
        self.video_views = [view for view in views if not view.video.still]
        stills = [view.video for view in self.still_views]
        self.still_probabilities = data.sampling_probabilities(stills, area_smoothing=0.3)
        video_fraction = VIDEO_FRACTION if self.still_views else 1
        self.video_count = math.ceil(stage.batch * video_fraction) if self.video_views else 0
        self.warped_count = math.ceil((stage.batch - self.video_count) * WARPED_FRACTION)

    def __len__(self) -> int:
        return math.ceil(self.stage.epochs * self.steps_per_epoch)

    def __getitem__(self, step: int) -> LiteBatch:
        rng = np.random.default_rng([*self.seed, step])
        views = [self.video_views[rng.integers(len(self.video_views))] for _ in range(self.video_count)]
        if self.video_count < self.stage.batch:
            chosen = rng.choice(len(self.still_views), self.stage.batch - self.video_count, p=self.still_probabilities)
            stills = [self.still_views[index] for index in chosen]
            views = stills[: self.warped_count] + views + stills[self.warped_count :]
        key_frames, second_frames, tokens = [], [], []
        for number, view in enumerate(views):
            key_frame = self._read(view, view.index)
            colour, flipped = random_colour_matrix(rng), rng.random() < 0.5
            key_frames.append(_augment(key_frame, colour, flipped))
            if number < self.warped_count + self.video_count:
                second_frames.append(_augment(self._second_frame(view, key_frame, rng), colour, flipped))
            kept_channels = torch.from_numpy(rng.random(DeepEncoder.CHANNELS) > CHANNEL_DROPOUT)
            view_tokens = self.cache.read(view) * kept_channels  # These are raw bytes, and a zero byte is 0 in FP8.
            tokens.append(self._flip_tokens(view_tokens) if flipped else view_tokens)
        frames = torch.from_numpy(np.stack([frame for frame, _ in key_frames + second_frames]))
        labels, ignored = stack_labels([label for _, label in key_frames + second_frames])
        # The motion head trains on a key frame and a second frame that both went through the decoder. One warped
        # still's key frame therefore does go through it, so that there is such a pair even without videos.
        return LiteBatch(frames, labels, ignored, torch.stack(tokens), encoder_only_count=max(self.warped_count - 1, 0))

    def _read(self, view: View, index: int) -> Example:
        """Return frame `index` of the view's video and its label, both cropped and resized as the view is."""
        (frame,), (label,), _ = read_clip(view.video, [index])
        return _transform((frame, label), lambda image: view.render(image, self.cache.size))

    def _second_frame(self, view: View, key_frame: Example, rng: np.random.Generator) -> Example:
        """Return a nearby labelled frame, or a slightly warped copy of the key frame if there is none."""
        if nearby := [index for index in view.video.labelled if 0 < abs(index - view.index) <= MAX_FRAME_DISTANCE]:
            return self._read(view, rng.choice(nearby))
        warp = _random_warp(self.cache.size, rng)

        def apply_warp(image: np.ndarray) -> np.ndarray:
            return cv2.remap(image, warp, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)  # type: ignore[call-overload]

        return _transform(key_frame, apply_warp)

    def _flip_tokens(self, tokens: Tensor) -> Tensor:
        """Flip the grid of patch tokens. The result is close enough to the tokens of the flipped frame."""
        grid = tokens[1:].unflatten(0, (self.cache.size // STRIDE, -1))
        return torch.cat([tokens[:1], grid.flip(1).flatten(0, 1)])


def _random_warp(size: int, rng: np.random.Generator) -> np.ndarray:
    """Return a map for `cv2.remap` that rotates, zooms and shifts a little, and adds a smooth deformation."""
    control_points = np.dstack(np.meshgrid(*[np.linspace(-size / 2, size / 2, 6)] * 2))
    rotation = cv2.getRotationMatrix2D((0, 0), rng.normal(0, 2), np.exp(rng.normal(0, 0.04)))[:, :2]
    shift = rng.normal(0, size / 40, 2)
    deformation = rng.normal(0, size * rng.uniform(0.004, 0.028), control_points.shape)
    flow = (control_points @ rotation.T - control_points + shift + deformation).astype(np.float32)
    pixels = np.dstack(np.meshgrid(*[np.arange(size, dtype=np.float32)] * 2))
    return pixels + cv2.resize(flow, (size, size), interpolation=cv2.INTER_CUBIC)


def _transform(example: Example, transform: Callable[[np.ndarray], np.ndarray]) -> Example:
    """Apply one geometric `transform` to both the frame and its label."""
    frame, label = example
    return transform(frame), label.transformed(transform)


def _augment(example: Example, colour: np.ndarray, flipped: bool) -> Example:
    example = cv2.transform(example[0], colour), example[1]
    return _transform(example, lambda image: cv2.flip(image, 1)) if flipped else example


class LiteObjective(nn.Module):
    """Computes the loss of a batch from its pixels and its cached tokens."""

    def __init__(self, network: Lite) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: LiteBatch) -> Tensor:
        network, key_count, skipped_count = self.network, len(batch.tokens), batch.encoder_only_count
        assert network.motion_head
        indices = torch.arange(len(batch.frames), device=batch.frames.device)
        key_of = indices[skipped_count:] % key_count  # For each frame that the decoder runs on, its key frame's index.
        # Among the decoder's outputs, these slices select the paired key frames and their second frames.
        firsts, seconds = slice(0, len(indices) - key_count - skipped_count), slice(key_count, None)
        with mixed_precision(batch.frames.device):
            frames, tokens = network.normalise(batch.frames), FeatureCache.to_floats(batch.tokens)
            values, coarse, decoded = network.decode(frames, tokens, indices[:key_count], key_of)
            logits16, logits8 = network.rough16(values), network.rough8(coarse)
            # The motion head's inputs are detached, so that its loss does not affect the saliency.
            motion = network.motion_head(*(Decoded(*(x[part].detach() for x in decoded)) for part in (firsts, seconds)))
        labels = batch.labels[skipped_count:, None] / 255
        counted = counted_pixels(batch.ignored, slice(skipped_count, None))
        key_labels, key_counted = batch.labels[:key_count, None] / 255, counted_pixels(batch.ignored, slice(key_count))
        counted_in_pairs = () if counted is None else (counted[firsts], counted[seconds])
        logits, weights = to_pixels(decoded.logits).float(), _edge_weights(labels, counted)
        return (
            saliency_loss(logits, labels, with_ssim=False, weights=weights, counted=counted)
            + STRIDE8_LOSS_WEIGHT * _coarse_loss(logits8, labels, counted, 8)
            + STRIDE16_LOSS_WEIGHT * _coarse_loss(logits16, key_labels, key_counted, STRIDE)
            + motion_loss(to_pixels(motion).float(), labels[firsts].round(), labels[seconds].round(), *counted_in_pairs)
        )

    def predict_clip(self, clip: Tensor) -> Tensor:
        with mixed_precision(clip.device):
            return self.network(clip[None])[0].float()


def _coarse_loss(logits: Tensor, labels: Tensor, counted: Tensor | None, stride: int) -> Tensor:
    """Return the loss of `logits` at this stride. A cell's label is the mean label of its counted pixels."""
    targets = _average_counted(partial(F.avg_pool2d, kernel_size=stride), labels, counted)
    counted_cells = None if counted is None else F.max_pool2d(counted, stride)
    return saliency_loss(logits.float().view_as(targets), targets, with_ssim=False, counted=counted_cells)


def _edge_weights(labels: Tensor, counted: Tensor | None) -> Tensor:
    """Return a loss weight for each pixel: 1 far from the label's edges, about 4 on them, and up to 7 on thin parts."""

    def blur(x: Tensor) -> Tensor:
        local_mean = F.avg_pool2d(F.avg_pool2d(x, 8), 3, stride=1, padding=1, count_include_pad=False)
        return F.interpolate(local_mean, scale_factor=8, mode="bilinear")

    return 1 + 6 * (_average_counted(blur, labels, counted) - labels).abs()


def _average_counted(average: Callable[[Tensor], Tensor], labels: Tensor, counted: Tensor | None) -> Tensor:
    """Apply the local `average` to the labels, leaving out their ignored pixels."""
    return average(labels) if counted is None else average(labels * counted) / average(counted).clamp_min(1e-6)
