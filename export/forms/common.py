"""What the deployment forms of all networks share."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mamnet.network import Normalise


class Deployed(nn.Module):
    """A module with an engine's inputs and outputs, which `runtime.spec.Spec` lists."""

    state_shapes: Sequence[tuple[int, ...]] = ()  # The parts of a stream engine's state.

    @property
    def state_size(self) -> int:
        return sum(map(math.prod, self.state_shapes))

    def pack(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([part.reshape(1, -1) for part in parts], 1).float()

    def unpack(self, state: Tensor) -> list[Tensor]:
        parts = state.type_as(next(self.parameters())).split([math.prod(shape) for shape in self.state_shapes], 1)
        return [part.reshape(shape) for part, shape in zip(parts, self.state_shapes, strict=True)]

    def finish(self, logits: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The maps, and the mean logit of each of their rows. A sigmoid would hide an infinite logit."""
        logits = [x.float() for x in logits]
        means = [x.mean(-1).flatten(1) for x in logits]
        return *(x.sigmoid() for x in logits), torch.cat(means, 1)


class RowNormalise(nn.Module):
    """`Normalise` on whole rows. Broadcasting over three channels at a time is ten times slower on a CPU."""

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
        # The cast comes first, as TensorRT can do nothing else with uint8.
        return frames.type_as(self.gain).reshape(-1, self.size * 3) * self.gain + self.offset

    def as_frames(self, rows: Tensor) -> Tensor:
        return rows.reshape(-1, self.size, self.size, 3).permute(0, 3, 1, 2)
