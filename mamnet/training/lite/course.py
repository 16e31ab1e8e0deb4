"""How the lite network is trained."""

import math

import numpy as np
import torch
from rich.progress import Progress
from torch import Tensor, nn

from ... import checkpoint
from ...lite.network import Lite
from ..corpus import Corpus
from ..precision import Fp32ConvOnCpu, mixed_precision
from ..ranks import Ranks
from ..recipe import LITE_RECIPE, Settings, Stage
from .batches import LiteBatches
from .cache import FeatureCache
from .objective import LiteObjective
from .views import VIDEO_VIEWS, View, views_of

# On a CPU, each of --minutes allows this many views. One Zen 5 core encodes them in 20 seconds.
VIEWS_PER_MINUTE = 250
FINE_TUNING_RATE = 0.2  # A checkpoint learns at this fraction of the rate, or it would forget what it knew.


class LiteCourse:
    recipe = LITE_RECIPE

    def __init__(self, network: Lite, settings: Settings, ranks: Ranks) -> None:
        self.network, self.settings, self.ranks = network, settings, ranks
        self.stages = settings.override(list(self.recipe.stages))
        self.lr = settings.lr or self.recipe.lr * (FINE_TUNING_RATE if settings.ckpt else 1)
        self.cache = FeatureCache(settings.cache_folder, settings.size, checkpoint.digest(network.deep.state_dict()))
        self.cache_bytes_per_frame = int(sum(VIDEO_VIEWS.values()) * self.cache.bytes_per_view)
        self.views: list[View] = []
        # The gradients of the first and of the depthwise convolutions cost a CPU much, and bring little.
        depthwise = {name: m for name, m in network.named_modules() if isinstance(m, nn.Conv2d) and m.groups > 1}
        for module in (network.deep, network.shallow.conv_stem, network.shallow.bn1, *depthwise.values()):
            module.requires_grad_(False)
        for name, conv in depthwise.items():
            if conv.stride != (1, 1):  # In bfloat16 its backward pass is fifteen times slower.
                network.set_submodule(name, Fp32ConvOnCpu(conv))

    def prepare(self, corpus: Corpus, bar: Progress) -> None:
        """Fill the cache."""
        views = [
            view
            for video in corpus.stills + corpus.videos
            for index, label in enumerate(video.labels)
            if label
            for view in views_of(video, index, corpus.extent[label].box)
        ]
        if self.settings.minutes and self.ranks.device.type == "cpu":
            order = np.random.default_rng(self.settings.seed).permutation(len(views))
            views = [views[index] for index in order[: math.ceil(VIEWS_PER_MINUTE * self.settings.minutes)]]
        self.views = views
        self.cache.fill(views, self._encode, bar)

    @torch.no_grad()
    def _encode(self, frames: Tensor) -> Tensor:
        with mixed_precision(self.ranks.device):
            return self.network.deep(self.network.normalise(frames.to(self.ranks.device)))

    def batches(self, corpus: Corpus, stage: Stage, seed: tuple[int, ...]) -> LiteBatches:
        return LiteBatches(corpus, self.views, self.cache, stage, (*seed, self.ranks.rank), self.ranks.count)

    def objective(self, stage: Stage) -> LiteObjective:
        return LiteObjective(self.network)
