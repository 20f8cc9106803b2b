"""The paper's sampler, and DDIM, which is the same step with less noise."""

from dataclasses import replace

from torch import Tensor

from ddpm_hf.process import Process
from ddpm_hf.runtime.seeds import Generators
from ddpm_hf.sampling.solvers.base import Denoise, Solver, Step


class Ancestral(Solver):
    """Algorithm 2: draws each state from the reverse Gaussian, with the model's σ²."""

    def step(self, denoise: Denoise, x: Tensor, i: int) -> Step:
        clipped = self.process.clipped(denoise(x, self.times[i]))
        following = self.process.step(clipped, x, self.path[i], self.generator)
        return Step(following, clipped.x0)


class DDIM(Ancestral):
    """Song et al. 2021. Its noise is η times the posterior's, whatever variance the model has."""

    default_grid = "quadratic"
    default_steps = 50

    def __init__(self, process: Process, generator: Generators = None, eta: float = 0.0) -> None:
        quieter = replace(process, eta=eta)
        super().__init__(replace(quieter, given_variance=quieter.posterior_variance[1:]), generator)
