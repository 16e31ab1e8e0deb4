"""Optimisers and learning-rate schedules."""

from typing import Any

import torch
from torch import Tensor

from ..network import MMN
from .recipe import Recipe

HALVING_EPOCHS = 8
WARM_UP = 0.015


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
    """The matrix with its larger singular values set to one. Ours have few rows, so the Gram matrix is small."""
    squares, vectors = torch.linalg.eigh((matrix @ matrix.T).double())
    inverse_roots = (squares.clamp_min(0) + 1e-5 * squares[-1] + 1e-30).rsqrt()
    return ((vectors * inverse_roots) @ vectors.T).float() @ matrix


def make_optimisers(network: MMN, recipe: Recipe, lr: float) -> list[torch.optim.Optimizer]:
    """Adam, with a tenth of the rate for the ResNet. The quick recipe gives the other matrices to Muon."""
    groups: dict[str, list[Tensor]] = {"resnet": [], "rest": [], "matrices": [], "attention": []}
    for name, weight in network.named_parameters():
        if name.startswith("encoder.resnet."):
            groups["resnet"].append(weight)
        elif recipe.quick and weight.ndim > 1 and len(weight) > 1:
            # No BatchNorm follows keys and values, and at the full rate they would saturate the softmax.
            groups["attention" if name.startswith(("astm.query.", "astm.memory.")) else "matrices"].append(weight)
        else:
            groups["rest"].append(weight)

    def rates(**factors: float) -> list[dict[str, Any]]:
        return [{"params": groups[name], "lr": lr * share, "peak": lr * share} for name, share in factors.items()]

    if recipe.quick:
        return [torch.optim.Adam(rates(resnet=0.01, rest=1)), Muon(rates(matrices=5, attention=1.5))]
    return [torch.optim.Adam(rates(resnet=0.1, rest=1))]


def rate_factor(recipe: Recipe, epoch: float, run_progress: float) -> float:
    """The share of the peak rate, `epoch` epochs into a stage and `run_progress` of the way through the run."""
    if recipe.quick:
        return min(0.1 + run_progress / WARM_UP, 1 - run_progress)
    return 0.5 ** (epoch // HALVING_EPOCHS)
