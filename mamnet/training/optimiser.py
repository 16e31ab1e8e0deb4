"""Optimisers and learning-rate schedules."""

from typing import Any

import torch
from torch import Tensor

from ..base import Network
from .recipe import Recipe

HALVING_EPOCHS = 8
WARM_UP = 0.015  # In a quick recipe, the rate rises during this part of the run.
MOST_ADAM_ROWS = 4  # A matrix this flat is an output layer, which Muon does not suit.


class Muon(torch.optim.Optimizer):
    """Momentum whose update is made orthogonal (Jordan et al., 2024), which learns more from each frame than Adam.

    torch.optim.Muon takes no convolution kernels and computes in bfloat16, which is slow on most CPUs.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {"momentum": 0.9, "weight_decay": 0.1})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    average = self.state[weight].setdefault("average", torch.zeros_like(weight))
                    average.lerp_(weight.grad, 1 - group["momentum"])
                    update = _orthogonal(weight.grad.lerp(average, group["momentum"]).flatten(1))
                    weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(
                        update.view(weight.shape), alpha=group["lr"]
                    )


def _orthogonal(matrix: Tensor) -> Tensor:
    """The matrix with its larger singular values set to one, found through the smaller of its two Gram matrices."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonal(matrix.T).T.contiguous()
    squares, vectors = torch.linalg.eigh((matrix @ matrix.T).double())
    inverse_roots = (squares.clamp_min(0) + 1e-5 * squares[-1] + 1e-30).rsqrt()
    return ((vectors * inverse_roots) @ vectors.T).float() @ matrix


def make_optimisers(network: Network, recipe: Recipe, lr: float) -> list[torch.optim.Optimizer]:
    """Adam, with a lower rate for the backbone. A quick recipe gives the other matrices to Muon."""
    anatomy = network.anatomy
    groups: dict[str, list[Tensor]] = {"backbone": [], "rest": [], "matrices": [], "delicate": []}
    for name, weight in network.named_parameters():
        if anatomy.matches(anatomy.backbone, name):
            groups["backbone"].append(weight)
        elif recipe.quick and weight.ndim > 1 and len(weight) > MOST_ADAM_ROWS:
            groups["delicate" if anatomy.matches(anatomy.delicate, name) else "matrices"].append(weight)
        else:
            groups["rest"].append(weight)

    def rates(**factors: float) -> list[dict[str, Any]]:
        return [{"params": groups[name], "lr": lr * share, "peak": lr * share} for name, share in factors.items()]

    adam = torch.optim.Adam(rates(backbone=recipe.backbone_rate, rest=1))
    return [adam, Muon(rates(matrices=5, delicate=1.5))] if recipe.quick else [adam]


def rate_factor(recipe: Recipe, epoch: float, run_progress: float) -> float:
    """The share of the peak rate, `epoch` epochs into a stage and `run_progress` of the way through the run."""
    if recipe.quick:
        return min(0.1 + run_progress / WARM_UP, 1 - run_progress)
    return 0.5 ** (epoch // HALVING_EPOCHS)
