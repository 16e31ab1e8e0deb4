"""Parts of the paper's network that give the same result with less work. They take modules with folded BatchNorm."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mamnet.network import WIDTH, DecoderStage, Head, resize
from mamnet.resize_conv import BLOCK, ResizeConv, framed, from_each_edge, kernels_of
from runtime.clips import CLIP_FRAMES


def convolution(weight: Tensor, bias: Tensor, padding: tuple[int, int] = (0, 0), groups: int = 1) -> nn.Conv2d:
    outputs, inputs, height, width = weight.shape
    conv = nn.Conv2d(inputs * groups, outputs, (height, width), padding=padding, groups=groups, device="meta")
    conv.weight, conv.bias = nn.Parameter(weight.contiguous()), nn.Parameter(bias)
    return conv


def stack_convs(convs: Sequence[nn.Conv2d]) -> nn.Conv2d:
    """3x3 convolutions of one input, as a single convolution."""
    weight, bias = (torch.cat([conv.get_parameter(name) for conv in convs]) for name in ("weight", "bias"))
    return convolution(weight, bias, padding=(1, 1))


def for_each_frame(x: Tensor) -> Tensor:
    """One tensor a clip -> the same for each of its frames."""
    return x.unsqueeze(1).expand(-1, CLIP_FRAMES, -1, -1, -1).reshape(-1, *x.shape[1:])


class PairedStage(nn.Module):
    """A `DecoderStage` whose two FFS blocks share their small operations, each of which costs a GPU a launch.

    With `d_per_clip` or `m_per_clip`, that chain comes once a clip rather than once a frame, and is computed once.
    """

    def __init__(self, stage: DecoderStage, d_per_clip: bool = False, m_per_clip: bool = False) -> None:
        super().__init__()
        self.stage, self.d_per_clip, self.m_per_clip = stage, d_per_clip, m_per_clip
        fuses = (stage.fuse_query, stage.fuse_memory)
        self.gain = nn.Linear(2 * WIDTH, 2 * WIDTH, device="meta")
        self.gain.weight = nn.Parameter(torch.block_diag(*(fuse.fc.weight for fuse in fuses)))
        self.gain.bias = nn.Parameter(torch.cat([fuse.fc.bias for fuse in fuses]) + 1)

    def forward(self, d: Tensor, m: Tensor, own: Tensor, before: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
        # Joined with the channels last, as they are stored. OpenVINO would otherwise reorder them twice.
        around = torch.cat([before.permute(0, 2, 3, 1), after.permute(0, 2, 3, 1)], 3).permute(0, 3, 1, 2)
        stage, query, memory = self.stage, self.stage.fuse_query, self.stage.fuse_memory
        h, m = stage.spatial(resize(d, own.shape[2:])), stage.temporal(resize(m, own.shape[2:]))
        h = for_each_frame(h) if self.d_per_clip else h
        memory_gate = for_each_frame(memory.conv_h(m)) if self.m_per_clip else memory.conv_h(m)
        spatial = torch.cat([query.conv_h(h) * query.conv_l(own), memory_gate * memory.conv_l(around)], 1)
        fused = spatial * self.gain(spatial.mean((2, 3)))[:, :, None, None]
        return stage.merge(torch.cat([h, fused], 1)), m


class MixedHead(nn.Module):
    """A `Head` that mixes channels before it resizes. Three levels (N, ., h, h) -> logits (N, 1, S, S)."""

    def __init__(self, head: Head, size: int) -> None:
        super().__init__()
        first, *rest = head.units
        self.resize_conv = ResizeConv(size)
        kernels = kernels_of(first.get_parameter("conv.weight"), first.get_parameter("conv.bias"))
        self.first = nn.ParameterDict({name: kernel.contiguous() for name, kernel in kernels.items()})
        self.rest = nn.Sequential(*rest, head.out) if rest else None
        self.out = None if rest else _BlockOutput(head.out)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        kernels = dict(self.first.items())
        if self.rest:
            return self.rest(F.relu(self.resize_conv(maps, kernels)))
        assert self.out
        return self.out(F.relu(self.resize_conv.blocks(maps, kernels)), F.relu(self.resize_conv.border(maps, kernels)))


class _BlockOutput(nn.Module):
    """A 3x3 convolution to one channel that reads `ResizeConv`'s blocks and border as they are, with no copy."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        weight, bias = conv.weight, conv.get_parameter("bias")
        # Each 4x4 pixels of the output lie amid 2x2 blocks, and begin at pixel 2.
        placed = torch.cat([F.pad(weight, (2 + x, 3 - x, 2 + y, 3 - y)) for y in range(BLOCK) for x in range(BLOCK)])
        self.blocks = convolution(F.pixel_unshuffle(placed, BLOCK), bias.repeat(BLOCK**2))
        # The outermost line lacks the row of taps that falls outside the picture.
        lines = [taps for turned in from_each_edge(weight) for taps in (F.pad(turned, (0, 0, -1, 1)), turned)]
        by_line = torch.cat(lines).transpose(1, 2).flatten(1, 2)[:, :, None]
        self.border = convolution(by_line, bias.repeat(len(lines)), padding=(0, 1), groups=4)

    def forward(self, blocks: Tensor, border: Tensor) -> Tensor:
        lines = self.border(border).reshape(-1, 4, 2, 1, border.shape[3])
        return framed(F.pixel_shuffle(self.blocks(blocks), BLOCK), lines)
