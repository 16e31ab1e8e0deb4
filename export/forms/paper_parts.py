"""Parts of the paper's network that give the same result with less work. They take modules with folded BatchNorm."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mamnet.network import WIDTH, DecoderStage, Head, resize
from mamnet.resize_conv import ResizeConv
from runtime.clips import CLIP_FRAMES


def stack_convs(convs: Sequence[nn.Conv2d]) -> nn.Conv2d:
    """Convolutions of one input, as a single convolution."""
    weight = torch.cat([conv.weight for conv in convs])
    outputs, inputs, kernel, _ = weight.shape
    stacked = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, device="meta")
    stacked.weight = nn.Parameter(weight)
    stacked.bias = nn.Parameter(torch.cat([conv.get_parameter("bias") for conv in convs]))
    return stacked


def for_each_frame(x: Tensor) -> Tensor:
    """One tensor a clip -> the same for each of its frames."""
    return x.unsqueeze(1).expand(-1, CLIP_FRAMES, -1, -1, -1).reshape(-1, *x.shape[1:])


class PairedStage(nn.Module):
    """A `DecoderStage` whose two FFS blocks share their small operations, each of which costs a GPU a launch.

    With `one_d` or `one_m`, that chain comes once a clip rather than once a frame, and is computed only once.
    """

    def __init__(self, stage: DecoderStage, one_d: bool = False, one_m: bool = False) -> None:
        super().__init__()
        self.stage, self.one_d, self.one_m = stage, one_d, one_m
        fuses = (stage.fuse_query, stage.fuse_memory)
        self.gain = nn.Linear(2 * WIDTH, 2 * WIDTH, device="meta")
        self.gain.weight = nn.Parameter(torch.block_diag(*(fuse.fc.weight for fuse in fuses)))
        self.gain.bias = nn.Parameter(torch.cat([fuse.fc.bias for fuse in fuses]) + 1)

    def forward(self, d: Tensor, m: Tensor, own: Tensor, around: Tensor) -> tuple[Tensor, Tensor]:
        stage, query, memory = self.stage, self.stage.fuse_query, self.stage.fuse_memory
        h, m = stage.spatial(resize(d, own.shape[2:])), stage.temporal(resize(m, own.shape[2:]))
        h = for_each_frame(h) if self.one_d else h
        memory_gate = for_each_frame(memory.conv_h(m)) if self.one_m else memory.conv_h(m)
        spatial = torch.cat([query.conv_h(h) * query.conv_l(own), memory_gate * memory.conv_l(around)], 1)
        fused = spatial * self.gain(spatial.mean((2, 3)))[:, :, None, None]
        return stage.merge(torch.cat([h, fused], 1)), m


class MixedHead(nn.Module):
    """A `Head` that mixes channels before it resizes. Three levels (N, ., h, h) -> logits (N, S, S)."""

    def __init__(self, head: Head, size: int) -> None:
        super().__init__()
        first, *rest = head.units
        self.taps = nn.ParameterList(
            tap.contiguous().clone() for tap in ResizeConv.taps(first.get_parameter("conv.weight"))
        )
        self.bias = first.get_parameter("conv.bias")
        self.resize_conv = ResizeConv(size)
        self.rest = nn.Sequential(*rest)
        self.out_taps = nn.Parameter(head.out.weight[0].flatten(1).T.contiguous())
        self.out_bias = head.out.get_parameter("bias")

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        x = F.relu(self.resize_conv(maps, list(self.taps), self.bias))
        if self.rest:
            x = self.rest(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        # Kernels pad a single output channel to eight or more. The nine taps as channels waste far less.
        size = self.resize_conv.size
        taps = self.out_taps @ x.reshape(-1, size * size, x.shape[3]).transpose(1, 2)
        # With a zero border and laid out flat, each tap's shifted plane is one contiguous run.
        row, plane = size + 2, (size + 3) * (size + 2)
        taps = F.pad(taps.reshape(-1, 9, size, size), (1, 1, 1, 2)).reshape(-1, 9 * plane)
        starts = (tap * plane + tap // 3 * row + tap % 3 for tap in range(9))
        logits = sum((taps[:, start : start + size * row] for start in starts), self.out_bias)
        return logits.reshape(-1, size, row)[..., :size]
