"""MMN-VSOD, from "Motion-aware Memory Network for Fast Video Salient Object Detection" (IEEE TIP 2024).

Shapes: B clips of T frames, N frames in total, S the input size.
Feature names follow the paper: res2..res5 are the ResNet's outputs at strides 4..32, r2..r5 are the same reduced to
64 channels, and D1, D2, D3 are the decoder's outputs at strides 16, 8, 4.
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
KEY, VALUE = 64, 128  # The numbers of channels of the attention's keys and values.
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
                # timm's BatchNorm layers contain the activation, which must stay.
                setattr(parent, norm_name, getattr(norm, "act", nn.Identity()))
    return folded.requires_grad_(False)


class ConvBnRelu(nn.Sequential):
    """Convolution, BatchNorm, ReLU."""

    conv: nn.Conv2d
    bn: nn.Module

    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
        super().__init__(OrderedDict(conv=conv, bn=nn.BatchNorm2d(outputs), relu=nn.ReLU(inplace=True)))


class Normalise(nn.Module):
    """uint8 RGB (N, S, S, 3) -> float (N, 3, S, S) with ImageNet's statistics."""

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
        res2 = self.layer1(self.maxpool(F.relu(self.bn1(self.conv1(self.normalise(frames))))))
        return res2, self.layer2(res2)

    def deep(self, res3: Tensor) -> tuple[Tensor, Tensor]:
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
    """res5 (N, C, h, w) -> keys and values, stacked as (N, 64 + 128, h, w)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.key = nn.Conv2d(channels, KEY, 3, padding=1)
        self.value = nn.Conv2d(channels, VALUE, 3, padding=1)

    def forward(self, res5: Tensor) -> Tensor:
        return torch.cat([self.key(res5), self.value(res5)], 1)


class ASTM(nn.Module):
    """Adjacent space-time memory: each position of a frame attends over every position of its two neighbours."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.query = KeyValue(channels)
        self.memory = KeyValue(channels)
        self.reduce = ConvBnRelu(2 * VALUE, WIDTH, 1)

    def forward(self, query: Tensor, before: Tensor, after: Tensor) -> Tensor:
        """A frame's query, and the memory of its previous and next frame, (N, 192, h, w) each -> (N, 64, h, w)."""
        query_key, query_value = query.split([KEY, VALUE], 1)
        key, value = torch.cat([before.flatten(2), after.flatten(2)], 2).split([KEY, VALUE], 1)
        attention = (query_key.flatten(2).transpose(1, 2) @ key / KEY**0.5).softmax(2)
        read = (attention @ value.transpose(1, 2)).transpose(1, 2).reshape(query_value.shape)
        return self.reduce(torch.cat([read, query_value], 1))


class FFS(nn.Module):
    """Feature fusion strategy: high-level features gate low-level ones by position, then by channel."""

    def __init__(self, low_channels: int) -> None:
        super().__init__()
        self.conv_h = nn.Conv2d(WIDTH, 1, 1)
        self.conv_l = nn.Conv2d(low_channels, WIDTH, 3, padding=1)
        self.fc = nn.Linear(WIDTH, WIDTH)

    def forward(self, low: Tensor, high: Tensor) -> Tensor:
        """(N, C, h, w) and (N, 64, h, w) -> (N, 64, h, w)."""
        spatial = self.conv_h(high) * self.conv_l(low)
        return spatial * (1 + self.fc(spatial.mean((2, 3))))[:, :, None, None]


class DecoderStage(nn.Module):
    """Doubles the resolution of the spatial branch `d` and of the temporal (memory) branch `m`."""

    def __init__(self) -> None:
        super().__init__()
        self.spatial = ConvBnRelu(WIDTH, WIDTH, 3)
        self.temporal = ConvBnRelu(WIDTH, WIDTH, 3)
        self.fuse_query = FFS(WIDTH)
        self.fuse_memory = FFS(2 * WIDTH)
        self.merge = ConvBnRelu(3 * WIDTH, WIDTH, 3)

    def forward(self, d: Tensor, m: Tensor, own: Tensor, before: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
        """`own` is the frame's r_n (N, 64, h, w), and `before` and `after` are its neighbours'."""
        around = torch.cat([before, after], 1)
        h = self.spatial(resize(d, own.shape[2:]))
        m = self.temporal(resize(m, own.shape[2:]))
        return self.merge(torch.cat([h, self.fuse_query(own, h), self.fuse_memory(around, m)], 1)), m


class Features(NamedTuple):
    """The features that a frame's neighbours read: r2, r3, r4 (N, 64, ., .) and the ASTM's memory (N, 192, h, w)."""

    levels: Sequence[Tensor]
    memory: Tensor

    def take(self, frames: Tensor) -> "Features":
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
    """Takes one frame's D3, D2, D1."""

    def __init__(self) -> None:
        super().__init__(3 * WIDTH, 32)


class MotionHead(Head):
    """Takes a frame's D3, D2, D1, then those of the next frame."""

    def __init__(self) -> None:
        super().__init__(6 * WIDTH, 128, 32)


class MMN(Network):
    """The reference network. It decodes frame by frame, as the authors do."""

    name = "paper"
    layer_roles = LayerRoles(
        backbone=r"encoder\.resnet\.",
        feeds_softmax=r"astm\.(query|memory)\.",
        residual=r"encoder\.resnet\.layer\d\.\d+\.conv",
        # conv_h has one output channel, so it is cheap, and its errors would scale whole feature maps.
        # The convolutions that compute only the image's border are cheap too.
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

    def decode(self, own: Sequence[Tensor], query: Tensor, before: Features, after: Features) -> list[Tensor]:
        """A frame's r2..r5 and query, with its neighbours' features -> D3, D2, D1, at strides 4, 8, 16.

        If the finest levels are left out of the arguments, decoding stops at the finest level that is given.
        """
        d, m = own[-1], self.astm(query, before.memory, after.memory)
        pyramid: list[Tensor] = []
        levels = list(zip(own[:-1], before.levels, after.levels, strict=True))
        for stage, level in zip(self.decoder, reversed(levels), strict=False):
            d, m = stage(d, m, *level)
            pyramid.insert(0, d)
        return pyramid

    def pyramids(self, clips: Tensor) -> list[list[Tensor]]:
        """uint8 RGB (B, T, S, S, 3) -> each frame's D3, D2, D1."""
        frames = clips.shape[1]
        reduced, res5 = self.encoder(clips.flatten(0, 1))
        by_frame = list(zip(*(x.unflatten(0, (-1, frames)).unbind(1) for x in (*reduced, res5)), strict=True))

        def features_of(t: int) -> Features:
            return Features(by_frame[t][:3], self.astm.memory(by_frame[t][4]))

        return [
            self.decode(own[:4], self.astm.query(own[4]), features_of(before), features_of(after))
            for own, before, after in zip(by_frame, *neighbours(frames), strict=True)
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
