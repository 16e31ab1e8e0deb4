"""The heads' first layer, without the full-size tensor that it reads.

Bilinear resizing and a 3x3 convolution are both linear. So channels are mixed first, once for each of the nine
taps, at each level's own small size. Two matrix products, one for each axis, then do the resize, the taps' shifts
and the zero border at once. The matrices are banded, so each band of output reads only a short window of input.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .network import WIDTH

STRIDES = (4, 8, 16)
BAND = 32


class Bands(nn.Module):
    """Resizing `length` samples to `size` and shifting them by -1, 0 and 1, for bands of 32 outputs.

    `windows` (bands * span) lists the samples that each band reads. `matrix` is (bands, 32, span * 3).
    """

    windows: Tensor
    matrix: Tensor

    def __init__(self, length: int, size: int) -> None:
        super().__init__()
        upsample = F.pad(F.interpolate(torch.eye(length)[None], size, mode="linear", align_corners=False)[0], (1, 1))
        dense = upsample.unfold(1, 3, 1).transpose(0, 1).unflatten(0, (-1, BAND))  # (bands, 32, length, 3)
        self.span = min(BAND * length // size + 2, length)
        starts = (torch.arange(len(dense)) * (BAND * length // size) - 1).clamp(0, length - self.span)
        windows = starts[:, None] + torch.arange(self.span)
        matrix = torch.stack([rows[:, window].flatten(1) for rows, window in zip(dense, windows, strict=True)])
        self.register_buffer("windows", windows.flatten(), persistent=False)
        self.register_buffer("matrix", matrix, persistent=False)


class ResizeConv(nn.Module):
    """`conv3x3(cat([resize(D3), resize(D2), resize(D1)]))` at `size` x `size`."""

    rows: Tensor
    windows: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        levels = [Bands(size // stride, size) for stride in STRIDES]
        self.levels = nn.ModuleList(levels)
        self.register_buffer("rows", torch.cat([level.matrix for level in levels], 2), persistent=False)
        # The widened levels lie end to end as (row, x, dy). Each band reads its rows as (row, dy, x).
        starts = accumulate((size // stride for stride in STRIDES), initial=0)
        rows = torch.cat([level.windows.view(size // BAND, -1) + next(starts) for level in levels], 1)
        windows = (rows[..., None, None] * size + torch.arange(size)) * 3 + torch.arange(3)[:, None]
        self.register_buffer("windows", windows.flatten().int(), persistent=False)

    @staticmethod
    def taps(weight: Tensor) -> list[Tensor]:
        """A weight (C, frames * 3 * 64, 3, 3) -> for each level (frames * 64, dx * dy * C)."""
        by_level = weight.unflatten(1, (-1, len(STRIDES), WIDTH)).permute(2, 1, 3, 5, 4, 0)
        return list(by_level.flatten(3).flatten(1, 2))

    def forward(self, maps: Sequence[Tensor], taps: Sequence[Tensor], bias: Tensor | None = None) -> Tensor:
        """Three levels (N, ., h, h) and their `taps` -> (N, size, size, C)."""
        channels, count = taps[0].shape[1] // 9, len(self.rows)
        widened = []
        for x, tap, bands in zip(maps, taps, self.levels, strict=True):
            assert isinstance(bands, Bands)
            height = x.shape[2]
            x = x.permute(0, 2, 3, 1).index_select(2, bands.windows).reshape(-1, len(tap)) @ tap
            if bias is not None and bands is self.levels[-1]:
                # A constant survives resizing, and the centre tap meets no border: add it where that is cheapest.
                x = x + F.pad(bias, (4 * channels, 4 * channels))
            x = bands.matrix @ x.reshape(-1, count, bands.span * 3, 3 * channels)
            widened.append(x.reshape(-1, height * self.size * 3, channels))
        x = torch.cat(widened, 1).index_select(1, self.windows)
        x = self.rows @ x.reshape(-1, count, self.rows.shape[2], self.size * channels)
        return x.reshape(-1, self.size, self.size, channels)
