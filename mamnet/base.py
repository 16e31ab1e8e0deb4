"""What every network offers, and what it tells export, calibration and training about itself."""

import re
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn


@dataclass(frozen=True)
class Anatomy:
    """A network's layers by their role, so that no other code needs to know their names.

    A layer is a convolution or a linear layer, named after its module. Each pattern is a regular expression that must
    match the start of a name.
    """

    backbone: str  # Pretrained, so it learns at a lower rate, or not at all.
    delicate: str  # These feed a softmax, which would saturate if they learnt at the full rate.
    residual: str  # Layers whose output is added to a skip connection that INT8 should cover.
    never_int8: str  # Layers that INT8 would harm much and speed up little.
    group: str  # Layers for which this matches the same text return from INT8 to floating point together.
    attention: tuple[str, str]  # The memory read lies between these two layers. FP16 loses its digits first there.
    # Layers that are INT8 on a CPU, but on TensorRT cost more in extra kernels than they save. By default none.
    cpu_only_int8: str = "(?!)"

    @staticmethod
    def matches(pattern: str, name: str) -> bool:
        return re.match(pattern, name) is not None

    def groups(self, layers: list[str]) -> list[list[str]]:
        found: dict[str, list[str]] = {}
        for name in layers:
            match = re.match(self.group, name)
            found.setdefault(match[0] if match else name, []).append(name)
        return list(found.values())


class Network(nn.Module):
    """A reference network. Calling it: uint8 RGB (B, T, S, S, 3) -> saliency (B, T, S, S) in [0, 1]."""

    name: ClassVar[str]
    anatomy: Anatomy
    backbone: str
    motion_head: nn.Module | None
    non_commercial = False  # Whether its weights descend from some that are not for commercial use.

    def motion(self, clips: Tensor) -> Tensor:
        """uint8 RGB (B, T, S, S, 3) -> motion (B, T - 1, S, S) between neighbouring frames, in [0, 1]."""
        raise NotImplementedError

    def add_motion_head(self) -> None:
        """An untrained one."""
        raise NotImplementedError

    def streamed(self) -> "Network":
        """The network whose maps a stream engine gives."""
        return self
