"""Lite as training runs it: from pixels and cached tokens to a loss."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...lite.encoders import STRIDE
from ...lite.network import Decoded, Lite, to_pixels
from ...losses import edge_weights, motion_loss, saliency_loss
from ..precision import mixed_precision
from .batches import LiteBatch
from .cache import FeatureCache

ROUGH8_WEIGHT, ROUGH16_WEIGHT = 0.4, 0.3


class LiteObjective(nn.Module):
    def __init__(self, network: Lite) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: LiteBatch) -> Tensor:
        network, count, unscored = self.network, len(batch.tokens), batch.unscored
        assert network.motion_head
        numbers = torch.arange(len(batch.frames), device=batch.frames.device)
        # Among the scored frames: the key frames that have a second frame, and those second frames.
        firsts, seconds = slice(0, len(numbers) - count - unscored), slice(count, None)
        with mixed_precision(batch.frames.device):
            frames, tokens = network.normalise(batch.frames), FeatureCache.decode(batch.tokens)
            values, coarse, decoded = network.decode(frames, tokens, numbers[:count], numbers[unscored:] % count)
            rough16, rough8 = network.rough16(values), network.rough8(coarse)
            # The motion head learns from the saliency, and does not change it.
            motion = network.motion_head(*(Decoded(*(x[part].detach() for x in decoded)) for part in (firsts, seconds)))
        labels, key_labels = batch.labels[unscored:, None] / 255, F.avg_pool2d(batch.labels[:count, None] / 255, STRIDE)
        return (
            saliency_loss(to_pixels(decoded.logits).float(), labels, False, edge_weights(labels))
            + ROUGH8_WEIGHT * saliency_loss(rough8.float(), F.avg_pool2d(labels, 8), False)
            + ROUGH16_WEIGHT * saliency_loss(rough16.float().view_as(key_labels), key_labels, False)
            + motion_loss(to_pixels(motion).float(), labels[firsts].round(), labels[seconds].round())
        )

    def predict_clip(self, clip: Tensor) -> Tensor:
        with mixed_precision(clip.device):
            return self.network(clip[None])[0].float()
