"""The lite network. A large encoder runs on one key frame of a clip, and every frame attends to its result.

Shapes: B clips of T frames, K key frames, N frames in total, S the input size, and h = S / 16.
"""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from runtime.errors import require

from ..base import LayerRoles, Network
from ..network import FFS, WIDTH, ConvBnRelu, Normalise, resize
from .encoders import STRIDE, DeepEncoder, ShallowEncoder

KEY_FRAME = 1  # The index of the key frame within a clip.
# The saliency logits are multiplied by this, which removes the faint halo that training leaves around objects.
# On held-out photos it lowers the MAE by 14%, and the S-measure by 0.001.
LOGIT_SCALE = 2.0
# The channels of the selector's tokens, the attention's keys and values, and the decoder's last features.
TOKEN, KEY, VALUE, FINE = 128, 64, 96, 16


def upsample(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=False)


class Selector(nn.Module):
    """Decides what is salient in a key frame: the deep encoder's tokens -> attention values (K, h·h, 96)."""

    def __init__(self) -> None:
        super().__init__()
        self.reduce = nn.Linear(DeepEncoder.CHANNELS, TOKEN)
        self.places = nn.Parameter(0.1 * torch.randn(1, TOKEN, 6, 6))  # A learnt position embedding.
        block = require("timm.models.vision_transformer").Block
        blocks = [block(TOKEN, num_heads=2, mlp_ratio=3, qkv_bias=True) for _ in range(2)]
        for layer in blocks:
            layer.attn.fused_attn = False  # On a CPU, plain matrix products train twice as fast.
        self.blocks = nn.Sequential(*blocks)
        self.norm = nn.LayerNorm(TOKEN)
        self.value = nn.Linear(TOKEN, VALUE)

    def positions(self, side: int) -> Tensor:
        """Return the position embedding for h = `side`, as (1, 1 + h·h, 128). It is zero for the class token."""
        return F.pad(resize(self.places, (side, side)).flatten(2), (1, 0)).transpose(1, 2)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.value(self.norm(self.blocks(self.reduce(tokens) + positions)[:, 1:]))


class MemoryRead(nn.Module):
    """The paper's space-time memory attention (ASTM), with the key frame as the memory.

    Each position of a frame attends over the key frame's positions that look like it and lie near it. It reads their
    values, and their keys too, from which the decoder can tell how well the two frames agree.
    """

    def __init__(self) -> None:
        super().__init__()
        channels = ShallowEncoder.CHANNELS[-1]
        self.key = nn.Conv2d(channels, KEY, 1)
        self.log_sharpness = nn.Parameter(torch.tensor(20.0).log())
        self.log_distance_cost = nn.Parameter(torch.tensor(80.0).log())
        self.reduce = ConvBnRelu(VALUE + KEY + channels, VALUE, 1)

    def keys(self, features: Tensor) -> Tensor:
        """(N, 96, h, h) -> (N, h·h, 64), centred and of unit variance."""
        return F.layer_norm(self.key(features).flatten(2).transpose(1, 2), (KEY,))

    def closeness(self, side: int) -> Tensor:
        """Return an attention bias (h·h, h·h) that falls from zero with the squared distance of two positions."""
        steps = torch.arange(side, device=self.log_distance_cost.device) / side
        points = torch.cartesian_prod(steps, steps)
        distances = (points[:, None] - points).square().sum(2).type_as(self.log_distance_cost)
        return -self.log_distance_cost.exp() * distances

    def forward(self, features: Tensor, own: Tensor, keys: Tensor, values: Tensor, closeness: Tensor) -> Tensor:
        """A frame's features and `own` keys, with its key frame's `keys` and `values` -> (N, 96, h, h).

        The axes before the positions broadcast, so the frames of a clip can share one key frame's tensors.
        """
        similarity = own @ (keys * (self.log_sharpness.exp() / KEY)).transpose(-2, -1)
        read = (similarity + closeness).softmax(-1) @ torch.cat([values, keys], -1)
        read = read.reshape(-1, *features.shape[2:], VALUE + KEY).permute(0, 3, 1, 2)
        return self.reduce(torch.cat([read, features], 1))


class Decoded(NamedTuple):
    """The decoder's output at stride 2: features (N, 16, ., .), and logits (N, 4, ., .) for each 2x2 pixels."""

    features: Tensor
    logits: Tensor


class Decoder(nn.Module):
    """Upsamples the memory read from stride 16 to single pixels, with skip connections from the shallow encoder."""

    def __init__(self) -> None:
        super().__init__()
        at_2, at_4, at_8, _ = ShallowEncoder.CHANNELS
        self.split = ConvBnRelu(VALUE, 4 * WIDTH, 1)
        self.fuse = FFS(at_8)
        self.merge8 = ConvBnRelu(2 * WIDTH, 48, 3)
        self.narrow8 = ConvBnRelu(48, 32, 3)
        self.merge4 = nn.Sequential(ConvBnRelu(32 + at_4, 32, 3), nn.Conv2d(32, FINE, 3, padding=1))
        self.detail = nn.Conv2d(at_2, FINE, 1, bias=False)
        self.merge2 = ConvBnRelu(FINE, FINE, 3)
        self.out = nn.Conv2d(FINE, 4, 3, padding=1)

    def coarse(self, read: Tensor, level8: Tensor) -> Tensor:
        """Return the features at stride 8, as (N, 32, 2h, 2h)."""
        high = F.pixel_shuffle(self.split(read), 2)
        return self.narrow8(self.merge8(torch.cat([high, self.fuse(level8, high)], 1)))

    def fine(self, coarse: Tensor, level4: Tensor, level2: Tensor) -> Decoded:
        x = self.merge4(torch.cat([upsample(coarse), level4], 1))
        x = self.merge2(F.relu(upsample(x) + self.detail(level2)))
        return Decoded(x, self.out(x))


class LiteMotionHead(nn.Module):
    """Two frames -> logits (N, 4, S / 2, S / 2) of the pixels that the objects entered or left."""

    def __init__(self) -> None:
        super().__init__()
        self.mix = ConvBnRelu(FINE + 8, FINE, 1)
        self.out = nn.Conv2d(FINE, 4, 3, padding=1)

    def forward(self, first: Decoded, second: Decoded) -> Tensor:
        a, b = first.logits.sigmoid(), second.logits.sigmoid()
        return self.out(self.mix(torch.cat([(first.features - second.features).abs(), (a - b).abs(), a + b], 1)))


def neighbouring_pairs(decoded: Decoded, frames: int) -> tuple[Decoded, Decoded]:
    """Return the first and the second frames of all adjacent pairs, given concatenated clips of `frames` frames."""

    def take(part: slice) -> Decoded:
        return Decoded(*(x.reshape(-1, frames, *x.shape[1:])[:, part].reshape(-1, *x.shape[1:]) for x in decoded))

    return take(slice(0, -1)), take(slice(1, None))


def to_pixels(logits: Tensor) -> Tensor:
    """(N, 4, S / 2, S / 2) -> (N, 1, S, S)."""
    return F.pixel_shuffle(logits, 2)


class Lite(Network):
    """The reference network, which training changes and every engine is checked against."""

    name = "lite"
    backbone = "dinov2-small"
    layer_roles = LayerRoles(
        backbone=r"deep\.|shallow\.",
        feeds_softmax=r"memory\.key\.",
        residual=r"shallow\..*\.pw_proj\.",
        never_int8=r"deep\.patches|selector\.|memory\.key|decoder\.(fuse\.conv_h|out)|motion_head\.",
        group=r"(deep|shallow)\.blocks\.\d+|\w+\.\w+",
        attention=("memory.key", "memory.reduce.conv"),
    )
    motion_head: LiteMotionHead | None
    FORMAT = 1

    def __init__(self, motion: bool = False) -> None:
        super().__init__()
        self.register_buffer("lite_format", torch.tensor(self.FORMAT))  # This key identifies a lite checkpoint.
        # The licence flag is a tensor so that it survives a conversion to any other file format.
        self.register_buffer("lite_non_commercial", torch.tensor(False))
        self.every_frame_is_key = False
        self.normalise = Normalise()
        self.deep = DeepEncoder()
        self.shallow = ShallowEncoder()
        self.selector = Selector()
        self.memory = MemoryRead()
        self.decoder = Decoder()
        self.motion_head = LiteMotionHead() if motion else None
        # These auxiliary heads at strides 16 and 8 are used only in training, for deep supervision.
        self.rough16, self.rough8 = nn.Linear(VALUE, 1), nn.Conv2d(32, 1, 1)

    @property
    def non_commercial(self) -> bool:
        return bool(self.lite_non_commercial)

    @non_commercial.setter
    def non_commercial(self, value: bool) -> None:
        self.get_buffer("lite_non_commercial").fill_(value)

    def decode(self, frames: Tensor, tokens: Tensor, keys: Tensor, key_of: Tensor) -> tuple[Tensor, Tensor, Decoded]:
        """Return the selector's values, the decoder's features at stride 8, and the decoder's output.

        `frames` are normalised. `keys` holds the indices of the key frames among them, and `tokens` their deep
        features. Only the last `len(key_of)` frames are decoded, and the i-th of those reads key frame `key_of[i]`.
        """
        side = frames.shape[-1] // STRIDE
        wanted = slice(len(frames) - len(key_of), None)
        levels = self.shallow(frames)
        values = self.selector(tokens, self.selector.positions(side))
        own = self.memory.keys(levels[-1])
        level2, level4, level8, level16 = (level[wanted] for level in levels)
        read = self.memory(level16, own[wanted], own[keys][key_of], values[key_of], self.memory.closeness(side))
        coarse = self.decoder.coarse(read, level8)
        return values, coarse, self.decoder.fine(coarse, level4, level2)

    def decode_clips(self, clips: Tensor) -> Decoded:
        """uint8 RGB (B, T, S, S, 3) -> the decoder's output for all B·T frames."""
        frames = self.normalise(clips.flatten(0, 1))
        frames_per_key = 1 if self.every_frame_is_key else clips.shape[1]
        indices = torch.arange(len(frames), device=clips.device)
        keys = indices[min(KEY_FRAME, frames_per_key - 1) :: frames_per_key]
        return self.decode(frames, self.deep(frames[keys]), keys, indices // frames_per_key)[2]

    def forward(self, clips: Tensor) -> Tensor:
        return to_pixels(LOGIT_SCALE * self.decode_clips(clips).logits).reshape(clips.shape[:4]).sigmoid()

    def motion(self, clips: Tensor) -> Tensor:
        if self.motion_head is None:
            raise ValueError("This network has no motion head.")
        logits = self.motion_head(*neighbouring_pairs(self.decode_clips(clips), clips.shape[1]))
        return to_pixels(logits).reshape(len(clips), -1, *clips.shape[2:4]).sigmoid()

    def add_motion_head(self) -> None:
        self.motion_head = LiteMotionHead()

    def streamed(self) -> "Lite":
        """A stream has no clips, so each frame is its own key frame. The weights are shared with this network."""
        streamed = copy.copy(self)
        streamed.every_frame_is_key = True
        return streamed
