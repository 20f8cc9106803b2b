"""The diffusers face of the process. Timesteps here are diffusers' indices: the paper's t − 1."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from diffusers import ConfigMixin, DDPMScheduler, SchedulerMixin
from diffusers.configuration_utils import register_to_config
from diffusers.schedulers.scheduling_ddpm import DDPMSchedulerOutput, rescale_zero_terminal_snr
from torch import Tensor

from ddpm_hf.config.choices import BETA_END, BETA_START, TIMESTEPS
from ddpm_hf.errors import UserError, whole_number
from ddpm_hf.gaussian import Gaussian
from ddpm_hf.process import Process, Time
from ddpm_hf.runtime.seeds import Generators
from ddpm_hf.sampling.timesteps import timestep_grid
from ddpm_hf.schedules import STOCK_NAMES, checked_betas, named_betas
from ddpm_hf.storage.stock import StockTwin, with_stock_defaults

# Stock's "_log" modes name the same distributions, and stock solvers write None for no choice.
_VARIANCE_NAMES = {"fixed_small_log": "fixed_small", "fixed_large_log": "fixed_large", None: "fixed_small"}
# With no signal at T, x̂_0 from ε would be a division by zero. Stock relies on clipping the infinity.
MAX_EPSILON_BETA = 1 - 1e-6
# Config key that marks a saved "trailing" spacing as a substitute for "linspace".
_LINSPACE_KEY = "_saved_from_linspace"


class DDPMPaperScheduler(StockTwin, SchedulerMixin, ConfigMixin):
    """The paper's forward and reverse processes, with the arguments of `DDPMScheduler`.

    Args:
        num_train_timesteps: T.
        beta_start: β_1.
        beta_end: β_T.
        beta_schedule: "linear", "cosine" or "quadratic", or a stock name. `trained_betas` overrides it.
        variance_type: "fixed_large" (σ² = β), "fixed_small" (σ² = β̃), "learned_range" or "learned_log".
        prediction_type: "epsilon", "sample" (x_0), "v_prediction" or "mean" (μ).
        clip_sample: whether x̂_0 is clipped to the data's range before it forms the reverse mean.

    Examples:
        >>> scheduler = DDPMPaperScheduler(beta_schedule="cosine")
        >>> scheduler.add_noise(points, torch.randn_like(points), torch.tensor(499))
    """

    stock_class = DDPMScheduler
    _compatibles = DDPMScheduler._compatibles
    order = 1
    init_noise_sigma = 1.0

    @register_to_config
    def __init__(
        self,
        num_train_timesteps: int = TIMESTEPS,
        beta_start: float = BETA_START,
        beta_end: float = BETA_END,
        beta_schedule: str = "linear",
        trained_betas: Sequence[float] | None = None,
        variance_type: str = "fixed_large",
        clip_sample: bool = True,
        prediction_type: str = "epsilon",
        thresholding: bool = False,
        dynamic_thresholding_ratio: float = 0.995,
        clip_sample_range: float = 1.0,
        sample_max_value: float = 1.0,
        timestep_spacing: str = "linspace",
        steps_offset: int = 0,
        rescale_betas_zero_snr: bool = False,
    ) -> None:
        beta_schedule = STOCK_NAMES.get(beta_schedule, beta_schedule)
        variance_type = _VARIANCE_NAMES.get(variance_type, variance_type)
        if trained_betas is None:
            betas = named_betas(beta_schedule, num_train_timesteps, beta_start, beta_end)
        else:
            betas = torch.as_tensor(trained_betas, dtype=torch.float64)
            trained_betas = betas.tolist()
            if num_train_timesteps == TIMESTEPS:  # Left at its default.
                num_train_timesteps = len(betas)
        betas = checked_betas(betas, num_train_timesteps)
        if rescale_betas_zero_snr:
            betas = rescale_zero_terminal_snr(betas)
        if prediction_type == "epsilon":
            betas = betas.clamp(max=MAX_EPSILON_BETA)
        self.register_to_config(
            num_train_timesteps=num_train_timesteps,
            beta_schedule=beta_schedule,
            trained_betas=trained_betas,
            variance_type=variance_type,
            # from_config drops the keys listed here. Only the spacing is better left to each solver.
            _use_default_values=["timestep_spacing"] if timestep_spacing == "linspace" else [],
        )
        self.process = Process(betas, prediction_type, variance_type, clip_sample_range if clip_sample else None)
        if thresholding:
            self.process = replace(self.process, clip=sample_max_value, quantile=dynamic_thresholding_ratio)
        self.betas = betas.float()
        self.alphas = (1 - betas).float()
        self.alphas_cumprod = self.process.alpha_bar[1:].float()
        self.set_timesteps(timesteps=range(num_train_timesteps - 1, -1, -1))

    @classmethod
    def extract_init_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        config = with_stock_defaults(config_dict, cls)
        if config.pop(_LINSPACE_KEY, False) and config["timestep_spacing"] == "trailing":
            config["timestep_spacing"] = "linspace"
        if "timestep_spacing" in config_dict.get("_use_default_values", ()) or "timestep_spacing" not in config_dict:
            config.pop("timestep_spacing", None)  # Stock's default grid does not start at T.
        return super().extract_init_dict(config, **kwargs)

    def _stock_entries(self) -> dict[str, Any]:
        entries = super()._stock_entries()
        if self.config.timestep_spacing == "linspace":
            # diffusers' DDIM always steps by T // n, which does not match the "linspace" timesteps.
            entries |= {"timestep_spacing": "trailing", _LINSPACE_KEY: True}
        return entries

    def __len__(self) -> int:
        return len(self.process)

    def marginal(self, original_samples: Tensor, timesteps: Time) -> Gaussian:
        """q(x_t | x_0)."""
        return self.process.marginal(original_samples, self._time(timesteps, original_samples))

    def posterior(self, original_samples: Tensor, sample: Tensor, timesteps: Time) -> Gaussian:
        """q(x_{t−1} | x_t, x_0)."""
        return self.process.posterior(original_samples, sample, self._time(timesteps, sample))

    def reverse(self, model_output: Tensor, sample: Tensor, timesteps: Time) -> Gaussian:
        """p(x_{t−1} | x_t), from the network's output at `sample`."""
        t = self._time(timesteps, sample)
        return self.process.reverse(self.process.predict(model_output, sample, t), sample, t)

    def decoder_log_likelihood(self, original_samples: Tensor, model_output: Tensor, sample: Tensor) -> Tensor:
        """log p(x_0 | x_1) in nats for each dimension, from the network's output at `sample` = x_1."""
        return self.reverse(model_output, sample, 0).discretized_log_prob(original_samples)

    def add_noise(self, original_samples: Tensor, noise: Tensor, timesteps: Time) -> Tensor:
        return self.marginal(original_samples, timesteps).sample(noise).to(original_samples.dtype)

    def get_velocity(self, sample: Tensor, noise: Tensor, timesteps: Time) -> Tensor:
        """v = √ᾱ_t ε − √(1 − ᾱ_t) x_0: the forward formula, a quarter turn on."""
        return self.add_noise(noise, -sample, timesteps)

    def scale_model_input(self, sample: Tensor, timestep: Time | None = None) -> Tensor:
        return sample

    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: str | torch.device | None = None,
        timesteps: Sequence[int] | None = None,
    ) -> None:
        """Choose the chain that `step` walks: a number of steps, or a descending list of timesteps."""
        grid = timestep_grid(self.process, num_inference_steps, "uniform" if timesteps is None else timesteps)
        if timesteps is None and self.config.timestep_spacing != "linspace":
            stock = DDPMScheduler.from_config(self.config)
            stock.set_timesteps(len(grid))
            grid = timestep_grid(self.process, None, stock.timesteps[: len(grid)])
        self.num_inference_steps = len(grid)
        self.timesteps = torch.from_numpy(np.array(grid[::-1]) - 1).to(device)
        self._chain = replace(self.process, grid=grid)

    def step(
        self,
        model_output: Tensor,
        timestep: Time,
        sample: Tensor,
        generator: Generators = None,
        return_dict: bool = True,
    ) -> DDPMSchedulerOutput | tuple[Tensor, Tensor]:
        """One step of Algorithm 2, from `timestep` to the next of `self.timesteps`."""
        index = whole_number(timestep, "A timestep")
        if index < 0 or index + 1 not in self._chain.timesteps:
            raise UserError(f"Timestep {index} is not in scheduler.timesteps. Call set_timesteps first.")
        t = self._chain.timesteps.index(index + 1)
        prediction = self._chain.predict(model_output, sample, t)
        previous = self._chain.step(prediction, sample, t, generator).to(sample.dtype)
        x0 = prediction.x0.to(sample.dtype)
        return DDPMSchedulerOutput(previous, x0) if return_dict else (previous, x0)

    def _time(self, timesteps: Time, like: Tensor) -> Tensor:
        index = torch.as_tensor(timesteps)
        if index.is_floating_point() and (index != index.round()).any():
            raise UserError(f"Timesteps are whole numbers from 0 to {len(self) - 1}, not fractions. Round them first.")
        # A negative index would wrap round in silence. On a GPU the check would stall a training loop.
        if index.is_cpu and ((index < 0) | (index >= len(self))).any():
            raise UserError(f"Timesteps run from 0 to {len(self) - 1}: the paper's t minus one.")
        return index.to(like.device, torch.long) + 1
