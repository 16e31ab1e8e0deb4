"""The lite network. A large encoder runs on only one frame of a clip, and every frame attends to its result.

That frame is called the key frame. It has nothing to do with a video codec's key frames, or with attention keys.

In shapes, B is the number of clips, T the frames in a clip, N the frames in total, and K the number of key frames. S is
the input's width and height, and h = S / 16, which the code calls `grid_size`. The attribute names of the modules are
the keys of stored checkpoints, so they cannot be changed.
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
# The saliency logits are multiplied by this, which removes the faint halo that training leaves around objects. On
# held-out photos it improves the mean absolute error by 14%, at a cost of 0.001 in S-measure.
LOGIT_SCALE = 2.0
# These are the channel counts of the selector's tokens, of the attention's keys and values, and of the decoder's finest
# features.
TOKEN_CHANNELS, KEY_CHANNELS, VALUE_CHANNELS, FINE_CHANNELS = 128, 64, 96, 16


def upsample(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=False)


class Selector(nn.Module):
    """A small transformer that selects what is salient in a key frame.

    It turns the deep encoder's tokens into the values (K, h·h, 96) that `MemoryRead` attends to.
    """

    def __init__(self) -> None:
        super().__init__()
        self.reduce = nn.Linear(DeepEncoder.CHANNELS, TOKEN_CHANNELS)
        # `places` is a learnt position embedding on a 6x6 grid, which is resized to fit the input.
        self.places = nn.Parameter(0.1 * torch.randn(1, TOKEN_CHANNELS, 6, 6))
        block = require("timm.models.vision_transformer").Block
        blocks = [block(TOKEN_CHANNELS, num_heads=2, mlp_ratio=3, qkv_bias=True) for _ in range(2)]
        for layer in blocks:
            layer.attn.fused_attn = False  # On a CPU, plain matrix products train twice as fast.
        self.blocks = nn.Sequential(*blocks)
        self.norm = nn.LayerNorm(TOKEN_CHANNELS)
        self.value = nn.Linear(TOKEN_CHANNELS, VALUE_CHANNELS)

    def position_embedding(self, grid_size: int) -> Tensor:
        """Return the position embedding as (1, 1 + h·h, 128). It is zero for the class token, which comes first."""
        return F.pad(resize(self.places, (grid_size, grid_size)).flatten(2), (1, 0)).transpose(1, 2)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.value(self.norm(self.blocks(self.reduce(tokens) + positions)[:, 1:]))


class MemoryRead(nn.Module):
    """The MMN-VSOD paper's space-time memory attention, with the key frame as the memory.

    Each position of a frame attends over the key frame's positions that look like it and lie near it. It reads their
    attention keys as well as their values, so that the decoder can tell how well the two frames agree.
    """

    def __init__(self) -> None:
        super().__init__()
        channels = ShallowEncoder.CHANNELS[-1]
        self.key = nn.Conv2d(channels, KEY_CHANNELS, 1)
        # The sharpness multiplies the keys' similarity, and the cost multiplies the squared distance of two positions.
        self.log_sharpness = nn.Parameter(torch.tensor(20.0).log())
        self.log_distance_cost = nn.Parameter(torch.tensor(80.0).log())
        self.reduce = ConvBnRelu(VALUE_CHANNELS + KEY_CHANNELS + channels, VALUE_CHANNELS, 1)

    def attention_keys(self, features: Tensor) -> Tensor:
        """Project features (N, 96, h, h) to attention keys (N, h·h, 64), each with zero mean and unit variance."""
        return F.layer_norm(self.key(features).flatten(2).transpose(1, 2), (KEY_CHANNELS,))

    def distance_bias(self, grid_size: int) -> Tensor:
        """Return an attention bias (h·h, h·h) that penalises each pair of positions by their squared distance."""
        coordinates = torch.arange(grid_size, device=self.log_distance_cost.device) / grid_size
        points = torch.cartesian_prod(coordinates, coordinates)
        distances = (points[:, None] - points).square().sum(2).type_as(self.log_distance_cost)
        return -self.log_distance_cost.exp() * distances

    def forward(self, features: Tensor, queries: Tensor, keys: Tensor, values: Tensor, distance_bias: Tensor) -> Tensor:
        """Return a frame's features merged with what it reads from its key frame, as (N, 96, h, h).

        `queries` are the frame's `attention_keys`, and `keys` and `values` belong to its key frame. The axes before the
        positions broadcast, so the frames of a clip can share one key frame's tensors.
        """
        similarity = queries @ (keys * (self.log_sharpness.exp() / KEY_CHANNELS)).transpose(-2, -1)
        read = (similarity + distance_bias).softmax(-1) @ torch.cat([values, keys], -1)
        read = read.reshape(-1, *features.shape[2:], VALUE_CHANNELS + KEY_CHANNELS).permute(0, 3, 1, 2)
        return self.reduce(torch.cat([read, features], 1))


class Decoded(NamedTuple):
    """The decoder's output at stride 2: 16 channels of features, and a logit for each pixel of a 2x2 block."""

    features: Tensor
    logits: Tensor


class Decoder(nn.Module):
    """Upsamples the output of `MemoryRead` to full size, with skip connections from the shallow encoder.

    A number in a name is the stride of that layer or feature map.
    """

    def __init__(self) -> None:
        super().__init__()
        channels2, channels4, channels8, _ = ShallowEncoder.CHANNELS
        # `split` computes the features of 2x2 positions at stride 8 from each position at stride 16.
        self.split = ConvBnRelu(VALUE_CHANNELS, 4 * WIDTH, 1)
        self.fuse = FFS(channels8)  # FFS is the paper's feature fusion strategy.
        self.merge8 = ConvBnRelu(2 * WIDTH, 48, 3)
        self.narrow8 = ConvBnRelu(48, 32, 3)
        self.merge4 = nn.Sequential(ConvBnRelu(32 + channels4, 32, 3), nn.Conv2d(32, FINE_CHANNELS, 3, padding=1))
        self.detail = nn.Conv2d(channels2, FINE_CHANNELS, 1, bias=False)
        self.merge2 = ConvBnRelu(FINE_CHANNELS, FINE_CHANNELS, 3)
        self.out = nn.Conv2d(FINE_CHANNELS, 4, 3, padding=1)

    def coarse(self, read: Tensor, level8: Tensor) -> Tensor:
        """Return the features at stride 8, as (N, 32, 2h, 2h)."""
        high_level = F.pixel_shuffle(self.split(read), 2)
        return self.narrow8(self.merge8(torch.cat([high_level, self.fuse(level8, high_level)], 1)))

    def fine(self, coarse: Tensor, level4: Tensor, level2: Tensor) -> Decoded:
        """Upsample the result of `coarse` to stride 2, and compute the logits."""
        x = self.merge4(torch.cat([upsample(coarse), level4], 1))
        x = self.merge2(F.relu(upsample(x) + self.detail(level2)))
        return Decoded(x, self.out(x))


class LiteMotionHead(nn.Module):
    """Computes logits (N, 4, S / 2, S / 2) for the pixels that the objects entered or left between two frames."""

    def __init__(self) -> None:
        super().__init__()
        self.mix = ConvBnRelu(FINE_CHANNELS + 8, FINE_CHANNELS, 1)
        self.out = nn.Conv2d(FINE_CHANNELS, 4, 3, padding=1)

    def forward(self, first: Decoded, second: Decoded) -> Tensor:
        a, b = first.logits.sigmoid(), second.logits.sigmoid()
        return self.out(self.mix(torch.cat([(first.features - second.features).abs(), (a - b).abs(), a + b], 1)))


def neighbouring_pairs(decoded: Decoded, frames: int) -> tuple[Decoded, Decoded]:
    """Return the first and the second frames of all adjacent pairs, given concatenated clips of `frames` frames."""

    def take(part: slice) -> Decoded:
        return Decoded(*(x.reshape(-1, frames, *x.shape[1:])[:, part].reshape(-1, *x.shape[1:]) for x in decoded))

    return take(slice(0, -1)), take(slice(1, None))


def to_pixels(logits: Tensor) -> Tensor:
    """Rearrange the logits of 2x2 blocks (N, 4, S / 2, S / 2) into a full-size map (N, 1, S, S)."""
    return F.pixel_shuffle(logits, 2)


class Lite(Network):
    """The lite network as it is trained, and as exported engines are compared with it."""

    name = "lite"
    backbone = "dinov2-small"
    layer_roles = LayerRoles(
        backbone=r"deep\.|shallow\.",  # These are the two pretrained encoders.
        feeds_softmax=r"memory\.key\.",  # This layer computes the attention keys.
        residual=r"shallow\..*\.pw_proj\.",  # In a MobileNet block, this is the last convolution before the addition.
        # These stay in floating point: the ViT's patch embedding (named so only in the export), the selector, the
        # attention keys, the fusion's spatial gate, the layer that computes the logits, and the motion head.
        never_int8=r"deep\.patches|selector\.|memory\.key|decoder\.(fuse\.conv_h|out)|motion_head\.",
        # A group is one transformer block, one MobileNet stage, or one submodule of the rest.
        group=r"(deep|shallow)\.blocks\.\d+|\w+\.\w+",
        attention=("memory.key", "memory.reduce.conv"),  # The attention lies between these two layers.
    )
    motion_head: LiteMotionHead | None
    FORMAT = 1  # This is the version of lite's checkpoints.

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
        # `rough16` and `rough8` predict low-resolution saliency logits at strides 16 and 8. Only training uses them,
        # for auxiliary losses (deep supervision).
        self.rough16, self.rough8 = nn.Linear(VALUE_CHANNELS, 1), nn.Conv2d(32, 1, 1)

    @property
    def non_commercial(self) -> bool:
        return bool(self.lite_non_commercial)

    @non_commercial.setter
    def non_commercial(self, value: bool) -> None:
        self.get_buffer("lite_non_commercial").fill_(value)

    def decode(
        self, frames: Tensor, tokens: Tensor, key_frames: Tensor, key_frame_of: Tensor
    ) -> tuple[Tensor, Tensor, Decoded]:
        """Return the selector's values, the decoder's features at stride 8, and the decoder's output.

        `frames` are normalised. `key_frames` holds the indices of the key frames among them, and `tokens` holds the
        deep encoder's output for the key frames. Only the last `len(key_frame_of)` frames are decoded. The i-th decoded
        frame attends to the frame `key_frames[key_frame_of[i]]`.
        """
        grid_size = frames.shape[-1] // STRIDE
        wanted = slice(len(frames) - len(key_frame_of), None)
        levels = self.shallow(frames)
        values = self.selector(tokens, self.selector.position_embedding(grid_size))
        keys = self.memory.attention_keys(levels[-1])
        level2, level4, level8, level16 = (level[wanted] for level in levels)
        queries, memory_keys, memory_values = keys[wanted], keys[key_frames][key_frame_of], values[key_frame_of]
        read = self.memory(level16, queries, memory_keys, memory_values, self.memory.distance_bias(grid_size))
        coarse = self.decoder.coarse(read, level8)
        return values, coarse, self.decoder.fine(coarse, level4, level2)

    def decode_clips(self, clips: Tensor) -> Decoded:
        """uint8 RGB (B, T, S, S, 3) -> the decoder's output for all B·T frames."""
        frames = self.normalise(clips.flatten(0, 1))
        frames_per_key = 1 if self.every_frame_is_key else clips.shape[1]
        indices = torch.arange(len(frames), device=clips.device)
        key_frames = indices[min(KEY_FRAME, frames_per_key - 1) :: frames_per_key]
        return self.decode(frames, self.deep(frames[key_frames]), key_frames, indices // frames_per_key)[2]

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
        """Return a variant in which every frame is a key frame, as in an engine that takes one frame at a time.

        The variant shares its weights with this network.
        """
        streamed = copy.copy(self)
        streamed.every_frame_is_key = True
        return streamed
