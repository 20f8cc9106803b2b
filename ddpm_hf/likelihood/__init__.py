"""The variational bound in bits/dim, and the reverse variances that minimise it."""

from ddpm_hf.likelihood.bound import Bound, bits_per_dim, join_shares, variational_bound
from ddpm_hf.likelihood.probes import Examples, Scorer
from ddpm_hf.likelihood.variance import fit_variance, with_variance

__all__ = [
    "Bound",
    "Examples",
    "Scorer",
    "bits_per_dim",
    "fit_variance",
    "join_shares",
    "variational_bound",
    "with_variance",
]
