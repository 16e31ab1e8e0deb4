"""Multiply-accumulates of convolutions and matrix products, counted from the graphs without running them."""

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from export.deploy import deploy
from mamnet.network import MMN
from runtime.clips import CLIP_FRAMES
from runtime.spec import Spec


def _count(module: nn.Module, spec: Spec) -> float:
    inputs = [torch.empty(t.at(1), dtype=getattr(torch, t.dtype), device="meta") for t in spec.inputs.values()]
    with FlopCounterMode(display=False) as counter:
        module.to("meta").eval().requires_grad_(False)(*inputs)
    return counter.get_total_flops() / 2e9 * (CLIP_FRAMES if spec.stream else 1)


def reference_gmacs(backbone: str, size: int) -> float:
    """For a clip, as the authors run it."""
    return _count(MMN(backbone), Spec(size))


def deployed_gmacs(spec: Spec) -> float:
    """For four frames."""
    return _count(deploy(MMN(spec.backbone, spec.motion), spec.size, spec.motion, spec.stream, spec.share_deep), spec)
