"""The paper's losses. Maps are (N, 1, H, W), and labels lie in [0, 1]."""

import torch
from torch import Tensor
from torch.nn import functional as F


def iou(saliency: Tensor, label: Tensor) -> Tensor:
    """Soft IoU, averaged over frames. One pixel of smoothing gives an empty label a finite, useful gradient."""
    both = (saliency * label).sum((1, 2, 3))
    return ((both + 1) / ((saliency + label).sum((1, 2, 3)) - both + 1)).mean()


def ssim(saliency: Tensor, label: Tensor) -> Tensor:
    """Mean structural similarity under an 11x11 Gaussian window with sigma 1.5 and a zero border."""
    window = (-((torch.arange(11, device=label.device) - 5) ** 2) / (2 * 1.5**2)).softmax(0).expand(5, 1, 1, 11)
    moments = torch.cat([saliency, label, saliency * saliency, label * label, saliency * label], 1)
    moments = F.conv2d(moments, window, padding=(0, 5), groups=5)
    x, y, xx, yy, xy = F.conv2d(moments, window.transpose(2, 3), padding=(5, 0), groups=5).unbind(1)
    luminance = (2 * x * y + 0.01**2) / (x * x + y * y + 0.01**2)
    structure = (2 * (xy - x * y) + 0.03**2) / (xx - x * x + yy - y * y + 0.03**2)
    return (luminance * structure).mean()


def saliency_loss(logits: Tensor, label: Tensor, structural: bool = True, weights: Tensor | None = None) -> Tensor:
    """BCE + (1 - SSIM) + (1 - IoU), or without the SSIM term. `weights` are those of each pixel's BCE."""
    saliency = logits.sigmoid()
    loss = F.binary_cross_entropy_with_logits(logits, label, weights) + 1 - iou(saliency, label)
    return loss + 1 - ssim(saliency, label) if structural else loss


def edge_weights(label: Tensor) -> Tensor:
    """1 far from a label's edges, about 4 on them and up to 7 on thin parts. Lite uses them, and the paper does not."""
    surroundings = F.avg_pool2d(F.avg_pool2d(label, 8), 3, stride=1, padding=1, count_include_pad=False)
    return 1 + 6 * (F.interpolate(surroundings, scale_factor=8, mode="bilinear") - label).abs()


def motion_loss(logits: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """BCE against the pixels where two frames' labels differ."""
    return F.binary_cross_entropy_with_logits(logits, (first != second).to(logits.dtype))
