"""This process's place among those that `torchrun` started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
from torch import distributed, nn

from runtime.errors import require

Value = TypeVar("Value")

WAIT = timedelta(hours=6)  # How long the other ranks wait for the leader, which may be filling a large cache.


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def leads(self) -> bool:
        """The leader alone reads and writes the output folder, so machines need not share it."""
        return self.rank == 0

    def agree(self, value: Value) -> Value:
        """The leader's `value`, on every rank."""
        box = [value]
        if self.count > 1:
            distributed.broadcast_object_list(box, device=self.device)
        return box[0]

    @contextmanager
    def leader_first(self) -> Iterator[None]:
        """The other ranks enter the block once the leader has left it."""
        if not self.leads:
            self.agree(None)
        yield
        if self.leads:
            self.agree(None)


def share_batch_norm(network: nn.Module) -> None:
    """Make BatchNorm span all GPUs. PyTorch's own conversion would drop the activations in timm's layers."""
    require("timm.layers").convert_sync_batchnorm(network)


@contextmanager
def join_ranks() -> Iterator[Ranks]:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Ranks(device)
        return
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=WAIT)
    try:
        yield Ranks(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
