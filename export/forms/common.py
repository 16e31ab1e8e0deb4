"""The base class and the input normalisation of the deployment forms, which are the modules that get exported."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mamnet.network import Normalise


class Deployed(nn.Module):
    """A module with an engine's inputs and outputs, which `runtime.spec.Spec` lists.

    An engine that takes one frame at a time also returns a state, which the runtime passes back with later frames.
    """

    state_shapes: Sequence[tuple[int, ...]] = ()  # These are the shapes of the state's tensors, if there is a state.

    @property
    def state_size(self) -> int:
        return sum(map(math.prod, self.state_shapes))

    def pack(self, parts: Sequence[Tensor]) -> Tensor:
        """Flatten the state's tensors into the single FP32 row that an engine returns."""
        return torch.cat([part.reshape(1, -1) for part in parts], 1).float()

    def unpack(self, state: Tensor) -> list[Tensor]:
        """Split a row from `pack` into the state's tensors, in the precision of this module's weights."""
        parts = state.type_as(next(self.parameters())).split([math.prod(shape) for shape in self.state_shapes], 1)
        return [part.reshape(shape) for part, shape in zip(parts, self.state_shapes, strict=True)]

    def outputs(self, logits: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Return the sigmoid of each of `logits`, and then `check`, which holds the mean logit of each row of each map.

        The runtime looks for overflows in `check`. It could not find them in the maps, because the sigmoid turns an
        infinite logit into a valid 0 or 1.
        """
        logits = [x.float() for x in logits]
        means = [x.mean(-1).flatten(1) for x in logits]
        return *(x.sigmoid() for x in logits), torch.cat(means, 1)


class RowNormalise(nn.Module):
    """Computes the same as `Normalise`, but on whole rows of pixels.

    On a CPU, that is ten times faster than broadcasting over the three colour channels.
    """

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
        """Normalise uint8 RGB frames, and return all their rows as (rows, size * 3)."""
        # The cast comes first, because TensorRT supports no other operation on uint8.
        return frames.type_as(self.gain).reshape(-1, self.size * 3) * self.gain + self.offset

    def as_frames(self, rows: Tensor) -> Tensor:
        """Reshape the result of `rows` to (frames, 3, size, size)."""
        return rows.reshape(-1, self.size, self.size, 3).permute(0, 3, 1, 2)
