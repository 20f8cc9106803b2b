"""A solver whose numbers `sampling.fitting` has fitted to one model."""

from torch import Tensor

from ddpm_hf.process import Process
from ddpm_hf.sampling.solvers.base import Denoise, Solver, Step, weighted_sum


class Fitted(Solver):
    """Each step is a weighted sum of the state and of every x̂_0 so far."""

    def __init__(self, process: Process, coefficients: list[list[float]]) -> None:
        super().__init__(process)
        self.coefficients = coefficients
        self.estimates: list[Tensor] = []

    def weights(self, terms: list[Tensor], i: int) -> list[float]:
        return self.coefficients[i]

    def step(self, denoise: Denoise, x: Tensor, i: int) -> Step:
        self.estimates.append(denoise(x, self.times[i]).x0)
        terms = [x, *self.estimates]
        return Step(weighted_sum(self.weights(terms, i), terms), self.estimates[-1])
