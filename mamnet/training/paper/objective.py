"""The network as training runs it: all frames of a batch at once, from pixels to loss."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...folding import fold_batch_norm
from ...losses import motion_loss, saliency_loss
from ...network import MMN, WIDTH, Features, Head, Unit, resize
from ...resize_conv import STRIDES, ResizeConv, kernels_of
from .batches import PaperBatch, collate


class PaperObjective(nn.Module):
    """A stage's loss. A `stride` of 4 or 8 stops the decoder there and drafts the heads; 1 is the true network."""

    def __init__(self, network: MMN, size: int, stride: int, frozen: bool) -> None:
        super().__init__()
        self.network, self.size, self.stride = network, size, stride
        self.resize_conv = ResizeConv(size)
        resnet = network.encoder.resnet
        # A bound method, so that the frozen copy is no submodule and never leaves eval mode.
        self.backbone: Callable[[Tensor], tuple[Tensor, ...]] = (fold_batch_norm(resnet) if frozen else resnet).__call__

    def forward(self, batch: PaperBatch) -> Tensor:
        with torch.autocast("cuda", enabled=batch.frames.is_cuda):
            pyramid = self.pyramid(batch)
            saliency = self.logits(self.network.saliency_head, [pyramid])
            # With several ranks each must run the same BatchNorm layers, so a batch without a pair runs one too.
            first = batch.pairs if len(batch.pairs) else batch.labelled[:1]
            if self.network.motion_head and self.network.motion_head.out.weight.requires_grad:
                pair = [[level[frames] for level in pyramid] for frames in (first, batch.after[first])]
                motion = self.logits(self.network.motion_head, pair)
            else:
                motion = None
        labels = batch.labels[:, None] / 255
        loss = saliency_loss(saliency[batch.labelled].float(), labels[batch.labelled], structural=self.stride == 1)
        if motion is not None:
            weight = 1 if len(batch.pairs) else 0
            loss = loss + weight * motion_loss(motion.float(), labels[first], labels[batch.after[first]])
        return loss

    def predict(self, batch: PaperBatch) -> Tensor:
        """Saliency (N, S, S)."""
        return self.logits(self.network.saliency_head, [self.pyramid(batch)])[:, 0].sigmoid()

    def predict_clip(self, clip: Tensor) -> Tensor:
        frames = clip.cpu().numpy()
        return self.predict(collate([(frames, frames[..., 0], [False] * len(frames))]).to(clip.device))

    def pyramid(self, batch: PaperBatch) -> list[Tensor]:
        """D3, D2, D1, or D2, D1 at stride 8."""
        network = self.network
        levels = self.backbone(batch.frames)
        skipped = int(self.stride == 8)
        reduced = [network.encoder.reduce[index](levels[index]) for index in range(skipped, 4)]
        features = Features(reduced[:-1], network.astm.memory(levels[-1]))
        query = network.astm.query(levels[-1])
        return network.decode(reduced, query, features.take(batch.before), features.take(batch.after))

    def logits(self, head: Head, pyramids: Sequence[Sequence[Tensor]]) -> Tensor:
        maps = [torch.cat(level, 1) if len(level) > 1 else level[0] for level in zip(*pyramids, strict=True)]
        if self.stride > 1:
            return resize(_draft(head, maps), (self.size, self.size))
        first, *rest = head.units
        assert isinstance(first, Unit)
        x = F.relu(first.bn(self.resize_conv(maps, kernels_of(first.conv.weight))))
        return head.out(nn.Sequential(*rest)(x))


def _draft(head: Head, maps: Sequence[Tensor]) -> Tensor:
    """The head at the finest map's size. On resized, smooth maps a 3x3 kernel acts nearly as the sum of its taps."""
    x = None
    for unit in head.units:
        assert isinstance(unit, Unit)
        weight = unit.conv.weight.sum((2, 3), keepdim=True)
        if x is None:
            by_level = weight.unflatten(1, (-1, len(STRIDES), WIDTH)).unbind(2)[-len(maps) :]
            mixed = [F.conv2d(level, part.flatten(1, 2)) for level, part in zip(maps, by_level, strict=True)]
            x = sum((resize(level, maps[0].shape[2:]) for level in mixed[1:]), mixed[0])
        else:
            x = F.conv2d(x, weight)
        x = F.relu(unit.bn(x))
    assert x is not None
    return F.conv2d(x, head.out.weight.sum((2, 3), keepdim=True), head.out.bias)
