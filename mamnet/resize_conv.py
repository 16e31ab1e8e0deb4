"""Computes the first convolution of the paper's heads without building the full-size tensor that it reads.

Bilinear resizing and a 3x3 convolution are both linear, so the channels can be mixed first, at a quarter of the size.
A "tap" is one of the nine positions of the 3x3 kernel, and a "level" is one of the decoder's outputs D3, D2 and D1.

1. The three levels are sampled on one grid, which has a cell for each 4x4 pixels. D3's samples lie at the cells'
   centres. Resized, D2 and D1 are bilinear within each cell, so their values at the cells' corners determine them.
2. A 1x1 convolution mixes the channels separately for each tap, and for centres and corners. That makes 18 planes for
   each output channel. Two pairs of them land on the same pixels and are merged, because INT8 has a fast AVX2 kernel
   for 16 planes but not for 18.
3. A grouped convolution with fixed weights resizes the planes, shifts each by its tap's offset, and sums them. It
   returns each block of 4x4 pixels as 16 channels.

These steps ignore the zero padding around the image, so the outermost rows and columns ("lines") are computed
separately, from the edges of the levels.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .network import WIDTH, resize

STRIDES = (4, 8, 16)
BLOCK = 4  # The side of a cell of the grid, in pixels.
BORDER = 3  # This many lines are computed along each edge, so that the next 3x3 convolution can compute two.

# The level that each group of the grid's channels is sampled from. The last is D3 again, shifted right by one cell.
_SOURCES = [0, 1, 2, 0]
# Flat indices into (centre or corner, tap row, tap column). Planes 6 and 8 are merged into others.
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
        """Return the convolution's output (N, C, S, S)."""
        inner = F.pixel_shuffle(self.blocks(maps, kernels), BLOCK)[..., 2:, 2:]
        return add_border(inner, self.border(maps, kernels).reshape(-1, 4, BORDER, inner.shape[1], self.size)[:, :, :1])

    def blocks(self, maps: Sequence[Tensor], kernels: Kernels) -> Tensor:
        """Return blocks of 4x4 pixels as (N, C * 16, S / 4, S / 4). They start at pixel -1, and are valid from 1."""
        levels = [level.permute(0, 2, 3, 1) for level in maps]
        cells = torch.cat([grid(levels[level]) for grid, level in zip(self.grids, _SOURCES, strict=True)], 3)
        planes = F.conv2d(cells.permute(0, 3, 1, 2), kernels["mix"])
        spread = kernels["spread"]
        return F.conv2d(planes, spread, kernels.get("spread_bias"), groups=len(spread) // BLOCK**2)

    def border(self, maps: Sequence[Tensor], kernels: Kernels) -> Tensor:
        """Return the outer three lines at the top, bottom, left and right, outermost first: (N, 4 * 3 * C, 1, S)."""
        lines = torch.cat([edges(level) for edges, level in zip(self.edges, maps, strict=True)], 1)
        by_edge = lines.permute(0, 2, 3, 1).reshape(-1, 1, self.size, 4 * lines.shape[1]).permute(0, 3, 1, 2)
        return F.conv2d(by_edge, kernels["border"], kernels.get("border_bias"), padding=(0, 1), groups=4)


def kernels_of(weight: Tensor, bias: Tensor | None = None) -> dict[str, Tensor]:
    """Derive the kernels of `ResizeConv` from a convolution's weight (C, frames * 3 * 64, 3, 3), differentiably."""
    by_level = weight.unflatten(1, (-1, len(STRIDES), WIDTH)).transpose(1, 2).flatten(2, 3)  # (C, level, input, 3, 3)
    mix = torch.einsum("psyx,csiyx->cpsi", _taps_of_planes().to(weight), by_level[:, _SOURCES])
    border = []
    for stride, level in zip(STRIDES, by_level.unbind(1), strict=True):
        resizing = _border_resize_weights(stride).to(weight)
        edges = [torch.einsum("dry,ciyx->rcdix", resizing, oriented) for oriented in from_each_edge(level)]
        border.append(torch.cat([edge.flatten(2, 3).flatten(0, 1) for edge in edges]))
    kernels = {
        "mix": mix.flatten(2).flatten(0, 1)[..., None, None],
        "spread": _spread_kernel().to(weight).repeat(len(weight), 1, 1, 1),
        "border": torch.cat(border, 1)[:, :, None],
    }
    if bias is not None:
        kernels |= {"spread_bias": bias.repeat_interleave(BLOCK**2), "border_bias": bias.repeat(4 * BORDER)}
    return kernels


def from_each_edge(weight: Tensor) -> list[Tensor]:
    """Return four orientations of (., ., h, w), whose rows run inwards from the top, bottom, left and right edge."""
    transposed = weight.transpose(2, 3)
    return [weight, weight.flip(2), transposed, transposed.flip(2)]


def add_border(inner: Tensor, border: Tensor) -> Tensor:
    """Surround `inner` (N, C, h, h) with the lines (N, edge, depth, C, S), outermost first, to give (N, C, S, S)."""
    depth = border.shape[2]
    top, bottom, left, right = ([border[:, edge, line, :, None] for line in range(depth)] for edge in range(4))
    left, right = ([line[..., depth:-depth].transpose(2, 3) for line in lines] for lines in (left, right))
    return torch.cat([*top, torch.cat([*left, inner, *right[::-1]], 3), *bottom[::-1]], 2)


def _taps_of_planes() -> Tensor:
    """Return a mask (plane, source, 3, 3) that is 1 where the plane includes that tap of that source."""
    taps = torch.zeros(2, 3, 3, len(_SOURCES), 3, 3)
    centres, corners = taps
    centres[:, :, 0] = corners[:, :, 1] = corners[:, :, 2] = torch.eye(9).view(3, 3, 3, 3)
    # A centre's bottom right tap lands where its corner's top left one does. Its bottom left tap lands where the top
    # right one of the next cell's corner does.
    corners[0, 0, 0, 2, 2] = corners[0, 2, 3, 2, 0] = 1
    return taps.flatten(0, 2)[_PLANES]


def _spread_kernel() -> Tensor:
    """Return the bilinear weights (pixel, plane, 3, 3) with which a block's pixels read the 3x3 cells around it."""
    # These four positions along one axis broadcast to (centre or corner, tap, pixel, cell).
    sample_offsets = torch.tensor([BLOCK / 2, 0]).view(2, 1, 1, 1)
    taps = torch.arange(-1, 2).view(3, 1, 1)
    pixels = torch.arange(BLOCK)[:, None] - 0.5
    cells = BLOCK * torch.arange(-1, 2)
    weights = (1 - (pixels + taps - cells - sample_offsets).abs() / BLOCK).clamp(min=0)
    return torch.einsum("gyai,gxbj->abgyxij", weights, weights).reshape(BLOCK**2, 18, 3, 3)[:, _PLANES]


def _depth(stride: int) -> int:
    """Return how many of a level's outer lines the border depends on."""
    return 2 if stride == BLOCK else 1


def _border_resize_weights(stride: int) -> Tensor:
    """Return the bilinear weights (level's line, border's line, tap). They are zero for taps outside the image."""
    resized = F.interpolate(torch.eye(2)[None], scale_factor=stride, mode="linear")[0, : _depth(stride)]
    return F.pad(resized, (1, 0))[:, : BORDER + 2].unfold(1, 3, 1)


class _Grid(nn.Module):
    """Samples a level (N, h, h, C) on the grid, which is padded by one cell and shifted right by `right` cells."""

    # Each has one row for the y axis and one for the x axis.
    below: Tensor  # The index of the level's sample before each cell.
    above: Tensor  # The index of the sample after it.
    share: Tensor  # The interpolation weight of the sample after it.

    def __init__(self, size: int, stride: int, right: int = 0) -> None:
        super().__init__()
        self.on_samples = stride == BLOCK  # The grid then coincides with the level, and needs no interpolation.
        cells = torch.arange(-1, size // BLOCK + 1) - torch.tensor([[0], [right]])
        pixels = BLOCK * cells + (BLOCK / 2 if self.on_samples else 0)
        positions = (pixels / stride - 0.5).clamp(0, size // stride - 1)
        self.register_buffer("below", positions.long(), persistent=False)
        self.register_buffer("above", positions.ceil().long(), persistent=False)
        self.register_buffer("share", positions.frac()[..., None], persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        # TensorRT fuses these gathers for all three levels into one kernel, which it does not do with resizes.
        for axis, share in ((2, self.share[1]), (1, self.share[0, ..., None])):
            below = x.index_select(axis, self.below[axis - 1])
            x = below if self.on_samples else below * (1 - share) + x.index_select(axis, self.above[axis - 1]) * share
        return x


class _Edges(nn.Module):
    """A level (N, C, h, h) -> its outermost lines, resized along the edge: (N, depth * C, S, edge)."""

    pixels: Tensor

    def __init__(self, size: int, stride: int) -> None:
        super().__init__()
        self.size, self.max_in_flight = size, _depth(stride)
        length = size // stride
        indices = torch.arange(length**2).view(1, 1, length, length)
        lines = torch.stack([oriented[0, 0, : self.max_in_flight] for oriented in from_each_edge(indices)])
        self.register_buffer("pixels", lines.permute(2, 0, 1).flatten(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        channels, length = x.shape[1:3]
        lines = x.permute(0, 2, 3, 1).flatten(1, 2).index_select(1, self.pixels)
        return resize(lines.reshape(-1, length, 4, self.max_in_flight * channels).permute(0, 3, 1, 2), (self.size, 4))
