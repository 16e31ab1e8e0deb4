"""The base class and the input normalisation of all deployment forms."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mamnet.network import Normalise


class Deployed(nn.Module):
    """A module with an engine's inputs and outputs, which `runtime.spec.Spec` lists."""

    state_shapes: Sequence[tuple[int, ...]] = ()  # The shapes of the tensors in a stream engine's state.

    @property
    def state_size(self) -> int:
        return sum(map(math.prod, self.state_shapes))

    def pack(self, parts: Sequence[Tensor]) -> Tensor:
        """Flatten the state's tensors into the single FP32 row that an engine returns."""
        return torch.cat([part.reshape(1, -1) for part in parts], 1).float()

    def unpack(self, state: Tensor) -> list[Tensor]:
        parts = state.type_as(next(self.parameters())).split([math.prod(shape) for shape in self.state_shapes], 1)
        return [part.reshape(shape) for part, shape in zip(parts, self.state_shapes, strict=True)]

    def outputs(self, logits: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Return the maps, followed by the `check` output, which holds the mean logit of each row of each map.

        The runtime finds overflows in `check`, because the sigmoid turns an infinite logit into a valid 0 or 1.
        """
        logits = [x.float() for x in logits]
        means = [x.mean(-1).flatten(1) for x in logits]
        return *(x.sigmoid() for x in logits), torch.cat(means, 1)


class RowNormalise(nn.Module):
    """`Normalise`, applied to whole rows of pixels. On a CPU, broadcasting over three channels is ten times slower."""

    gain: Tensor
    offset: Tensor

    def __init__(self, normalise: Normalise, size: int) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("gain", normalise.gain.flatten().repeat(size), persistent=False)
        self.register_buffer("offset", normalise.offset.flatten().repeat(size), persistent=False)

    def forward(self, frames: Tensor) -> Tensor:
        return self.as_frames(self.rows(frames))

    def rows(self, frames: Tensor) -> Tensor:
        # The cast comes first, because TensorRT supports no other operation on uint8.
        return frames.type_as(self.gain).reshape(-1, self.size * 3) * self.gain + self.offset

    def as_frames(self, rows: Tensor) -> Tensor:
        return rows.reshape(-1, self.size, self.size, 3).permute(0, 3, 1, 2)
