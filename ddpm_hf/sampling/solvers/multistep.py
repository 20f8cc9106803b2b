"""A predictor-corrector for the probability-flow ODE."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from ddpm_hf.process import Prediction, Process
from ddpm_hf.runtime.seeds import Generators
from ddpm_hf.sampling.solvers.base import Denoise, Solver, Step, weighted_sum
from ddpm_hf.sampling.timesteps import MAX_SIGMA

ORDER = 3
POINTS, MASSES = np.polynomial.legendre.leggauss(16)


class Multistep(Solver):
    """Takes one evaluation a step.

    With λ = log(α/σ), the ODE is d(x/σ) = e^λ x̂_0 dλ. Each step integrates a polynomial through the latest x̂_0,
    and the next evaluation first redoes that step with its own x̂_0 added. It is of UniPC's family, but stock UniPC
    takes no custom grid.
    """

    def __init__(self, process: Process, generator: Generators = None, clip: bool = True) -> None:
        super().__init__(replace(process, eta=0.0), generator)
        self.clip = clip
        self.sigma = process.noise_variance.sqrt().tolist()
        self.lam = process.snr.log().div(2).numpy()
        self.estimates: dict[int, Tensor] = {}
        self.to_correct: tuple[Tensor, list[int]] | None = None
        """The last step's integral, and the nodes that it was made from."""

    def step(self, denoise: Denoise, x: Tensor, i: int) -> Step:
        return self.integrate(denoise(x, self.times[i]), x, self.path[i])

    def integrate(self, prediction: Prediction, x: Tensor, t: int) -> Step:
        """From the place `t` on the grid to the next."""
        is_far_out = self.lam[t] < -np.log(MAX_SIGMA) - 1
        if self.clip or is_far_out:
            prediction = self.process.clipped(prediction)
        x0 = prediction.x0
        if t == 1:
            return Step(x0, x0)
        self.estimates[t] = x0
        self.estimates.pop(t + ORDER + 1, None)
        if self.to_correct is not None:
            predicted, nodes = self.to_correct
            # Adding the difference keeps any edit that a callback made to x.
            x = x + self._integral(t + 1, [t, *nodes]) - predicted
        if is_far_out:  # An estimate from so far out would only bend the polynomial.
            del self.estimates[t]
            return Step(self.process.posterior(x0, x, t).mean, x0)
        # High orders overshoot on the long strides at the end.
        nodes = sorted(self.estimates)[: min(ORDER, t)]
        integral = self._integral(t, nodes)
        self.to_correct = (integral, nodes)
        return Step(self.sigma[t - 1] / self.sigma[t] * x + integral, x0)

    def _integral(self, t: int, nodes: list[int]) -> Tensor:
        """σ_{t−1} ∫ e^λ x̂_0 dλ from t to t − 1, for the polynomial through the estimates at `nodes`."""
        stride = self.lam[t - 1] - self.lam[t]
        points = (POINTS + 1) / 2
        density = self.sigma[t - 1] * np.exp(self.lam[t] + stride * points) * MASSES * stride / 2
        known = np.vander((self.lam[nodes] - self.lam[t]) / stride)
        weights = np.linalg.solve(known.T, density @ np.vander(points, len(nodes)))
        return weighted_sum(weights.tolist(), [self.estimates[node] for node in nodes])
