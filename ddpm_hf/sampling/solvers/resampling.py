"""RePaint's resampling (Lugmayr et al. 2022)."""

from torch import Tensor

from ddpm_hf.runtime.seeds import Generators, noise_like
from ddpm_hf.sampling.solvers.base import Denoise, Solver, Step


class Resampling(Solver):
    """Walks each stretch of `jump` steps `resamples` times, with a `solver` that remembers no earlier step."""

    def __init__(self, solver: Solver, jump: int, resamples: int, generator: Generators) -> None:
        super().__init__(solver.process, generator)
        self.solver = solver
        stretches = [self.path[i : i + jump] for i in range(0, len(self.path), jump)]
        repeated = [place for stretch in stretches[:-1] for place in stretch * resamples]
        self.path = repeated + stretches[-1]

    def step(self, denoise: Denoise, x: Tensor, i: int) -> Step:
        x, x0 = self.solver.step(denoise, x, len(self.process) - self.path[i])
        reached = self.path[i] - 1
        if reached > 0 and self.path[i + 1] > reached:
            x = self.process.transition(x, reached, self.path[i + 1]).sample(noise_like(x, self.generator))
        return Step(x, x0)
