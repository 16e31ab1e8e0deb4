"""The lite network's deployment forms: the modules that are exported in its place, and compute the same maps faster.

`LiteClips` takes clips of four frames, and `LiteStream` takes one frame at a time. Their output `check` holds the mean
logit of each row of each map, in which the runtime detects overflows.

A key frame is a frame that the deep encoder runs on. In shapes, B is the number of clips, K the number of key frames,
and S the input's width and height. `grid_size` is S / 16, the number of tokens along each axis.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mamnet.lite.encoders import STRIDE, DeepEncoder
from mamnet.lite.network import (
    FINE_CHANNELS,
    KEY_CHANNELS,
    KEY_FRAME,
    LOGIT_SCALE,
    Decoded,
    Lite,
    neighbouring_pairs,
    to_pixels,
)
from mamnet.network import fold_batch_norm
from runtime.clips import CLIP_FRAMES
from runtime.errors import require

from .common import Deployed, RowNormalise


class _LiteForm(Deployed):
    """The layers that both forms use. Every tensor that depends only on the input size is computed in advance."""

    positions: Tensor  # This is the selector's position embedding.
    closeness: Tensor  # This is the attention's bias against distant positions.

    def __init__(self, network: Lite, size: int, motion: bool) -> None:
        super().__init__()
        net = fold_batch_norm(network)
        self.size, self.grid_size = size, size // STRIDE
        self.normalise = RowNormalise(net.normalise, size)
        self.deep = FoldedDeepEncoder(net.deep, self.grid_size)
        self.shallow, self.selector, self.memory, self.decoder = net.shallow, net.selector, net.memory, net.decoder
        self.motion_head = net.motion_head if motion else None
        positions = net.selector.position_embedding(self.grid_size).contiguous()
        self.register_buffer("positions", positions, persistent=False)
        self.register_buffer("closeness", net.memory.distance_bias(self.grid_size), persistent=False)
        self.requires_grad_(False).eval()

    def decode(self, clips: Tensor, key_frame: int) -> Decoded:
        """Run the encoders and the decoder. Each clip's frames attend to its frame at the index `key_frame`."""
        frames_per_clip, size = clips.shape[1], self.size
        rows = self.normalise.rows(clips)
        tokens = self.deep(rows.reshape(-1, frames_per_clip, size, size * 3)[:, key_frame])
        values = self.selector(tokens, self.positions)
        level2, level4, level8, level16 = self.shallow(self.normalise.as_frames(rows))
        keys = self.memory.attention_keys(level16).reshape(-1, frames_per_clip, self.grid_size**2, KEY_CHANNELS)
        read = self.memory(level16, keys, keys[:, key_frame : key_frame + 1], values[:, None], self.closeness)
        return self.decoder.fine(self.decoder.coarse(read, level8), level4, level2)

    def full_size_outputs(self, logits: list[Tensor], counts: tuple[int, int]) -> tuple[Tensor, ...]:
        """Return the maps and `check`, from the saliency logits and any motion logits.

        `counts` holds the number of saliency maps and the number of motion maps in a clip.
        """
        pixels = [to_pixels(x).reshape(-1, n, self.size, self.size) for x, n in zip(logits, counts, strict=False)]
        return self.outputs(pixels)


class LiteClips(_LiteForm):
    """uint8 RGB (B, 4, S, S, 3) -> saliency (B, 4, S, S), optionally motion (B, 3, S, S), and `check`."""

    def forward(self, clips: Tensor) -> tuple[Tensor, ...]:
        decoded = self.decode(clips, KEY_FRAME)
        motion = [self.motion_head(*neighbouring_pairs(decoded, CLIP_FRAMES))] if self.motion_head else []
        return self.full_size_outputs([LOGIT_SCALE * decoded.logits, *motion], (CLIP_FRAMES, CLIP_FRAMES - 1))


class LiteStream(_LiteForm):
    """Takes frame t, and the states of frames t-2 (`before`) and t-1 (`current`).

    It returns the saliency of frame t-1, optionally the motion from t-2 to t-1, `check`, and the state of frame t.
    Every frame is a key frame. A frame's state holds its logits, preceded by its features if there is a motion head.
    """

    def __init__(self, network: Lite, size: int, motion: bool = False) -> None:
        super().__init__(network, size, motion)
        state_channels = (FINE_CHANNELS, 4) if motion else (4,)
        self.state_shapes = [(1, channels, size // 2, size // 2) for channels in state_channels]

    def forward(self, frame: Tensor, before: Tensor, current: Tensor) -> tuple[Tensor, ...]:
        decoded = self.decode(frame, 0)
        last_state = self.unpack(current)
        motion = [self.motion_head(Decoded(*self.unpack(before)), Decoded(*last_state))] if self.motion_head else []
        outputs = self.full_size_outputs([LOGIT_SCALE * last_state[-1], *motion], (1, 1))
        return *outputs, self.pack(decoded if self.motion_head else [decoded.logits])


class FoldedDeepEncoder(nn.Module):
    """`DeepEncoder` for one size, with each constant scale and shift folded into an adjacent weight.

    It takes normalised rows of pixels (K, S, S·3). Creating it modifies `deep` in place.
    """

    offsets: Tensor  # This is the position embedding, plus the class token and the patch embedding's bias.

    def __init__(self, deep: DeepEncoder, grid_size: int) -> None:
        super().__init__()
        vit, self.grid_size = deep.vit, grid_size
        # `DeepEncoder` shrinks each 16x16 pixels to one of the ViT's 14x14 patches. That resize reads no pixel of
        # another patch, so it can be folded into the weights of the patch embedding.
        shrink = F.interpolate(torch.eye(STRIDE)[None], deep.PATCH, mode="linear", align_corners=False)[0]
        weight = torch.einsum("ocij,yi,xj->oyxc", vit.patch_embed.proj.weight, shrink, shrink).flatten(1)
        self.patches = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        self.patches.weight = nn.Parameter(weight.contiguous())
        positions = require("timm.layers").resample_abs_pos_embed(vit.pos_embed, [grid_size, grid_size])
        biases = torch.cat([vit.cls_token, vit.patch_embed.proj.bias.expand(1, grid_size * grid_size, -1)], 1)
        self.register_buffer("offsets", positions + biases, persistent=False)
        self.blocks = nn.ModuleList(map(_fold_layer_scales, vit.blocks))

    def forward(self, rows: Tensor) -> Tensor:
        patches = rows.reshape(-1, STRIDE, self.grid_size, STRIDE * 3).transpose(1, 2)
        patches = patches.reshape(-1, self.grid_size**2, STRIDE**2 * 3)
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
