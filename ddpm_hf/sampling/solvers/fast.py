"""The default for few steps."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ddpm_hf.config.choices import FAST_STEPS
from ddpm_hf.config.spelling import get_logger
from ddpm_hf.process import mean_per_sample, per_sample
from ddpm_hf.runtime.seeds import derive_generator
from ddpm_hf.runtime.transfer import to_device
from ddpm_hf.sampling.solvers.base import Denoise, Step
from ddpm_hf.sampling.solvers.multistep import Multistep

logger = get_logger(__name__)
# The RMS of the first x̂_0 in units of the data's range, and the error in ε that it implies. The paper's network
# gives about 1 and 0.006, and a few minutes of training 5 and 0.03.
MAX_X0 = 2.0
MAX_EPSILON_ERROR = 0.0125
MAX_DEVIATIONS = 5


class Fast(Multistep):
    """The multistep solver, except where the first evaluation shows that the network cannot follow the ODE.

    A barely trained network misjudges the mean and scale of x_T. Along the ODE it meets the same noise at every step,
    so the same error builds up into blotches, which fresh noise averages out. Such an image takes DDIM's steps with
    η = 1 instead, on noise that is its own x_T reshuffled: the result is still a function of x_T alone.
    """

    default_grid = "tuned"
    default_steps = FAST_STEPS
    needs_noise: Tensor | None = None
    """Which samples cannot follow the ODE, if any."""

    @property
    def renoised(self) -> int:
        return 0 if self.needs_noise is None else int(self.needs_noise.sum())

    def step(self, denoise: Denoise, x: Tensor, i: int) -> Step:
        prediction = denoise(x, self.times[i])
        if i == 0 and self.process.clip is not None:
            self._judge(_rms(prediction.x0) / self.process.clip, x)
        following, x0 = self.integrate(prediction, x, self.path[i])
        if self.needs_noise is None or x0 is None:
            return Step(following, x0)
        renoised = self.noisy_process.posterior(x0, x, self.path[i]).sample(self._reshuffled(i).view(x.shape))
        return Step(renoised.where(self.needs_noise, following), x0)

    def _judge(self, first_size: Tensor, first_state: Tensor) -> None:
        epsilon_error = first_size * float(self.process.snr[self.path[0]].sqrt())
        # An image's inverted noise is often fainter than any draw, and then a large x̂_0 is no fault of the network's.
        is_a_draw = (_rms(first_state) - 1).abs() < MAX_DEVIATIONS / math.sqrt(2 * first_state[0].numel())
        is_misjudged = is_a_draw & (first_size > MAX_X0) & (epsilon_error > MAX_EPSILON_ERROR)
        if is_misjudged.any():
            logger.warning("This model is too little trained to follow its ODE, so fast takes DDIM's steps with η = 1.")
            self.needs_noise = is_misjudged
            self.first_noise = (first_state / _rms(first_state).clamp(min=1e-9)).reshape(len(first_state), -1)
            self.noisy_process = replace(self.process, eta=1.0)

    def _reshuffled(self, i: int) -> Tensor:
        generator = derive_generator(i, "reshuffle")
        count = self.first_noise.shape[1]
        order = torch.randperm(count, generator=generator)
        signs = torch.randint(2, (count,), generator=generator) * 2 - 1
        device = self.first_noise.device
        return self.first_noise[:, to_device(order, device)] * to_device(signs, device)


def _rms(x: Tensor) -> Tensor:
    return per_sample(mean_per_sample(x.square()).sqrt(), x)
