"""Mixed precision, where it is faster."""

import torch
from torch import Tensor, nn


def mixed_precision(device: torch.device) -> torch.autocast:
    """FP16 on a GPU, and bfloat16 on a CPU that has instructions for it."""
    abilities = torch.cpu.get_capabilities()
    fast = device.type == "cuda" or abilities.get("avx512_bf16", False) or abilities.get("amx_bf16", False)
    return torch.autocast(device.type, enabled=fast)


def keep_in_fp32_on_a_cpu(module: nn.Module) -> None:
    """Exempt one module from `mixed_precision`."""
    forward = module.forward

    def in_fp32(x: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return forward(x.float())

    module.forward = in_fp32  # type: ignore[method-assign]
