"""The reference network behind an engine's interface, and what it costs in parameters and multiply-accumulates."""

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
        """Return the maps, and their row means, from which the runtime tells whether the maps are finite."""
        maps = self.network(clips.type_as(next(self.network.parameters()))).float()
        return maps, maps.mean(-1).flatten(1)


@cache
def parameters(spec: Spec) -> int:
    """The number of parameters in the reference network, including its motion head if the engine has one."""
    return sum(weight.numel() for weight in untrained(spec.network, spec.backbone, spec.motion).parameters())


@cache
def reference_gmacs(spec: Spec) -> float:
    """The GMACs for one clip in the reference network. The paper's network is decoded as its authors decode it."""
    return _count_gmacs(untrained(spec.network, spec.backbone), Spec(spec.size))


def deployed_gmacs(spec: Spec) -> float:
    """The GMACs for one clip's worth of frames in the network as we export it."""
    network = untrained(spec.network, spec.backbone, spec.motion)
    gmacs = _count_gmacs(deploy(network, spec.size, spec.motion, spec.stream, spec.share_deep), spec)
    return gmacs * CLIP_FRAMES if spec.stream else gmacs


def _count_gmacs(module: nn.Module, spec: Spec) -> float:
    """Count the convolutions and matrix products of one run. On the meta device nothing is computed."""
    inputs = [
        torch.empty(tensor.at(1), dtype=getattr(torch, tensor.dtype), device="meta") for tensor in spec.inputs.values()
    ]
    with FlopCounterMode(display=False) as counter:
        module.to("meta").eval().requires_grad_(False)(*inputs)
    return counter.get_total_flops() / FLOPS_PER_GMAC
