"""Which terms of the bound to evaluate, and how to weigh them so that the sum stays unbiased."""

import torch
from torch import Tensor

from ddpm_hf.gaussian import Gaussian
from ddpm_hf.process import Process, to_bits


def variance_terms(process: Process) -> Tensor:
    """The part of each L_{t−1} that needs no network: the KL between Gaussians with equal means, in bits/dim."""
    terms = torch.zeros(len(process), dtype=torch.float64)
    if process.given_variance is not None or not process.learns_variance:
        posterior, reverse = process.posterior_variance[2:, None], process.reverse_variance[2:, None]
        terms[1:] = to_bits(Gaussian(terms[0], posterior).kl(Gaussian(terms[0], reverse)))
    return terms


def expected_visits(process: Process, budget: int) -> Tensor:
    """How often each t is evaluated on average: in proportion to its likely size, and at most once.

    The size follows how a trained model's error falls with the signal-to-noise ratio. A poor guess adds variance, but
    never bias.
    """
    snr = process.snr[1:].clamp(min=1e-5)
    error = 1 / (2 + 22 * snr**0.75)
    if process.clip is None:
        error += 2e-3 / snr  # Nothing limits how far an error in ε is amplified.
    size = process.posterior_x0[1:].square() / process.reverse_variance[1:] * error
    size[0] = size[1:].sum().clamp(min=1e-12)  # The decoder is about half of the bound.
    certain = torch.zeros(len(size), dtype=torch.bool)
    while True:
        visits = torch.where(certain, 1.0, size * (budget - certain.sum()) / size[~certain].sum())
        if not (visits > 1).any():
            return visits
        certain |= visits > 1


def draw_terms(visits: Tensor, generator: torch.Generator) -> Tensor:
    """One t from each stratum of one expected visit."""
    edges = visits.cumsum(0)
    budget = round(float(edges[-1]))
    offsets = torch.rand(budget, generator=generator, dtype=torch.float64)
    # Mirroring each draw in the next stratum cancels the trend across both.
    offsets[1::2] = 1 - offsets[: budget - 1 : 2]
    return torch.searchsorted(edges, torch.arange(budget) + offsets).clamp(max=len(visits) - 1) + 1
