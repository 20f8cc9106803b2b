"""The one reverse loop, the solvers that it steps with, and what is built on it."""

from ddpm_hf.sampling.autoguidance import Autoguidance
from ddpm_hf.sampling.chain import Chain, State, reverse_chain, sample
from ddpm_hf.sampling.guidance import ClassGuidance, Guidance
from ddpm_hf.sampling.options import SolverOptions
from ddpm_hf.sampling.solvers import Solver, Step

__all__ = [
    "Autoguidance",
    "Chain",
    "ClassGuidance",
    "Guidance",
    "Solver",
    "SolverOptions",
    "State",
    "Step",
    "reverse_chain",
    "sample",
]
