"""Any diffusers scheduler, called the way that it expects."""

import inspect
from collections.abc import Callable
from typing import Any

from diffusers import DDPMScheduler, SchedulerMixin
from torch import Tensor

from ddpm_hf.errors import UserError
from ddpm_hf.process import Prediction, Process
from ddpm_hf.runtime.seeds import Generators
from ddpm_hf.sampling.solvers.base import Denoise, Solver, Step


class Stock(Solver):
    """Walks the timesteps that have been set on `scheduler`."""

    default_steps = 50

    def __init__(self, process: Process, generator: Generators, scheduler: SchedulerMixin, eta: float | None) -> None:
        super().__init__(process, generator)
        self.scheduler = scheduler
        self.noise_scale = scheduler.init_noise_sigma
        self.times = [index + 1 for index in scheduler.timesteps.tolist()]
        self.options: dict[str, Any] = {}
        if has_parameter(scheduler.step, "generator"):
            self.options["generator"] = generator
        if eta is not None:
            if not has_parameter(scheduler.step, "eta"):
                raise UserError(f"{type(scheduler).__name__} takes no eta. Leave it out, or use sampler='ddim'.")
            self.options["eta"] = eta

    def step(self, denoise: Denoise, x: Tensor, i: int) -> Step:
        index = self.scheduler.timesteps[i]
        xt = self.scheduler.scale_model_input(x, index)
        prediction = denoise(xt, self.times[i])
        if not isinstance(self.scheduler, DDPMScheduler):  # The others have no use for a learned variance.
            prediction = Prediction(prediction.x0)
        output = self.process.network_output(prediction, xt, round(self.times[i]))
        result = self.scheduler.step(output, index, x, **self.options)
        return Step(result.prev_sample, result.get("pred_original_sample"))


def has_parameter(function: Callable[..., object], name: str) -> bool:
    return name in inspect.signature(function).parameters
