"""Lite's deep encoder at one size, with every fixed scale and shift folded into the matrix beside it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mamnet.lite.encoders import STRIDE, DeepEncoder
from runtime.errors import require


class FoldedDeepEncoder(nn.Module):
    """Normalised rows of pixels (K, S, S·3) -> the tokens of `DeepEncoder`. It changes `deep` in place."""

    offsets: Tensor

    def __init__(self, deep: DeepEncoder, side: int) -> None:
        super().__init__()
        vit, self.side = deep.vit, side
        # Resizing 16 pixels to a patch's 14 reads no pixel outside the 16, so it is part of the patch's matrix.
        shrink = F.interpolate(torch.eye(STRIDE)[None], deep.PATCH, mode="linear", align_corners=False)[0]
        weight = torch.einsum("ocij,yi,xj->oyxc", vit.patch_embed.proj.weight, shrink, shrink).flatten(1)
        self.patches = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        self.patches.weight = nn.Parameter(weight.contiguous())
        positions = require("timm.layers").resample_abs_pos_embed(vit.pos_embed, [side, side])
        starts = torch.cat([vit.cls_token, vit.patch_embed.proj.bias.expand(1, side * side, -1)], 1)
        self.register_buffer("offsets", positions + starts, persistent=False)
        self.blocks = nn.ModuleList(map(_folded, vit.blocks))

    def forward(self, rows: Tensor) -> Tensor:
        side = self.side
        patches = rows.reshape(-1, STRIDE, side, STRIDE * 3).transpose(1, 2).reshape(-1, side * side, STRIDE**2 * 3)
        tokens, tapped = F.pad(self.patches(patches), (0, 0, 1, 0)) + self.offsets, []
        for number, block in enumerate(self.blocks):
            tokens = block(tokens)
            tapped += [tokens] if number in DeepEncoder.TAPPED_BLOCKS else []
        return DeepEncoder.join(tapped)


def _folded(block: Any) -> nn.Module:
    """timm's transformer block, without its two layer scales."""
    for scale, linear in ((block.ls1, block.attn.proj), (block.ls2, block.mlp.fc2)):
        linear.weight.mul_(scale.gamma[:, None])
        linear.bias.mul_(scale.gamma)
    block.ls1 = block.ls2 = nn.Identity()
    return block
