"""Computes the first convolution of the paper's heads without building the full-size tensor that it reads.

A head resizes three "levels" (the decoder's outputs D3, D2 and D1, at strides 4, 8 and 16) to the image's size,
concatenates them, and applies a 3x3 convolution. Bilinear resizing and convolution are both linear, so their order can
be changed: the channels are mixed first, at a quarter of the width and height, and the result is resized. A "tap" is
one of the nine positions in the 3x3 weights.

1. The three levels are sampled on one grid, which has a cell for each 4x4 pixels. D3's values lie at the cells'
   centres. Once resized, D2 and D1 are bilinear within each cell, so they are sampled at each cell's top left corner.
2. A 1x1 convolution, "mix", applies the weights of each tap separately, once to the centres and once to the corners.
   Each output channel is thus split into 2 x 9 "terms", which are feature maps on the grid. Two pairs of terms are
   merged, because on a CPU with AVX2, step 3 in INT8 is much faster with groups of 16 channels than of 18.
3. A grouped convolution with fixed weights, "spread", upsamples the 16 terms, shifts each by its tap's offset, and sums
   them. It returns each block of 4x4 output pixels as 16 channels.

These steps ignore the zero padding around the image, so the outermost rows and columns ("lines") are computed
separately, by the convolution "border", from the edges of the levels.

In shapes, N is the number of frames, C the number of channels, S the image's width and height, and h a level's.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .network import WIDTH, resize

STRIDES = (4, 8, 16)
BLOCK = 4  # A cell of the grid is this many pixels wide and high.
# This many lines are computed along each edge of the image. An exported head needs three, because it computes the outer
# two lines of the following 3x3 convolution from these lines alone.
BORDER = 3

# The grid has four groups of channels, which are sampled from these levels. The fourth is D3 again, shifted right by
# one cell, because one merged term adds a cell's corner to the centre of the cell on its left.
_SOURCE_LEVELS = [0, 1, 2, 0]
# The terms are numbered in the order (centre or corner, tap row, tap column). Terms 6 and 8, the centres' bottom left
# and bottom right taps, are left out because `_taps_in_terms` merges them into others.
_TERMS = [term for term in range(18) if term not in (6, 8)]

Kernels = Mapping[str, Tensor]  # It holds the weights and biases of "mix", "spread" and "border".


class ResizeConv(nn.Module):
    """Computes `conv3x3(cat([resize(D3), resize(D2), resize(D1)]))` at S x S.

    In each method, `maps` are the three levels (N, C, h, h), and `kernels` is the result of `kernels_of`.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.grids = nn.ModuleList([*(_Grid(size, stride) for stride in STRIDES), _Grid(size, BLOCK, shift_right=1)])
        self.edges = nn.ModuleList(_Edges(size, stride) for stride in STRIDES)

    def forward(self, maps: Sequence[Tensor], kernels: Kernels) -> Tensor:
        """Return the convolution's output (N, C, S, S)."""
        inner = F.pixel_shuffle(self.blocks(maps, kernels), BLOCK)[..., 2:, 2:]
        return add_border(inner, self.border(maps, kernels).reshape(-1, 4, BORDER, inner.shape[1], self.size)[:, :, :1])

    def blocks(self, maps: Sequence[Tensor], kernels: Kernels) -> Tensor:
        """Return the output as blocks of 4x4 pixels, (N, C * 16, S / 4, S / 4), in the layout of `pixel_shuffle`.

        Along each axis the blocks cover pixels -1 to S - 2. Discard the first two: pixel -1 is outside the image, and
        pixel 0 is wrong because it ignores the zero padding.
        """
        levels = [level.permute(0, 2, 3, 1) for level in maps]
        cells = torch.cat([grid(levels[level]) for grid, level in zip(self.grids, _SOURCE_LEVELS, strict=True)], 3)
        terms = F.conv2d(cells.permute(0, 3, 1, 2), kernels["mix"])
        output_channels = len(kernels["spread"]) // BLOCK**2
        return F.conv2d(terms, kernels["spread"], kernels.get("spread_bias"), groups=output_channels)

    def border(self, maps: Sequence[Tensor], kernels: Kernels) -> Tensor:
        """Return the outer three lines at the top, bottom, left and right, outermost first: (N, 4 * 3 * C, 1, S)."""
        lines = torch.cat([edges(level) for edges, level in zip(self.edges, maps, strict=True)], 1)
        by_edge = lines.permute(0, 2, 3, 1).reshape(-1, 1, self.size, 4 * lines.shape[1]).permute(0, 3, 1, 2)
        return F.conv2d(by_edge, kernels["border"], kernels.get("border_bias"), padding=(0, 1), groups=4)


def kernels_of(weight: Tensor, bias: Tensor | None = None) -> dict[str, Tensor]:
    """Derive the weights of `ResizeConv` from the 3x3 convolution's weight and bias. Gradients flow back to both.

    The weight's input channels are those of D3, D2 and D1, 64 each. The motion head reads two frames, so its weight has
    these 192 channels twice.
    """
    by_level = weight.unflatten(1, (-1, len(STRIDES), WIDTH)).transpose(1, 2).flatten(2, 3)  # (C, level, input, 3, 3)
    mix = torch.einsum("psyx,csiyx->cpsi", _taps_in_terms().to(weight), by_level[:, _SOURCE_LEVELS])
    border = []
    for stride, level in zip(STRIDES, by_level.unbind(1), strict=True):
        resizing = _border_resize_weights(stride).to(weight)
        edges = [torch.einsum("dry,ciyx->rcdix", resizing, oriented) for oriented in from_each_edge(level)]
        border.append(torch.cat([edge.flatten(2, 3).flatten(0, 1) for edge in edges]))
    kernels = {
        "mix": mix.flatten(2).flatten(0, 1)[..., None, None],
        "spread": _upsampling_weights().to(weight).repeat(len(weight), 1, 1, 1),
        "border": torch.cat(border, 1)[:, :, None],
    }
    if bias is not None:
        kernels |= {"spread_bias": bias.repeat_interleave(BLOCK**2), "border_bias": bias.repeat(4 * BORDER)}
    return kernels


def from_each_edge(weight: Tensor) -> list[Tensor]:
    """Return four flips and transposes of (N, C, h, h), whose first row is its top, bottom, left and right edge."""
    transposed = weight.transpose(2, 3)
    return [weight, weight.flip(2), transposed, transposed.flip(2)]


def add_border(inner: Tensor, border: Tensor) -> Tensor:
    """Surround `inner` with the lines of `border`, and return the whole image (N, C, S, S).

    `border` is (N, edge, line, C, S). The edges are top, bottom, left and right, each with its outermost line first.
    """
    depth = border.shape[2]
    top, bottom, left, right = ([border[:, edge, line, :, None] for line in range(depth)] for edge in range(4))
    left, right = ([line[..., depth:-depth].transpose(2, 3) for line in lines] for lines in (left, right))
    return torch.cat([*top, torch.cat([*left, inner, *right[::-1]], 3), *bottom[::-1]], 2)


def _taps_in_terms() -> Tensor:
    """Return a mask (term, group of the grid's channels, 3, 3) that is 1 where the term includes that tap."""
    taps = torch.zeros(2, 3, 3, len(_SOURCE_LEVELS), 3, 3)
    centres, corners = taps
    centres[:, :, 0] = corners[:, :, 1] = corners[:, :, 2] = torch.eye(9).view(3, 3, 3, 3)
    # Two terms can be merged if their samples, shifted by their taps, fall on the same output pixels. The bottom right
    # tap of a cell's centre coincides with the top left tap of that cell's corner. The bottom left tap of a cell's
    # centre coincides with the top right tap of the corner of the cell on its right.
    corners[0, 0, 0, 2, 2] = corners[0, 2, 3, 2, 0] = 1
    return taps.flatten(0, 2)[_TERMS]


def _upsampling_weights() -> Tensor:
    """Return the bilinear weights (pixel, term, 3, 3) with which a block's pixels read the 3x3 cells around it."""
    # The next four tensors are offsets in pixels along one axis, from the corner of the middle cell. They broadcast to
    # (centre or corner, tap, pixel, cell).
    sample_offsets = torch.tensor([BLOCK / 2, 0]).view(2, 1, 1, 1)
    tap_offsets = torch.arange(-1, 2).view(3, 1, 1)
    pixel_offsets = torch.arange(BLOCK)[:, None] - 0.5
    cell_offsets = BLOCK * torch.arange(-1, 2)
    weights = (1 - (pixel_offsets + tap_offsets - cell_offsets - sample_offsets).abs() / BLOCK).clamp(min=0)
    return torch.einsum("gyai,gxbj->abgyxij", weights, weights).reshape(BLOCK**2, 18, 3, 3)[:, _TERMS]


def _edge_lines_needed(stride: int) -> int:
    """Return how many outer lines of the level with this stride are needed to compute the image's border."""
    return 2 if stride == BLOCK else 1


def _border_resize_weights(stride: int) -> Tensor:
    """Return the bilinear weight of each outer line of a level, in each tap of each line of the image's border.

    The shape is (level's line, border's line, tap). Taps outside the image get zero, which is the zero padding.
    """
    resized = F.interpolate(torch.eye(2)[None], scale_factor=stride, mode="linear")[0, : _edge_lines_needed(stride)]
    return F.pad(resized, (1, 0))[:, : BORDER + 2].unfold(1, 3, 1)


class _Grid(nn.Module):
    """Samples a level (N, h, h, C) on the grid, padded by one cell all round and shifted by `shift_right` cells."""

    # Each cell is interpolated between two of the level's values. Row 0 of each buffer is for y, and row 1 for x.
    lower_index: Tensor
    upper_index: Tensor
    upper_weight: Tensor

    def __init__(self, size: int, stride: int, shift_right: int = 0) -> None:
        super().__init__()
        self.is_aligned = stride == BLOCK  # D3 has exactly one value for each cell, so it needs no interpolation.
        cells = torch.arange(-1, size // BLOCK + 1) - torch.tensor([[0], [shift_right]])
        image_positions = BLOCK * cells + (BLOCK / 2 if self.is_aligned else 0)
        positions = (image_positions / stride - 0.5).clamp(0, size // stride - 1)
        self.register_buffer("lower_index", positions.long(), persistent=False)
        self.register_buffer("upper_index", positions.ceil().long(), persistent=False)
        self.register_buffer("upper_weight", positions.frac()[..., None], persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        # This gathers instead of resizing, because TensorRT fuses the gathers of all levels into one GPU kernel.
        for axis, weight in ((2, self.upper_weight[1]), (1, self.upper_weight[0, ..., None])):
            lower = x.index_select(axis, self.lower_index[axis - 1])
            if self.is_aligned:
                x = lower
            else:
                x = lower * (1 - weight) + x.index_select(axis, self.upper_index[axis - 1]) * weight
        return x


class _Edges(nn.Module):
    """Takes the outermost lines of a level (N, C, h, h), and resizes them to length S: (N, lines * C, S, 4 edges)."""

    edge_indices: Tensor  # These are the positions of those lines' values in the flattened level.

    def __init__(self, size: int, stride: int) -> None:
        super().__init__()
        self.size, self.line_count = size, _edge_lines_needed(stride)
        length = size // stride
        indices = torch.arange(length**2).view(1, 1, length, length)
        lines = torch.stack([oriented[0, 0, : self.line_count] for oriented in from_each_edge(indices)])
        self.register_buffer("edge_indices", lines.permute(2, 0, 1).flatten(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        channels, length = x.shape[1:3]
        lines = x.permute(0, 2, 3, 1).flatten(1, 2).index_select(1, self.edge_indices)
        return resize(lines.reshape(-1, length, 4, self.line_count * channels).permute(0, 3, 1, 2), (self.size, 4))
