"""Distances between two sets of features, (count, dimensions) each. Memory beyond the features is bounded."""

import torch
from torch import Tensor

from ddpm_hf.data.neighbours import BLOCK, nearest

KID_SUBSETS, KID_SUBSET_SIZE = 50, 1000
NEIGHBOURS = 3


def _moments(features: Tensor) -> tuple[Tensor, Tensor]:
    mean = torch.stack([block.double().sum(0) for block in features.split(BLOCK)]).sum(0) / len(features)
    scatter = torch.zeros(len(mean), len(mean), dtype=torch.float64)
    for block in features.split(BLOCK):
        scatter += (block - mean).T @ (block - mean)
    return mean, scatter / (len(features) - 1)


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """‖μ₁ − μ₂‖² + tr(Σ₁ + Σ₂ − 2 (Σ₁ Σ₂)^½), between Gaussians fitted to each set."""
    (mean, covariance), (other_mean, other) = _moments(first), _moments(second)
    values, vectors = torch.linalg.eigh(covariance)
    root = vectors * values.clamp(min=0).sqrt()
    # rootᵀ Σ₂ root is symmetric, and has the eigenvalues of Σ₁ Σ₂.
    shared = torch.linalg.eigvalsh(root.T @ other @ root).clamp(min=0).sqrt().sum()
    return float((mean - other_mean).square().sum() + covariance.trace() + other.trace() - 2 * shared)


def squared_mmd(first: Tensor, second: Tensor) -> float:
    """The unbiased estimate under the kernel (x·y / d + 1)³ (Bińkowski et al. 2018)."""

    def kernel(a: Tensor, b: Tensor) -> Tensor:
        return (a.double() @ b.double().T / a.shape[1] + 1) ** 3

    def within(a: Tensor) -> Tensor:
        return kernel(a, a).fill_diagonal_(0).sum() / (len(a) * (len(a) - 1))

    return float(within(first) + within(second) - 2 * kernel(first, second).mean())


def kid(first: Tensor, second: Tensor) -> tuple[float, float]:
    """The mean and standard deviation of the squared MMD over subsets of at most half of each set."""
    generator = torch.Generator().manual_seed(0)

    def subset(features: Tensor) -> Tensor:
        return features[torch.randperm(len(features), generator=generator)[: min(KID_SUBSET_SIZE, len(features) // 2)]]

    estimates = torch.tensor([squared_mmd(subset(first), subset(second)) for _ in range(KID_SUBSETS)])
    return float(estimates.mean()), float(estimates.std())


def coverage(features: Tensor, manifold: Tensor) -> float:
    """The share of `features` within some point's third-neighbour ball in `manifold` (Kynkäänniemi et al. 2019).

    Precision is the coverage of the samples by the real images, and recall is the reverse.
    """
    radii = nearest(manifold, manifold.split(BLOCK), NEIGHBOURS + 1)[0][:, -1]
    covered = torch.zeros(len(features), dtype=torch.bool)
    for centres, radius in zip(manifold.split(BLOCK), radii.split(BLOCK), strict=True):
        covered |= torch.cat([(torch.cdist(part, centres) <= radius).any(1) for part in features.split(BLOCK)])
    return float(covered.double().mean())
