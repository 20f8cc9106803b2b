"""Diagonal Gaussians: every distribution in the paper is one."""

from typing import NamedTuple

import torch
from torch import Tensor

HALF_BIN = 1 / 255


class Gaussian(NamedTuple):
    """N(mean, variance · I). The variance broadcasts against the mean, and may be zero.

    Examples:
        >>> q = Process().marginal(points, 500)
        >>> q.sample(torch.randn_like(points))
    """

    mean: Tensor
    """Of the shape (batch, ...). Each method returns this shape."""
    variance: Tensor

    def sample(self, noise: Tensor) -> Tensor:
        """The draw that standard normal `noise` stands for."""
        return self.mean + self.variance.sqrt() * noise

    def kl(self, other: Gaussian) -> Tensor:
        """KL(self ‖ other) for each dimension, in nats."""
        ratio = self.variance / other.variance
        return (ratio - 1 - ratio.log() + (self.mean - other.mean).square() / other.variance) / 2

    def discretized_log_prob(self, x: Tensor) -> Tensor:
        """Log of the mass on [x − 1/255, x + 1/255] for each dimension; the end bins reach to ±∞ (eq. 13)."""
        std = self.variance.sqrt()
        offset = x - self.mean
        # Mirror each bin into the lower tail, where log Φ keeps its precision.
        upper = log_ndtr((HALF_BIN - offset.abs()) / std)
        lower = log_ndtr((-HALF_BIN - offset.abs()) / std)
        gap = (lower - upper).clamp(max=-torch.finfo(upper.dtype).tiny)
        inner = upper + torch.log(-torch.expm1(gap))
        end = log_ndtr((HALF_BIN - x.sign() * offset) / std)
        return torch.where(x.abs() > 1 - HALF_BIN, end, inner)


def log_ndtr(x: Tensor) -> Tensor:
    """log Φ(x). Apple's GPUs have no kernel for it."""
    return torch.special.log_ndtr(x.cpu() if x.device.type == "mps" else x).to(x.device)
