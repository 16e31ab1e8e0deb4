"""The hardware that training runs on: several processes under `torchrun`, and mixed precision."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional as F

from runtime.errors import require

Value = TypeVar("Value")

TIMEOUT = timedelta(hours=6)  # The other ranks wait this long for the main one, which may be filling a large cache.


@dataclass(frozen=True)
class Ranks:
    """This process's device and rank (its number among the run's processes), and the number of processes."""

    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0. No other rank uses the output folder, so machines do not need to share the folder."""
        return self.rank == 0

    def broadcast(self, value: Value) -> Value:
        """Return the main rank's `value` on every rank."""
        values = [value]
        if self.count > 1:
            distributed.broadcast_object_list(values, device=self.device)
        return values[0]

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """Make the other ranks wait to enter the block until the main rank has left it."""
        if not self.is_main:
            self.broadcast(None)
        yield
        if self.is_main:
            self.broadcast(None)


@contextmanager
def join_ranks() -> Iterator[Ranks]:
    """Choose this process's device, and join the other processes if `torchrun` started several."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Ranks(device)
        return
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=TIMEOUT)
    try:
        yield Ranks(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()


def sync_batch_norm(network: nn.Module) -> None:
    """Convert to SyncBatchNorm in place, with timm, because PyTorch would drop the activations in timm's layers."""
    require("timm.layers").convert_sync_batchnorm(network)


def mixed_precision(device: torch.device) -> torch.autocast:
    """Return an autocast context: FP16 on a GPU, bfloat16 on a CPU that has bfloat16 instructions, or else FP32."""
    features = torch.cpu.get_capabilities()
    is_faster = device.type == "cuda" or features.get("avx512_bf16", False) or features.get("amx_bf16", False)
    return torch.autocast(device.type, enabled=is_faster)


class Fp32ConvOnCpu(nn.Module):
    """Replaces a convolution and shares its weights, but stays in FP32 under `mixed_precision` on a CPU."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias = conv.weight, conv.bias
        self.geometry: tuple[Any, ...] = conv.stride, conv.padding, conv.dilation, conv.groups

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return F.conv2d(x.float(), self.weight, self.bias, *self.geometry)
