"""Lite's two encoders, both from timm. They take normalised frames (N, 3, S, S)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from runtime.errors import require

from ..network import resize

STRIDE = 16  # Pixels of a frame for each token of the deep encoder.


class DeepEncoder(nn.Module):
    """DINOv2 ViT-S, which knows what the things in a frame are. It is never trained."""

    MODEL = "vit_small_patch14_dinov2"
    PATCH = 14
    TAPPED_BLOCKS = (5, 8, 11)
    CHANNELS = 384 * len(TAPPED_BLOCKS)

    def __init__(self) -> None:
        super().__init__()
        self.vit = require("timm").create_model(self.MODEL, dynamic_img_size=True).requires_grad_(False)
        self.vit.norm = nn.Identity()  # Each tapped block is normalised without a learnt scale.

    def forward(self, frames: Tensor) -> Tensor:
        """-> the class token, then a token for each 16x16 pixels: (N, 1 + (S / 16)², 1152)."""
        size = frames.shape[-1] // STRIDE * self.PATCH
        tapped = self.vit.forward_intermediates(
            resize(frames, (size, size)),
            indices=self.TAPPED_BLOCKS,
            return_prefix_tokens=True,
            output_fmt="NLC",
            intermediates_only=True,
        )
        return self.join([torch.cat([whole, patches], 1) for patches, whole in tapped])

    @staticmethod
    def join(tapped: list[Tensor]) -> Tensor:
        return torch.cat([F.layer_norm(tokens, tokens.shape[-1:]) for tokens in tapped], 2)


class ShallowEncoder(nn.Module):
    """MobileNetV4-S as far as stride 16, which finds the edges and follows things from frame to frame."""

    MODEL = "mobilenetv4_conv_small"
    CHANNELS = (32, 32, 64, 96)

    def __init__(self) -> None:
        super().__init__()
        net = require("timm").create_model(self.MODEL)
        self.conv_stem, self.bn1, self.blocks = net.conv_stem, net.bn1, net.blocks[:3]

    def train(self, mode: bool = True) -> "ShallowEncoder":
        """BatchNorm keeps ImageNet's statistics, which are steadier than those of our small batches."""
        return super().train(False)

    def forward(self, frames: Tensor) -> list[Tensor]:
        """-> the features at strides 2, 4, 8 and 16."""
        levels = [self.bn1(self.conv_stem(frames))]
        for stage in self.blocks:
            levels.append(stage(levels[-1]))
        return levels
