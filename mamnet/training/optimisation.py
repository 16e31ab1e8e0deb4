"""Losses, optimisers and learning-rate schedules.

Logits and labels have the shape (frames, 1, height, width), and labels lie in [0, 1]. A loss's argument `counted` has
that shape too, with 0 at the pixels that the label ignores and 1 at the others. None means that every pixel counts.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..base import Network
from .recipe import Recipe

HALVING_EPOCHS = 8  # The paper's recipe halves the learning rate each time this many epochs have passed.
WARM_UP = 0.015  # In a quick recipe, the learning rate rises during this fraction of the run.
MAX_OUTPUT_LAYER_ROWS = 4  # A matrix with so few rows is an output layer, for which Adam works better than Muon.


def counted_pixels(ignored: Tensor | None, frames: Tensor | slice) -> Tensor | None:
    """Return `counted` for these `frames` of a batch whose boolean `ignored` is (frames, height, width), or None."""
    return None if ignored is None else (~ignored[frames, None]).float()


def saliency_loss(
    logits: Tensor, label: Tensor, with_ssim: bool = True, weights: Tensor | None = None, counted: Tensor | None = None
) -> Tensor:
    """Return the paper's loss: BCE + (1 - IoU) + (1 - SSIM). `weights` scales the BCE of each pixel."""
    saliency = logits.sigmoid()
    bce = _bce(logits, label, weights, counted)
    if counted is not None:  # The IoU and SSIM then treat ignored pixels like the zero padding outside the frame.
        saliency, label = saliency * counted, label * counted
    loss = bce + 1 - _iou(saliency, label)
    if not with_ssim:
        return loss
    ssim = _ssim_map(saliency, label)
    return loss + 1 - ssim.mean() if counted is None else loss + ((1 - ssim) * _mean_weights(counted)[:, 0]).mean()


def motion_loss(
    logits: Tensor,
    first: Tensor,
    second: Tensor,
    first_counted: Tensor | None = None,
    second_counted: Tensor | None = None,
) -> Tensor:
    """Return the BCE against the pixels where two frames' labels differ. A pixel counts if it does in both frames."""
    counted = None if first_counted is None or second_counted is None else first_counted * second_counted
    return _bce(logits, (first != second).to(logits.dtype), None, counted)


def _bce(logits: Tensor, target: Tensor, weights: Tensor | None, counted: Tensor | None) -> Tensor:
    if counted is not None:
        weights = _mean_weights(counted) * (1 if weights is None else weights)
    return F.binary_cross_entropy_with_logits(logits, target, weights)


def _mean_weights(counted: Tensor) -> Tensor:
    """Return the weights that turn a mean over all pixels into a mean over the counted pixels, or 0 if none counts."""
    return counted * (counted.numel() / counted.sum().clamp_min(1))


def _iou(saliency: Tensor, label: Tensor) -> Tensor:
    """Return the mean soft IoU. One pixel is added to intersection and union, so that an empty label has a gradient."""
    intersection = (saliency * label).sum((1, 2, 3))
    return ((intersection + 1) / ((saliency + label).sum((1, 2, 3)) - intersection + 1)).mean()


def _ssim_map(saliency: Tensor, label: Tensor) -> Tensor:
    """Return the structural similarity at each pixel, with an 11x11 Gaussian window of sigma 1.5 and zero padding."""
    window = (-((torch.arange(11, device=label.device) - 5) ** 2) / (2 * 1.5**2)).softmax(0).expand(5, 1, 1, 11)
    moments = torch.cat([saliency, label, saliency * saliency, label * label, saliency * label], 1)
    moments = F.conv2d(moments, window, padding=(0, 5), groups=5)
    x, y, xx, yy, xy = F.conv2d(moments, window.transpose(2, 3), padding=(5, 0), groups=5).unbind(1)
    luminance = (2 * x * y + 0.01**2) / (x * x + y * y + 0.01**2)
    structure = (2 * (xy - x * y) + 0.03**2) / (xx - x * x + yy - y * y + 0.03**2)
    return luminance * structure


class Muon(torch.optim.Optimizer):
    """SGD with momentum and an orthogonalised update (Jordan et al., 2024). It converges sooner than Adam.

    We cannot use torch.optim.Muon: it rejects convolution kernels, and computes in bfloat16, which most CPUs do slowly.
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
                    update = _orthogonalise(weight.grad.lerp(average, group["momentum"]).flatten(1))
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.sub_(update.view(weight.shape), alpha=group["lr"])


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Set all but the tiniest singular values to one, using the smaller of the matrix's two Gram matrices."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T).T.contiguous()
    eigenvalues, vectors = torch.linalg.eigh((matrix @ matrix.T).double())
    inverse_roots = (eigenvalues.clamp_min(0) + 1e-5 * eigenvalues[-1] + 1e-30).rsqrt()
    return ((vectors * inverse_roots) @ vectors.T).float() @ matrix


def make_optimisers(network: Network, recipe: Recipe, lr: float) -> list[torch.optim.Optimizer]:
    """Return Adam, with a lower rate for the backbone, and in a quick recipe also Muon for the other matrices."""
    layer_roles = network.layer_roles
    weights: dict[str, list[Tensor]] = {"backbone": [], "rest": [], "matrices": [], "attention": []}
    for name, weight in network.named_parameters():
        if layer_roles.matches(layer_roles.backbone, name):
            weights["backbone"].append(weight)
        elif recipe.quick and weight.ndim > 1 and len(weight) > MAX_OUTPUT_LAYER_ROWS:
            weights["attention" if layer_roles.matches(layer_roles.feeds_softmax, name) else "matrices"].append(weight)
        else:
            weights["rest"].append(weight)

    def groups(**lr_factors: float) -> list[dict[str, Any]]:
        """Return parameter groups. At each step, the loop sets a group's "lr" to its "peak" times `lr_factor`."""
        return [{"params": weights[name], "lr": lr * x, "peak": lr * x} for name, x in lr_factors.items()]

    adam = torch.optim.Adam(groups(backbone=recipe.backbone_rate, rest=1))
    return [adam, Muon(groups(matrices=5, attention=1.5))] if recipe.quick else [adam]


def lr_factor(recipe: Recipe, epoch: float, run_progress: float) -> float:
    """Return the fraction of the peak learning rate, given the stage's epoch and the run's progress from 0 to 1."""
    if recipe.quick:
        return min(0.1 + run_progress / WARM_UP, 1 - run_progress)
    return 0.5 ** (epoch // HALVING_EPOCHS)
