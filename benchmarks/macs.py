"""Parameters, and multiply-accumulates of convolutions and matrix products, counted without running a network."""

from functools import cache

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from export.deploy import deploy
from mamnet.networks import untrained
from runtime.clips import CLIP_FRAMES
from runtime.spec import Spec


def _count(module: nn.Module, spec: Spec) -> float:
    inputs = [torch.empty(t.at(1), dtype=getattr(torch, t.dtype), device="meta") for t in spec.inputs.values()]
    with FlopCounterMode(display=False) as counter:
        module.to("meta").eval().requires_grad_(False)(*inputs)
    return counter.get_total_flops() / 2e9 * (CLIP_FRAMES if spec.stream else 1)


@cache
def reference_gmacs(spec: Spec) -> float:
    """For a clip through the reference network. That of the paper runs as its authors run it."""
    return _count(untrained(spec.network, spec.backbone), Spec(spec.size))


@cache
def parameters(spec: Spec) -> int:
    """Of the reference network, with its motion head if the engine has one."""
    return sum(weight.numel() for weight in untrained(spec.network, spec.backbone, spec.motion).parameters())


def deployed_gmacs(spec: Spec) -> float:
    """For four frames."""
    network = untrained(spec.network, spec.backbone, spec.motion)
    return _count(deploy(network, spec.size, spec.motion, spec.stream, spec.share_deep), spec)
