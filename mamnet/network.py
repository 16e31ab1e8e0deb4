"""MMN-VSOD, from "Motion-aware Memory Network for Fast Video Salient Object Detection" (IEEE TIP 2024).

In shapes, B is the number of clips, T the frames in a clip, N the frames in total, and S the input's width and height.
C, h and w are a feature map's channels, height and width.

Feature names follow the paper. res2..res5 are the ResNet's outputs at strides 4..32, and r2..r5 are those outputs
reduced to 64 channels. D1, D2 and D3 are the decoder's outputs at strides 16, 8 and 4, together called the pyramid.
"""

import copy
from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, TypeVar

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

from .base import LayerRoles, Network

WIDTH = 64  # The number of channels throughout the decoder.
KEY_CHANNELS, VALUE_CHANNELS = 64, 128  # These belong to the attention's keys and values.
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

AnyModule = TypeVar("AnyModule", bound=nn.Module)


def resize(x: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(x, size=tuple(size), mode="bilinear", align_corners=False)


def neighbours(frames: int) -> tuple[list[int], list[int]]:
    """Return the index of each frame's previous and next frame. At a clip's ends, a frame is its own neighbour."""
    return [max(t - 1, 0) for t in range(frames)], [min(t + 1, frames - 1) for t in range(frames)]


def fold_batch_norm(module: AnyModule) -> AnyModule:
    """Return a copy for inference in which each BatchNorm is folded into its convolution.

    This relies on each BatchNorm being declared directly after its convolution, as in torchvision, timm and our code.
    """
    folded = copy.deepcopy(module).eval()
    for parent in list(folded.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d | nn.SyncBatchNorm):
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                # timm's BatchNorm layers also contain the activation function, which must not be removed.
                setattr(parent, norm_name, getattr(norm, "act", nn.Identity()))
    return folded.requires_grad_(False)


class ConvBnRelu(nn.Sequential):
    """A convolution that keeps the size, followed by BatchNorm and ReLU."""

    conv: nn.Conv2d
    bn: nn.Module

    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
        super().__init__(OrderedDict(conv=conv, bn=nn.BatchNorm2d(outputs), relu=nn.ReLU(inplace=True)))


class Normalise(nn.Module):
    """Normalises uint8 RGB (N, S, S, 3) to float (N, 3, S, S), with ImageNet's mean and standard deviation."""

    gain: Tensor
    offset: Tensor

    def __init__(self) -> None:
        super().__init__()
        mean, std = (torch.tensor(values, device="cpu").view(3, 1, 1) for values in (IMAGENET_MEAN, IMAGENET_STD))
        self.register_buffer("gain", 1 / (255 * std), persistent=False)
        self.register_buffer("offset", -mean / std, persistent=False)

    def forward(self, frames: Tensor) -> Tensor:
        return frames.type_as(self.gain).permute(0, 3, 1, 2) * self.gain + self.offset


class ResNet(nn.Module):
    """torchvision's ResNet without its classifier: uint8 RGB (N, S, S, 3) -> res2..res5, at strides 4..32."""

    def __init__(self, name: str) -> None:
        super().__init__()
        net = torchvision.models.get_model(name)
        self.normalise = Normalise()
        self.conv1, self.bn1, self.maxpool = net.conv1, net.bn1, net.maxpool
        self.layer1, self.layer2, self.layer3, self.layer4 = net.layer1, net.layer2, net.layer3, net.layer4
        self.channels = [net.fc.in_features // divisor for divisor in (8, 4, 2, 1)]

    def shallow(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Run the first half of the ResNet, and return res2 and res3."""
        res2 = self.layer1(self.maxpool(F.relu(self.bn1(self.conv1(self.normalise(frames))))))
        return res2, self.layer2(res2)

    def deep(self, res3: Tensor) -> tuple[Tensor, Tensor]:
        """Run the second half of the ResNet, and return res4 and res5."""
        res4 = self.layer3(res3)
        return res4, self.layer4(res4)

    def forward(self, frames: Tensor) -> tuple[Tensor, ...]:
        res2, res3 = self.shallow(frames)
        return res2, res3, *self.deep(res3)


class Encoder(nn.Module):
    """The ResNet, and a reduction of each of its four levels to 64 channels."""

    def __init__(self, backbone: str) -> None:
        super().__init__()
        self.resnet = ResNet(backbone)
        self.reduce = nn.ModuleList(ConvBnRelu(channels, WIDTH, 1) for channels in self.resnet.channels)

    def forward(self, frames: Tensor) -> tuple[list[Tensor], Tensor]:
        """uint8 RGB (N, S, S, 3) -> r2..r5 and the unreduced res5."""
        levels = self.resnet(frames)
        return [reduce(level) for reduce, level in zip(self.reduce, levels, strict=True)], levels[-1]


class KeyValue(nn.Module):
    """Projects res5 (N, C, h, w) to the attention's keys and values, concatenated as (N, 64 + 128, h, w)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.key = nn.Conv2d(channels, KEY_CHANNELS, 3, padding=1)
        self.value = nn.Conv2d(channels, VALUE_CHANNELS, 3, padding=1)

    def forward(self, res5: Tensor) -> Tensor:
        return torch.cat([self.key(res5), self.value(res5)], 1)


class ASTM(nn.Module):
    """Adjacent space-time memory: each position of a frame attends over every position of its two neighbours."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.query = KeyValue(channels)
        self.memory = KeyValue(channels)
        self.reduce = ConvBnRelu(2 * VALUE_CHANNELS, WIDTH, 1)

    def forward(self, query: Tensor, previous_memory: Tensor, next_memory: Tensor) -> Tensor:
        """Return what a frame reads from its neighbours, as (N, 64, h, w).

        `query` is the output of `self.query` for the frame, and the other two are the outputs of `self.memory` for its
        neighbours. Each is (N, 192, h, w).
        """
        query_key, query_value = query.split([KEY_CHANNELS, VALUE_CHANNELS], 1)
        memory = torch.cat([previous_memory.flatten(2), next_memory.flatten(2)], 2)
        key, value = memory.split([KEY_CHANNELS, VALUE_CHANNELS], 1)
        attention = (query_key.flatten(2).transpose(1, 2) @ key / KEY_CHANNELS**0.5).softmax(2)
        read = (attention @ value.transpose(1, 2)).transpose(1, 2).reshape(query_value.shape)
        return self.reduce(torch.cat([read, query_value], 1))


class FFS(nn.Module):
    """Feature fusion strategy: high-level features gate low-level ones by position, then by channel."""

    def __init__(self, low_channels: int) -> None:
        super().__init__()
        self.conv_h = nn.Conv2d(WIDTH, 1, 1)  # The authors' suffixes h and l stand for high-level and low-level.
        self.conv_l = nn.Conv2d(low_channels, WIDTH, 3, padding=1)
        self.fc = nn.Linear(WIDTH, WIDTH)

    def forward(self, low: Tensor, high: Tensor) -> Tensor:
        """Fuse low-level features (N, C, h, w) with high-level features (N, 64, h, w), into (N, 64, h, w)."""
        gated = self.conv_h(high) * self.conv_l(low)
        return gated * (1 + self.fc(gated.mean((2, 3))))[:, :, None, None]


class DecoderStage(nn.Module):
    """Doubles the resolution of the decoder's two branches, and fuses the encoder's features into them.

    The spatial branch starts from the frame's r5, and `fuse_query` fuses it with the frame's features. The temporal
    branch starts from the ASTM's output, and `fuse_memory` fuses it with the features of the frame's neighbours.
    """

    def __init__(self) -> None:
        super().__init__()
        self.spatial = ConvBnRelu(WIDTH, WIDTH, 3)
        self.temporal = ConvBnRelu(WIDTH, WIDTH, 3)
        self.fuse_query = FFS(WIDTH)
        self.fuse_memory = FFS(2 * WIDTH)
        self.merge = ConvBnRelu(3 * WIDTH, WIDTH, 3)

    def forward(
        self, spatial: Tensor, temporal: Tensor, level: Tensor, previous_level: Tensor, next_level: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return both branches at the size of `level`, which is the frame's r4, r3 or r2."""
        neighbour_levels = torch.cat([previous_level, next_level], 1)
        spatial = self.spatial(resize(spatial, level.shape[2:]))
        temporal = self.temporal(resize(temporal, level.shape[2:]))
        fused = [self.fuse_query(level, spatial), self.fuse_memory(neighbour_levels, temporal)]
        return self.merge(torch.cat([spatial, *fused], 1)), temporal


class Features(NamedTuple):
    """What a frame's neighbours read from it: its r2, r3 and r4, and its keys and values (N, 192, h, w) in the ASTM."""

    levels: Sequence[Tensor]
    memory: Tensor

    def take(self, frames: Tensor) -> "Features":
        """Return the features of the frames at these indices."""
        return Features([level[frames] for level in self.levels], self.memory[frames])


class Head(nn.Module):
    """Resizes the decoder's outputs to the input size, concatenates them, and convolves them to logits (N, 1, S, S)."""

    def __init__(self, *channels: int) -> None:
        super().__init__()
        self.units = nn.ModuleList(ConvBnRelu(inputs, outputs, 3) for inputs, outputs in pairwise(channels))
        self.out = nn.Conv2d(channels[-1], 1, 3, padding=1)

    def forward(self, maps: Sequence[Tensor], size: Sequence[int]) -> Tensor:
        x = torch.cat([resize(level, size) for level in maps], 1)
        for unit in self.units:
            x = unit(x)
        return self.out(x)


class SaliencyHead(Head):
    """Computes a frame's saliency logits from its D3, D2 and D1."""

    def __init__(self) -> None:
        super().__init__(3 * WIDTH, 32)


class MotionHead(Head):
    """Computes the motion logits between two frames, from the D3, D2 and D1 of the first and then of the second."""

    def __init__(self) -> None:
        super().__init__(6 * WIDTH, 128, 32)


class MMN(Network):
    """The paper's network as it is trained, and as exported engines are compared with it.

    It decodes one frame at a time, as the authors' code does.
    """

    name = "paper"
    layer_roles = LayerRoles(
        backbone=r"encoder\.resnet\.",
        # These compute the attention's keys and values.
        feeds_softmax=r"astm\.(query|memory)\.",
        # Of a ResNet block's convolutions, the last one is followed by the residual addition.
        residual=r"encoder\.resnet\.layer\d\.\d+\.conv",
        # conv_h has one output channel, so INT8 would save little time, and its errors would scale whole feature maps.
        # The convolutions named border, which compute only the image's outermost pixels, are cheap too.
        never_int8=r".*\.(conv_h|border)$",
        cpu_only_int8=r"astm\.|decoder\.|\w+_head\.",
        # A group is up to ten blocks of one ResNet stage, or one module outside the ResNet.
        group=r"encoder\.resnet\.layer\d\.(\d(?=\d))?|\w+(\.\w+)?",
        attention=("key_value", "astm.reduce.conv"),
    )
    motion_head: MotionHead | None

    def __init__(self, backbone: str = "resnet101", motion: bool = False) -> None:
        super().__init__()
        self.backbone = backbone
        self.encoder = Encoder(backbone)
        self.astm = ASTM(self.encoder.resnet.channels[-1])
        self.decoder = nn.ModuleList(DecoderStage() for _ in range(3))
        self.saliency_head = SaliencyHead()
        self.motion_head = MotionHead() if motion else None

    def decode(self, levels: Sequence[Tensor], query: Tensor, previous: Features, following: Features) -> list[Tensor]:
        """Return a frame's D3, D2 and D1, from its r2..r5 (`levels`), its ASTM query and its neighbours' features.

        If the finest levels are left out of the arguments, decoding stops at the finest level that is passed.
        """
        spatial, temporal = levels[-1], self.astm(query, previous.memory, following.memory)
        pyramid: list[Tensor] = []
        skips = list(zip(levels[:-1], previous.levels, following.levels, strict=True))
        for stage, skip in zip(self.decoder, reversed(skips), strict=False):
            spatial, temporal = stage(spatial, temporal, *skip)
            pyramid.insert(0, spatial)
        return pyramid

    def pyramids(self, clips: Tensor) -> list[list[Tensor]]:
        """Return D3, D2 and D1 for each of the T frames of uint8 RGB clips (B, T, S, S, 3)."""
        frames = clips.shape[1]
        reduced, res5 = self.encoder(clips.flatten(0, 1))
        # Each item is one frame's (r2, r3, r4, r5, res5).
        by_frame = list(zip(*(x.unflatten(0, (-1, frames)).unbind(1) for x in (*reduced, res5)), strict=True))

        def features_at(t: int) -> Features:
            return Features(by_frame[t][:3], self.astm.memory(by_frame[t][4]))

        return [
            self.decode(levels[:4], self.astm.query(levels[4]), features_at(previous), features_at(following))
            for levels, previous, following in zip(by_frame, *neighbours(frames), strict=True)
        ]

    def forward(self, clips: Tensor) -> Tensor:
        """uint8 RGB (B, T, S, S, 3) -> saliency (B, T, S, S) in [0, 1]."""
        return torch.cat([self.saliency_head(maps, clips.shape[2:4]) for maps in self.pyramids(clips)], 1).sigmoid()

    def motion(self, clips: Tensor) -> Tensor:
        if self.motion_head is None:
            raise ValueError("This network has no motion head.")
        pairs = pairwise(self.pyramids(clips))
        return torch.cat([self.motion_head(first + second, clips.shape[2:4]) for first, second in pairs], 1).sigmoid()

    def add_motion_head(self) -> None:
        self.motion_head = MotionHead()
