"""Ways to step a chain, a file each."""

from ddpm_hf.sampling.solvers.ancestral import DDIM, Ancestral
from ddpm_hf.sampling.solvers.base import Denoise, Solver, Step
from ddpm_hf.sampling.solvers.fast import Fast
from ddpm_hf.sampling.solvers.fitted import Fitted
from ddpm_hf.sampling.solvers.inverse import Inverse
from ddpm_hf.sampling.solvers.multistep import Multistep
from ddpm_hf.sampling.solvers.renoising import Renoising
from ddpm_hf.sampling.solvers.resampling import Resampling
from ddpm_hf.sampling.solvers.stock import Stock

__all__ = [
    "DDIM",
    "Ancestral",
    "Denoise",
    "Fast",
    "Fitted",
    "Inverse",
    "Multistep",
    "Renoising",
    "Resampling",
    "Solver",
    "Step",
    "Stock",
]
