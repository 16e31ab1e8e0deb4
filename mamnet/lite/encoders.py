"""The lite network's two encoders, both from timm.

They take normalised frames (N, 3, S, S), where N is the number of frames and S is their width and height.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from runtime.errors import require

from ..network import resize

STRIDE = 16  # The deep encoder returns one token for each 16x16 pixels of a frame.


class DeepEncoder(nn.Module):
    """DINOv2 ViT-S, which computes semantic features. Its weights are never trained."""

    MODEL = "vit_small_patch14_dinov2"
    PATCH = 14  # The ViT's patches are this many pixels wide, so frames are shrunk by 14/16 first.
    OUTPUT_BLOCKS = (5, 8, 11)  # The outputs of these transformer blocks are concatenated.
    CHANNELS = 384 * len(OUTPUT_BLOCKS)

    def __init__(self) -> None:
        super().__init__()
        self.vit = require("timm").create_model(self.MODEL, dynamic_img_size=True).requires_grad_(False)
        self.vit.norm = nn.Identity()  # `join` normalises each output instead, without a learnt scale.

    def forward(self, frames: Tensor) -> Tensor:
        """Return the class token, then a token for each 16x16 pixels: (N, 1 + (S / 16)², 1152)."""
        size = frames.shape[-1] // STRIDE * self.PATCH
        outputs = self.vit.forward_intermediates(
            resize(frames, (size, size)),
            indices=self.OUTPUT_BLOCKS,
            return_prefix_tokens=True,
            output_fmt="NLC",
            intermediates_only=True,
        )
        return self.join([torch.cat([class_token, patches], 1) for patches, class_token in outputs])

    @staticmethod
    def join(outputs: list[Tensor]) -> Tensor:
        """Normalise the tokens of each block's output, and concatenate the outputs along the channels."""
        return torch.cat([F.layer_norm(tokens, tokens.shape[-1:]) for tokens in outputs], 2)


class ShallowEncoder(nn.Module):
    """MobileNetV4-S up to stride 16. Its features locate edges and match positions between frames."""

    MODEL = "mobilenetv4_conv_small"
    CHANNELS = (32, 32, 64, 96)

    def __init__(self) -> None:
        super().__init__()
        net = require("timm").create_model(self.MODEL)
        self.conv_stem, self.bn1, self.blocks = net.conv_stem, net.bn1, net.blocks[:3]

    def train(self, mode: bool = True) -> "ShallowEncoder":
        """Stay in eval mode, because ImageNet's BatchNorm statistics are less noisy than those of small batches."""
        return super().train(False)

    def forward(self, frames: Tensor) -> list[Tensor]:
        """Return the features at strides 2, 4, 8 and 16."""
        levels = [self.bn1(self.conv_stem(frames))]
        for stage in self.blocks:
            levels.append(stage(levels[-1]))
        return levels
