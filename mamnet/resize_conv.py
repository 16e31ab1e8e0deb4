"""The heads' first layer, without the full-size tensor that it reads.

Bilinear resizing and a 3x3 convolution are both linear, so channels can be mixed first, at a quarter of the size:

1. The three levels are brought to one grid, with a cell for each 4x4 pixels. D3's samples lie in the cells' centres.
   Resized, D2 and D1 are bilinear between the cells' corners, so their values there say everything about them.
2. A 1x1 convolution mixes the channels once for each tap, and for centres and corners apart. Two pairs of those land
   on the same pixels and are joined, which leaves 16 planes an output. With 18, INT8 has no fast kernel on AVX2.
3. A grouped convolution with fixed weights resizes those planes, shifts each by its tap, and adds them up. It gives
   the 16 pixels of a block as 16 channels.

That knows nothing of the zeros around the picture. So the outermost lines are computed apart, from the levels' edges.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .network import WIDTH, resize

STRIDES = (4, 8, 16)
BLOCK = 4
BORDER = 3  # Lines that are computed along each edge. A further 3x3 convolution gets its outermost two from them.

# The level behind each part of the grid's channels. The last is D3 again, moved right by one cell.
_SOURCES = [0, 1, 2, 0]
# Of (centres or corners, row of the tap, column of the tap). The two that are left out are joined to others.
_PLANES = [plane for plane in range(18) if plane not in (6, 8)]

Kernels = Mapping[str, Tensor]


class ResizeConv(nn.Module):
    """`conv3x3(cat([resize(D3), resize(D2), resize(D1)]))` at S x S. Its methods take the three levels (N, ., h, h)."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.grids = nn.ModuleList([*(_Grid(size, stride) for stride in STRIDES), _Grid(size, BLOCK, right=1)])
        self.edges = nn.ModuleList(_Edges(size, stride) for stride in STRIDES)

    def forward(self, maps: Sequence[Tensor], kernels: Kernels) -> Tensor:
        """(N, C, S, S)."""
        inner = F.pixel_shuffle(self.blocks(maps, kernels), BLOCK)[..., 2:, 2:]
        return framed(inner, self.border(maps, kernels).reshape(-1, 4, BORDER, inner.shape[1], self.size)[:, :, :1])

    def blocks(self, maps: Sequence[Tensor], kernels: Kernels) -> Tensor:
        """(N, C * 16, S / 4, S / 4). The blocks begin at pixel -1, and are right from pixel 1 on."""
        levels = [level.permute(0, 2, 3, 1) for level in maps]
        cells = torch.cat([grid(levels[level]) for grid, level in zip(self.grids, _SOURCES, strict=True)], 3)
        planes = F.conv2d(cells.permute(0, 3, 1, 2), kernels["mix"])
        spread = kernels["spread"]
        return F.conv2d(planes, spread, kernels.get("spread_bias"), groups=len(spread) // BLOCK**2)

    def border(self, maps: Sequence[Tensor], kernels: Kernels) -> Tensor:
        """(N, 4 * 3 * C, 1, S): the outermost three lines at the top, bottom, left and right, from the outside in."""
        lines = torch.cat([edges(level) for edges, level in zip(self.edges, maps, strict=True)], 1)
        by_edge = lines.permute(0, 2, 3, 1).reshape(-1, 1, self.size, 4 * lines.shape[1]).permute(0, 3, 1, 2)
        return F.conv2d(by_edge, kernels["border"], kernels.get("border_bias"), padding=(0, 1), groups=4)


def kernels_of(weight: Tensor, bias: Tensor | None = None) -> dict[str, Tensor]:
    """For `ResizeConv`, from the convolution's weight (C, frames * 3 * 64, 3, 3). Gradients flow back to that."""
    by_level = weight.unflatten(1, (-1, len(STRIDES), WIDTH)).transpose(1, 2).flatten(2, 3)  # (C, level, input, 3, 3)
    mix = torch.einsum("psyx,csiyx->cpsi", _taps_of_planes().to(weight), by_level[:, _SOURCES])
    border = [
        torch.cat([torch.einsum("dry,ciyx->rcdix", _inwards(stride).to(weight), turned).flatten(2, 3).flatten(0, 1)
                   for turned in from_each_edge(level)])
        for stride, level in zip(STRIDES, by_level.unbind(1), strict=True)
    ]  # fmt: skip
    kernels = {
        "mix": mix.flatten(2).flatten(0, 1)[..., None, None],
        "spread": _spread().to(weight).repeat(len(weight), 1, 1, 1),
        "border": torch.cat(border, 1)[:, :, None],
    }
    if bias is not None:
        kernels |= {"spread_bias": bias.repeat_interleave(BLOCK**2), "border_bias": bias.repeat(4 * BORDER)}
    return kernels


def from_each_edge(weight: Tensor) -> list[Tensor]:
    """A weight (., ., 3, 3), turned so that its rows run inwards from the top, the bottom, the left and the right."""
    across = weight.transpose(2, 3)
    return [weight, weight.flip(2), across, across.flip(2)]


def framed(inner: Tensor, border: Tensor) -> Tensor:
    """(N, C, h, h) with lines (N, edge, depth, C, S) around it -> (N, C, S, S). The lines run from the outside in."""
    depth = border.shape[2]
    top, bottom, left, right = ([border[:, edge, line, :, None] for line in range(depth)] for edge in range(4))
    left, right = ([line[..., depth:-depth].transpose(2, 3) for line in lines] for lines in (left, right))
    return torch.cat([*top, torch.cat([*left, inner, *right[::-1]], 3), *bottom[::-1]], 2)


def _taps_of_planes() -> Tensor:
    """(16, source, 3, 3): 1 where a plane holds that tap of that source."""
    taps = torch.zeros(2, 3, 3, len(_SOURCES), 3, 3)
    centres, corners = taps
    centres[:, :, 0] = corners[:, :, 1] = corners[:, :, 2] = torch.eye(9).view(3, 3, 3, 3)
    # A centre's bottom right tap lands where its corner's top left one does. Its bottom left tap lands where the top
    # right one of the next cell's corner does.
    corners[0, 0, 0, 2, 2] = corners[0, 2, 3, 2, 0] = 1
    return taps.flatten(0, 2)[_PLANES]


def _spread() -> Tensor:
    """(16, 16, 3, 3): how much of each plane, in a block's own cell and in those around it, reaches each pixel."""
    pixels, cells = torch.arange(BLOCK)[:, None] - 0.5, BLOCK * torch.arange(-1, 2)
    taps, places = torch.arange(-1, 2).view(3, 1, 1), torch.tensor([BLOCK / 2, 0]).view(2, 1, 1, 1)
    share = (1 - (pixels + taps - cells - places).abs() / BLOCK).clamp(min=0)  # (centres or corners, tap, pixel, cell)
    return torch.einsum("gyai,gxbj->abgyxij", share, share).reshape(BLOCK**2, 18, 3, 3)[:, _PLANES]


def _depth(stride: int) -> int:
    """How many of a level's lines the border reads."""
    return 2 if stride == BLOCK else 1


def _inwards(stride: int) -> Tensor:
    """(level's line, border's line, tap): how much of a level's line each tap meets. Outside the picture, nothing."""
    resized = F.interpolate(torch.eye(2)[None], scale_factor=stride, mode="linear")[0, : _depth(stride)]
    return F.pad(resized, (1, 0))[:, : BORDER + 2].unfold(1, 3, 1)


class _Grid(nn.Module):
    """A level (N, h, h, C) -> its values on the cells, with one more cell on each side, moved `right` by so many."""

    below: Tensor
    above: Tensor
    share: Tensor

    def __init__(self, size: int, stride: int, right: int = 0) -> None:
        super().__init__()
        self.on_samples, last = stride == BLOCK, size // stride - 1
        cells = torch.arange(-1, size // BLOCK + 1) - torch.tensor([[0], [right]])  # Of the rows, and the columns.
        pixels = BLOCK * cells + (BLOCK / 2 if self.on_samples else 0)
        places = (pixels / stride - 0.5).clamp(0, last)
        self.register_buffer("below", places.long(), persistent=False)
        self.register_buffer("above", places.ceil().long(), persistent=False)
        self.register_buffer("share", places.frac()[..., None], persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        # TensorRT joins these lookups for all three levels into one kernel, which it does not do with resizes.
        for axis, share in ((2, self.share[1]), (1, self.share[0, ..., None])):
            below = x.index_select(axis, self.below[axis - 1])
            x = below if self.on_samples else below * (1 - share) + x.index_select(axis, self.above[axis - 1]) * share
        return x


class _Edges(nn.Module):
    """A level (N, C, h, h) -> its outermost lines, resized along the edge: (N, depth * C, S, edge)."""

    pixels: Tensor

    def __init__(self, size: int, stride: int) -> None:
        super().__init__()
        self.size, self.depth, length = size, _depth(stride), size // stride
        numbers = torch.arange(length**2).view(1, 1, length, length)
        lines = torch.stack([turned[0, 0, : self.depth] for turned in from_each_edge(numbers)])
        self.register_buffer("pixels", lines.permute(2, 0, 1).flatten(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        channels, length = x.shape[1:3]
        lines = x.permute(0, 2, 3, 1).flatten(1, 2).index_select(1, self.pixels)
        return resize(lines.reshape(-1, length, 4, self.depth * channels).permute(0, 3, 1, 2), (self.size, 4))
