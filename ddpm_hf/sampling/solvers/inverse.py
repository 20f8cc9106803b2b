"""The multistep solver in reverse: from an image to its noise."""

import numpy as np
from torch import Tensor

from ddpm_hf.process import Process
from ddpm_hf.sampling.solvers.base import Denoise, Step
from ddpm_hf.sampling.solvers.multistep import ORDER, Multistep
from ddpm_hf.sampling.timesteps import MAX_SIGMA


class Inverse(Multistep):
    """Starts from x_0 and ends at x_T, with one evaluation for each place on the grid."""

    def __init__(self, process: Process) -> None:
        super().__init__(process)
        self.path = [1, *range(1, len(process))]

    def step(self, denoise: Denoise, x: Tensor, i: int) -> Step:
        place = self.path[i]
        signal = float(self.process.signal[1])
        if i == 0:
            self.image = x
            x = signal * x
        x0 = self.process.clipped(denoise(x, self.times[i])).x0
        if place == 1:  # Sampling ends on the x̂_0 of x_1, so x_1 is moved by what that misses of the image.
            x = x + signal * (self.image - x0)
            x0 = self.image
        return Step(x, x0) if i == 0 else Step(self._climb(x, x0, place), x0)

    def _climb(self, x: Tensor, x0: Tensor, place: int) -> Tensor:
        """To the next place. A corrector brings the picture back no better."""
        if self.lam[place + 1] < -np.log(MAX_SIGMA) - 1:
            return self.process.marginal(x0, place + 1).sample(self.process.noise_of(x0, x, place))
        self.estimates[place] = x0
        self.estimates.pop(place - ORDER, None)
        return (x - self._integral(place + 1, list(self.estimates))) * self.sigma[place + 1] / self.sigma[place]
