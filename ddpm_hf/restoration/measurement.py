"""Restoration from a linear measurement with noise: guidance that makes each x̂_0 agree with it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ddpm_hf.conditioning import UNCONDITIONAL, Condition
from ddpm_hf.denoiser import Denoiser
from ddpm_hf.process import Prediction, per_sample
from ddpm_hf.sampling.guidance import Guidance

type Operator = Callable[[Tensor], Tensor]
# 1 / the variance of pixels on [−1, 1], which bounds that of x_0 given x_t.
DATA_PRECISION = 4.0
# The RMS of a probe, as a share of the noise in x_t. A much smaller one would drown in bf16's rounding.
PROBE_SIZE = 0.3
MOST_ITERATIONS = 50
TOLERANCE = 1e-3
TINY = 1e-20


class Measurement(NamedTuple):
    """y = A x + noise, for a batch x in the model's units."""

    operator: Operator
    """A: linear, differentiable, and for each sample alone."""
    values: Tensor
    """y, with a row for each sample."""
    noise: float = 0.0
    """The standard deviation of the noise in y."""

    @classmethod
    def of_pixels(cls, x: Tensor, is_known: Tensor) -> Measurement:
        """The pixels of `x` where `is_known` is 1."""
        return cls(lambda x: x * is_known, x * is_known)

    def nearest(self, x: Tensor, variance: Tensor | float) -> Tensor:
        """The mean given y of data that is N(x, variance · I). With no noise it is the nearest point that gives y."""
        predicted, pull_back = torch.func.vjp(self.operator, x)[:2]
        damping = per_sample(torch.as_tensor(self.noise**2 / variance, device=x.device), predicted)
        weights = _solve(lambda v: self.operator(pull_back(v)[0]) + damping * v, self.values - predicted)
        return x + pull_back(weights)[0]


class Measured(Guidance):
    """Moves each x̂_0 to agree with a measurement, as DDNM (Wang et al. 2023) and DiffPIR (Zhu et al. 2023) do.

    Args:
        denoiser: the model.
        measurement: what is known of x_0.
        probes: spend a second evaluation on moving the unmeasured part as well. The covariance of x_0 given x_t is
            proportional to the denoiser's Jacobian (Rozet et al. 2024), which a difference of two evaluations applies.

    Examples:
        >>> from ddpm_hf.restoration import Measured, Measurement
        >>> first_is_one = Measurement(lambda x: x[:, :1], torch.ones(100, 1))
        >>> sample(Measured(denoiser, first_is_one, probes=True), torch.randn(100, 2), "ddim", eta=1)
    """

    def __init__(self, denoiser: Denoiser, measurement: Measurement, probes: bool = False) -> None:
        super().__init__(denoiser)
        self.measurement = measurement
        self.probes = probes

    def forward(self, xt: Tensor, t: float | Tensor, condition: Condition = UNCONDITIONAL) -> Prediction:
        prediction = self.denoiser(xt, t, condition)
        if self.probes:
            prediction = prediction._replace(x0=self._probed(prediction.x0, xt, t, condition))
        variance = 1 / (self._at("snr", t, xt) + DATA_PRECISION)
        return prediction._replace(x0=self.measurement.nearest(self.process.clipped(prediction).x0, variance))

    def _probed(self, x0: Tensor, xt: Tensor, t: float | Tensor, condition: Condition) -> Tensor:
        """One least-squares step towards x̂_0 + C Aᵀ (A C Aᵀ + σ² I)⁻¹ (y − A x̂_0)."""
        operator, values, noise = self.measurement
        predicted, pull_back = torch.func.vjp(operator, x0)[:2]
        residual = values - predicted
        (direction,) = pull_back(residual)
        noise_variance = self._at("noise_variance", t, xt)
        mean_square = per_sample(_dot(direction, direction), xt) / xt[0].numel()
        size = PROBE_SIZE * (noise_variance / (mean_square + TINY)).sqrt()
        slope = (self.denoiser(xt + size * direction, t, condition).x0 - x0) / size
        change = slope * noise_variance / self._at("signal", t, xt).clamp(min=1e-4)
        effect = operator(change) + noise**2 * residual
        return x0 + per_sample(_dot(residual, effect) / (_dot(effect, effect) + TINY), xt) * change

    def _at(self, table: str, t: float | Tensor, like: Tensor) -> Tensor:
        return self.process.at(table, t if isinstance(t, Tensor) else round(t), like)


def _solve(matrix: Operator, target: Tensor) -> Tensor:
    """By conjugate gradients, for each sample. One that has converged stops, so the batch changes no result."""
    solution = torch.zeros_like(target)
    residual = direction = target
    size = _dot(residual, residual)
    enough = TOLERANCE**2 * size
    for _ in range(MOST_ITERATIONS):
        if not (is_open := size > enough).any():
            break
        image = matrix(direction)
        step = per_sample((size / (_dot(direction, image) + TINY)).where(is_open, 0), target)
        solution = solution + step * direction
        residual = residual - step * image
        previous, size = size, _dot(residual, residual)
        direction = residual + per_sample(size / (previous + TINY), target) * direction
    return solution


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).reshape(len(first), -1).sum(1)
