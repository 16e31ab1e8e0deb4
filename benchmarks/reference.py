"""Wraps a reference network for export as a baseline, and counts a network's parameters and arithmetic.

The reference network is the network as it is trained, without our rewrites. A GMAC is 10^9 multiply-accumulates.
"""

from functools import cache

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from export.forms import deploy
from mamnet.base import Network
from mamnet.checkpoint import untrained
from runtime.clips import CLIP_FRAMES
from runtime.spec import Spec

FLOPS_PER_GMAC = 2e9


class ReferenceModule(nn.Module):
    """The reference network with an engine's inputs and outputs."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.eval()

    def forward(self, clips: Tensor) -> tuple[Tensor, Tensor]:
        """Return the maps, and the mean of each of their rows, which the runtime checks for NaN and infinity."""
        maps = self.network(clips.type_as(next(self.network.parameters()))).float()
        return maps, maps.mean(-1).flatten(1)


@cache
def parameters(spec: Spec) -> int:
    """Count the parameters of the reference network, including its motion head if the engine has one."""
    return sum(weight.numel() for weight in untrained(spec.network, spec.backbone, spec.motion).parameters())


@cache
def reference_gmacs(spec: Spec) -> float:
    """Count the GMACs for one clip in the reference network.

    The paper's network is counted as its authors run it, decoding one frame at a time.
    """
    return _count_gmacs(untrained(spec.network, spec.backbone), Spec(spec.size))


def deployed_gmacs(spec: Spec) -> float:
    """Count the GMACs that the exported network needs for as many frames as a clip has."""
    network = untrained(spec.network, spec.backbone, spec.motion)
    gmacs = _count_gmacs(deploy(network, spec.size, spec.motion, spec.stream, spec.share_deep), spec)
    return gmacs * CLIP_FRAMES if spec.stream else gmacs


def _count_gmacs(module: nn.Module, spec: Spec) -> float:
    """Count the GMACs in one run's convolutions and matrix products. On the meta device nothing is computed."""
    inputs = [
        torch.empty(tensor.at(1), dtype=getattr(torch, tensor.dtype), device="meta") for tensor in spec.inputs.values()
    ]
    with FlopCounterMode(display=False) as counter:
        module.to("meta").eval().requires_grad_(False)(*inputs)
    return counter.get_total_flops() / FLOPS_PER_GMAC
