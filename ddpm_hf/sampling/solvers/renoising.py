"""The sampler for restoration."""

from collections.abc import Callable

from torch import Tensor

from ddpm_hf.process import Process
from ddpm_hf.sampling.solvers.base import Denoise, Solver, Step


class Renoising(Solver):
    """Adds all-new noise to each x̂_0 while the noise is high, and then takes DDIM's steps with η = 1.

    New noise lets the drawn part of a picture settle in with the measured part. To the end, it smooths texture away.

    Args:
        process: on the grid to walk.
        noise: draws standard normal noise like a tensor.
        fresh_above: a ratio of noise to signal.
    """

    def __init__(self, process: Process, noise: Callable[[Tensor], Tensor], fresh_above: float) -> None:
        super().__init__(process)
        self.noise = noise
        self.fresh_above = fresh_above

    def start(self, guess: Tensor) -> Tensor:
        """The first state, for a rough guess of x_0."""
        return self.process.marginal(guess, self.path[0]).sample(self.noise(guess))

    def step(self, denoise: Denoise, x: Tensor, i: int) -> Step:
        x0 = self.process.clipped(denoise(x, self.times[i])).x0
        place = self.path[i]
        if place == 1:
            return Step(x0, x0)
        is_fresh = self.process.noise_to_signal[place] > self.fresh_above
        following = self.process.marginal(x0, place - 1) if is_fresh else self.process.posterior(x0, x, place)
        return Step(following.sample(self.noise(x)), x0)
