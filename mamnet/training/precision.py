"""Mixed precision, where it is faster."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def mixed_precision(device: torch.device) -> torch.autocast:
    """FP16 on a GPU, and bfloat16 on a CPU that has instructions for it."""
    abilities = torch.cpu.get_capabilities()
    fast = device.type == "cuda" or abilities.get("avx512_bf16", False) or abilities.get("amx_bf16", False)
    return torch.autocast(device.type, enabled=fast)


class Fp32ConvOnCpu(nn.Module):
    """Takes a convolution's place and its weights, and is exempt from `mixed_precision` on a CPU."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias = conv.weight, conv.bias
        self.geometry: tuple[Any, ...] = conv.stride, conv.padding, conv.dilation, conv.groups

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return F.conv2d(x.float(), self.weight, self.bias, *self.geometry)
