"""How near pictures are to the true ones. Both are batches (N, C, H, W) on [0, 1], and each image gets a number."""

import torch
from torch import Tensor
from torch.nn.functional import conv2d

from ddpm_hf.process import mean_per_sample

# The constants of Wang et al. 2004.
SSIM_SIDE, SSIM_SIGMA = 11, 1.5
STEADY_MEAN, STEADY_VARIANCE = 0.01**2, 0.03**2
EQUAL_PSNR = 100.0


def psnr(images: Tensor, truth: Tensor) -> Tensor:
    """In dB."""
    return as_decibels(mean_per_sample((images - truth).square()))


def as_decibels(squared_error: Tensor) -> Tensor:
    return (-10 * squared_error.log10()).clamp(max=EQUAL_PSNR)


def ssim(images: Tensor, truth: Tensor) -> Tensor:
    """Structural similarity, from −1 to 1."""
    side = min(SSIM_SIDE, *images.shape[2:])
    bell = torch.exp(-(((torch.arange(side) - (side - 1) / 2) / SSIM_SIGMA) ** 2) / 2)
    weights = torch.outer(bell, bell).div(bell.sum() ** 2).to(images)

    def local_mean(x: Tensor) -> Tensor:
        return conv2d(x, weights.expand(x.shape[1], 1, -1, -1), groups=x.shape[1])

    ours, theirs = local_mean(images), local_mean(truth)
    variances = local_mean(images.square() + truth.square()) - ours.square() - theirs.square()
    covariance = local_mean(images * truth) - ours * theirs
    brightness = (2 * ours * theirs + STEADY_MEAN) / (ours.square() + theirs.square() + STEADY_MEAN)
    return mean_per_sample(brightness * (2 * covariance + STEADY_VARIANCE) / (variances + STEADY_VARIANCE))
