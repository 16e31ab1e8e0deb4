"""The base class of the networks, and what each tells export, calibration and training about its layers."""

import re
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn


@dataclass(frozen=True)
class LayerRoles:
    """A network's layers by their role, so that no other code needs to know their names.

    A layer is a convolution or a linear layer, named after its module. Each pattern is a regular expression that must
    match the start of a name.

    Attributes:
        backbone: The pattern of the pretrained layers, which train at a lower learning rate or not at all.
        feeds_softmax: The pattern of the layers that feed a softmax, which the full learning rate would saturate.
        residual: The pattern of the layers whose output is added to a skip connection that should be quantised.
        never_int8: The pattern of the layers for which INT8 would cost much accuracy and save little time.
        group: Layers for which this pattern matches the same text fall back from INT8 to floating point together.
        attention: The name of the first layer of the memory read, and that of the first layer of the decoder after it.
        cpu_only_int8: The pattern of the layers that are INT8 on a CPU, but in TensorRT would cost more in extra
            kernels than they save. The default matches nothing.
    """

    backbone: str
    feeds_softmax: str
    residual: str
    never_int8: str
    group: str
    attention: tuple[str, str]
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
    layer_roles: LayerRoles
    backbone: str
    motion_head: nn.Module | None
    non_commercial = False  # Whether its weights descend from some that are not for commercial use.

    def motion(self, clips: Tensor) -> Tensor:
        """uint8 RGB (B, T, S, S, 3) -> motion (B, T - 1, S, S) between neighbouring frames, in [0, 1]."""
        raise NotImplementedError

    def add_motion_head(self) -> None:
        """Add a motion head with untrained weights."""
        raise NotImplementedError

    def streamed(self) -> "Network":
        """The variant of this network that gives the same maps as its stream engine."""
        return self
