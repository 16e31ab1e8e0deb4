"""The heads' first layer, without the full-size tensor that it reads.

Bilinear resizing and a 3x3 convolution are both linear. So channels are mixed first, once for each of the nine
taps, at each level's own small size. Two matrix products, one for each axis, then do the resize, the taps' shifts
and the zero border at once. The matrices are banded, so each band of output reads only a short window of input.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

STRIDES = (4, 8, 16)


class Bands(nn.Module):
    """Resizing `length` samples to `size` and shifting them by -1, 0 and 1, for bands of `band` outputs.

    `windows` (bands * span) lists the samples that each band reads. `matrix` is (bands, band, span * 3).
    """

    windows: Tensor
    matrix: Tensor

    def __init__(self, length: int, size: int, band: int) -> None:
        super().__init__()
        upsample = F.pad(F.interpolate(torch.eye(length)[None], size, mode="linear", align_corners=False)[0], (1, 1))
        dense = upsample.unfold(1, 3, 1).transpose(0, 1).unflatten(0, (-1, band))  # (bands, band, length, 3)
        self.span = min(band * length // size + 2, length)
        starts = (torch.arange(len(dense)) * (band * length // size) - 1).clamp(0, length - self.span)
        windows = starts[:, None] + torch.arange(self.span)
        matrix = torch.stack([rows[:, window].flatten(1) for rows, window in zip(dense, windows, strict=True)])
        self.register_buffer("windows", windows.flatten(), persistent=False)
        self.register_buffer("matrix", matrix, persistent=False)


class ResizeConv(nn.Module):
    """`conv3x3(cat([resize(D3), resize(D2), resize(D1)]))` at `size` x `size`. `band` is a multiple of 16."""

    rows: Tensor

    def __init__(self, size: int, band: int = 32) -> None:
        super().__init__()
        self.size = size
        levels = [Bands(size // stride, size, band) for stride in STRIDES]
        self.levels = nn.ModuleList(levels)
        self.register_buffer("rows", torch.cat([level.matrix for level in levels], 2), persistent=False)

    @staticmethod
    def taps(weight: Tensor, frames: int) -> list[Tensor]:
        """A weight (C, frames * 3 * 64, 3, 3) -> for each level (dy, frames * 64, dx * C)."""
        by_level = weight.unflatten(1, (frames, len(STRIDES), -1)).permute(2, 4, 1, 3, 5, 0)
        return list(by_level.flatten(4).flatten(2, 3))

    def forward(self, maps: Sequence[Tensor], taps: Sequence[Tensor]) -> Tensor:
        """Three levels (N, ., h, h) and their `taps` -> (N, C, size, size), channels last in memory."""
        channels, count = taps[0].shape[2] // 3, len(self.rows)
        widened = []
        for x, tap, bands in zip(maps, taps, self.levels, strict=True):
            assert isinstance(bands, Bands)
            x = x.permute(0, 2, 3, 1).index_select(1, bands.windows).index_select(2, bands.windows)
            x = x.unsqueeze(2) @ tap  # (N, row, dy, column, dx * C)
            x = bands.matrix @ x.reshape(-1, count, bands.span * 3, channels)  # (N * row * dy, bands, band, C)
            widened.append(x.reshape(-1, count, bands.span * 3, self.size * channels))
        out = self.rows @ torch.cat(widened, 2)
        return out.reshape(-1, self.size, self.size, channels).permute(0, 3, 1, 2)
