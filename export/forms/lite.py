"""The deployment form of the lite network."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mamnet.lite.encoders import STRIDE, DeepEncoder
from mamnet.lite.network import FINE, KEY, KEY_FRAME, LOGIT_SCALE, Decoded, Lite, neighbouring_pairs, to_pixels
from mamnet.network import fold_batch_norm
from runtime.clips import CLIP_FRAMES
from runtime.errors import require

from .common import Deployed, RowNormalise


class _LiteForm(Deployed):
    """The layers of the clip form and the stream form, with everything that depends only on the size precomputed."""

    positions: Tensor
    closeness: Tensor

    def __init__(self, network: Lite, size: int, motion: bool) -> None:
        super().__init__()
        net = fold_batch_norm(network)
        self.size, self.side = size, size // STRIDE
        self.normalise = RowNormalise(net.normalise, size)
        self.deep = FoldedDeepEncoder(net.deep, self.side)
        self.shallow, self.selector, self.memory, self.decoder = net.shallow, net.selector, net.memory, net.decoder
        self.motion_head = net.motion_head if motion else None
        self.register_buffer("positions", net.selector.positions(self.side).contiguous(), persistent=False)
        self.register_buffer("closeness", net.memory.closeness(self.side), persistent=False)
        self.requires_grad_(False).eval()

    def decode(self, clips: Tensor, key_frame: int) -> Decoded:
        count, size = clips.shape[1], self.size
        rows = self.normalise.rows(clips)
        values = self.selector(self.deep(rows.reshape(-1, count, size, size * 3)[:, key_frame]), self.positions)
        level2, level4, level8, level16 = self.shallow(self.normalise.as_frames(rows))
        own = self.memory.keys(level16).reshape(-1, count, self.side**2, KEY)
        read = self.memory(level16, own, own[:, key_frame : key_frame + 1], values[:, None], self.closeness)
        return self.decoder.fine(self.decoder.coarse(read, level8), level4, level2)

    def maps(self, logits: list[Tensor], counts: tuple[int, int]) -> tuple[Tensor, ...]:
        """Return the outputs for the saliency logits and any motion logits, which have `counts` maps for each clip."""
        pixels = [to_pixels(x).reshape(-1, n, self.size, self.size) for x, n in zip(logits, counts, strict=False)]
        return self.outputs(pixels)


class LiteClips(_LiteForm):
    """uint8 RGB (B, 4, S, S, 3) -> saliency (B, 4, S, S), optionally motion (B, 3, S, S), and check."""

    def forward(self, clips: Tensor) -> tuple[Tensor, ...]:
        decoded = self.decode(clips, KEY_FRAME)
        motion = [self.motion_head(*neighbouring_pairs(decoded, CLIP_FRAMES))] if self.motion_head else []
        return self.maps([LOGIT_SCALE * decoded.logits, *motion], (CLIP_FRAMES, CLIP_FRAMES - 1))


class LiteStream(_LiteForm):
    """Frame t, with the states of frames t-2 and t-1 -> saliency of frame t-1, check, and the state of frame t.

    Each frame is its own key frame. Its state holds its logits, and also its features if there is a motion head.
    """

    def __init__(self, network: Lite, size: int, motion: bool = False) -> None:
        super().__init__(network, size, motion)
        self.state_shapes = [(1, channels, size // 2, size // 2) for channels in ((FINE, 4) if motion else (4,))]

    def forward(self, frame: Tensor, before: Tensor, current: Tensor) -> tuple[Tensor, ...]:
        new = self.decode(frame, 0)
        own = self.unpack(current)
        motion = [self.motion_head(Decoded(*self.unpack(before)), Decoded(*own))] if self.motion_head else []
        return *self.maps([LOGIT_SCALE * own[-1], *motion], (1, 1)), self.pack(
            new if self.motion_head else [new.logits]
        )


class FoldedDeepEncoder(nn.Module):
    """`DeepEncoder` for one size, with each constant scale and shift folded into an adjacent weight.

    It takes normalised rows of pixels (K, S, S·3) of K key frames. Creating it modifies `deep` in place.
    """

    offsets: Tensor

    def __init__(self, deep: DeepEncoder, side: int) -> None:
        super().__init__()
        vit, self.side = deep.vit, side
        # Shrinking 16 pixels to the ViT's 14 reads no pixel outside those 16, so it folds into the patch embedding.
        shrink = F.interpolate(torch.eye(STRIDE)[None], deep.PATCH, mode="linear", align_corners=False)[0]
        weight = torch.einsum("ocij,yi,xj->oyxc", vit.patch_embed.proj.weight, shrink, shrink).flatten(1)
        self.patches = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        self.patches.weight = nn.Parameter(weight.contiguous())
        positions = require("timm.layers").resample_abs_pos_embed(vit.pos_embed, [side, side])
        biases = torch.cat([vit.cls_token, vit.patch_embed.proj.bias.expand(1, side * side, -1)], 1)
        self.register_buffer("offsets", positions + biases, persistent=False)
        self.blocks = nn.ModuleList(map(_fold_layer_scales, vit.blocks))

    def forward(self, rows: Tensor) -> Tensor:
        side = self.side
        patches = rows.reshape(-1, STRIDE, side, STRIDE * 3).transpose(1, 2).reshape(-1, side * side, STRIDE**2 * 3)
        tokens = F.pad(self.patches(patches), (0, 0, 1, 0)) + self.offsets  # The padding becomes the class token.
        outputs = []
        for number, block in enumerate(self.blocks):
            tokens = block(tokens)
            if number in DeepEncoder.OUTPUT_BLOCKS:
                outputs.append(tokens)
        return DeepEncoder.join(outputs)


def _fold_layer_scales(block: Any) -> nn.Module:
    """Fold the two LayerScale modules of a timm transformer block into the linear layers before them, in place."""
    for scale, linear in ((block.ls1, block.attn.proj), (block.ls2, block.mlp.fc2)):
        linear.weight.mul_(scale.gamma[:, None])
        linear.bias.mul_(scale.gamma)
    block.ls1 = block.ls2 = nn.Identity()
    return block
