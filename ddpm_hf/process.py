"""The diffusion process: everything that depends on the schedule. It calls no network.

Here t runs from 1 to T as in the paper, and is an int or a tensor with one entry for each sample.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, get_args

import torch
from torch import Tensor
from torch.nn.functional import pad

from ddpm_hf.config.choices import PredictionType
from ddpm_hf.errors import UserError
from ddpm_hf.gaussian import Gaussian
from ddpm_hf.runtime.seeds import Generators, noise_like
from ddpm_hf.schedules import checked_betas, named_betas
from ddpm_hf.storage.identity import tensor_digest

Time = int | Tensor
PREDICTIONS = get_args(PredictionType)
FIXED_VARIANCES = ("fixed_large", "fixed_small")
LEARNED_VARIANCES = ("learned_log", "learned_range", "learned")


class Prediction(NamedTuple):
    """A network's output, decoded.

    Examples:
        >>> prediction = denoiser(torch.randn(4, 2), 500)
        >>> prediction._replace(x0=prediction.x0.clamp(-1, 1))
    """

    x0: Tensor
    """x̂_0."""
    variance_output: Tensor | None = None
    """The part of the output that gives σ², if the network learns it."""


@dataclass(frozen=True, eq=False)
class Process:
    """A DDPM's forward and reverse chains, for data of any shape.

    Every table is float64, is indexed by t, and has an entry for t = 0. `Process()` has the paper's schedule.

    In its methods, `x0` and `xt` are batches of one shape, (batch, ...). `t` is an int, or a tensor (batch,).

    Examples:
        >>> process = Process(prediction_type="v_prediction", clip=1.0)
        >>> xt = process.marginal(points, 500).sample(torch.randn_like(points))
        >>> posterior = process.posterior(points, xt, 500)
        >>> reverse = process.reverse(denoiser(xt, 500), xt, 500)
        >>> posterior.kl(reverse)
    """

    betas: Tensor = field(default_factory=named_betas)
    """β_1 … β_T of the schedule that the network was trained on. To look one up by t, use `beta[t]`."""
    prediction_type: str = "epsilon"
    """What the network predicts: "epsilon", "sample" (x_0), "v_prediction" or "mean" (μ)."""
    variance_type: str = "fixed_large"
    """σ² is β ("fixed_large"), β̃ ("fixed_small"), or the network's ("learned_log" or "learned_range")."""
    clip: float | None = None
    """In sampling and in the bound, x̂_0 is clipped to ±clip. The paper has 1, for images on [−1, 1]."""
    quantile: float | None = None
    """If set, x̂_0 is scaled by this quantile of its magnitude, at most `clip` (dynamic thresholding)."""
    grid: tuple[int, ...] | None = None
    """The ascending timesteps of a shorter chain with the same marginals. Its step t is timestep grid[t − 1]."""
    eta: float = 1.0
    """Scales the posterior's noise: 1 is the paper's chain and 0 is DDIM."""
    given_variance: Tensor | None = None
    """σ_1² … σ_T², which take the place of `variance_type`."""
    _copies: dict[tuple[str, torch.device, torch.dtype], Tensor] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "betas", checked_betas(self.betas, len(self.betas)))
        if self.prediction_type not in PREDICTIONS:
            raise UserError(f"Unknown prediction_type {self.prediction_type!r}. Use one of {PREDICTIONS}.")
        if self.variance_type not in (known := FIXED_VARIANCES + LEARNED_VARIANCES):
            raise UserError(f"Unknown variance_type {self.variance_type!r}. Use one of {known}.")

    def __len__(self) -> int:
        return len(self.timesteps) - 1

    @property
    def learns_variance(self) -> bool:
        return self.variance_type in LEARNED_VARIANCES

    @cached_property
    def id(self) -> str:
        """Changes with the schedule, or with how the network's output becomes x̂_0."""
        reading = (self.prediction_type, self.clip and float(self.clip), self.quantile)
        return tensor_digest({repr(reading): self.betas}, torch.float32)[:8]

    # Tables

    @cached_property
    def timesteps(self) -> list[int]:
        return [0, *(self.grid or range(1, len(self.betas) + 1))]

    @cached_property
    def alpha_bar(self) -> Tensor:
        return pad(torch.cumprod(1 - self.betas, 0), (1, 0), value=1.0)[self.timesteps]

    @cached_property
    def beta(self) -> Tensor:
        betas = self.betas if self.grid is None else 1 - self.alpha_bar[1:] / self.alpha_bar[:-1]
        return pad(betas, (1, 0))

    @cached_property
    def signal(self) -> Tensor:
        """√ᾱ_t."""
        return self.alpha_bar.sqrt()

    @cached_property
    def noise_variance(self) -> Tensor:
        """1 − ᾱ_t."""
        return 1 - self.alpha_bar

    @cached_property
    def snr(self) -> Tensor:
        """ᾱ_t / (1 − ᾱ_t), which is also ‖ε − ε̂‖² / ‖x_0 − x̂_0‖²."""
        return self.alpha_bar / self.noise_variance

    @cached_property
    def noise_to_signal(self) -> Tensor:
        """The standard deviation of the noise in x_t / √ᾱ_t."""
        return self.snr.rsqrt()

    def nearest_time(self, noise_to_signal: Tensor) -> Tensor:
        """The t whose noise is nearest to each of these."""
        return (self.noise_to_signal[1:] - noise_to_signal[:, None]).abs().argmin(1) + 1

    @cached_property
    def posterior_variance(self) -> Tensor:
        """η² β̃_t (eq. 7)."""
        return pad(self.eta**2 * self.beta[1:] * self.noise_variance[:-1] / self.noise_variance[1:], (1, 0))

    @cached_property
    def posterior_xt(self) -> Tensor:
        """The weight of x_t in μ̃_t: the share of its noise that is kept. For η = 1 it is eq. 7's."""
        kept = (self.noise_variance[:-1] - self.posterior_variance[1:]).clamp(min=0)
        return pad((kept / self.noise_variance[1:]).sqrt(), (1, 0))

    @cached_property
    def posterior_x0(self) -> Tensor:
        """The weight of x_0 in μ̃_t."""
        return pad(self.signal[:-1] - self.posterior_xt[1:] * self.signal[1:], (1, 0))

    @cached_property
    def small_variance(self) -> Tensor:
        return self._with_decoder_variance(self.posterior_variance)

    @cached_property
    def large_variance(self) -> Tensor:
        return self._with_decoder_variance(self.beta)

    @cached_property
    def reverse_variance(self) -> Tensor:
        """σ_t², where the network does not give it."""
        if self.given_variance is not None:
            return pad(self.given_variance, (1, 0))
        return self.large_variance if self.variance_type == "fixed_large" else self.small_variance

    @cached_property
    def loss_weight(self) -> Tensor:
        """w_t, for which L_{t−1} = w_t ‖ε − ε̂‖² up to a constant (eq. 12)."""
        return self.posterior_x0.square() / (2 * self.reverse_variance * self.snr)

    @cached_property
    def output_weights(self) -> Tensor:
        """(a_t, b_t) in each row, for which x̂_0 = a_t x_t + b_t · output."""
        noise = self.noise_variance.sqrt()
        if self.prediction_type == "epsilon":
            weights = [1 / self.signal, -noise / self.signal]
        elif self.prediction_type == "v_prediction":
            weights = [self.signal, -noise]
        elif self.prediction_type == "sample":
            weights = [torch.zeros_like(noise), torch.ones_like(noise)]
        else:  # μ is the mean of one step of the chain that the network was trained on.
            trained = replace(self, grid=None, eta=1.0)
            x0 = trained.posterior_x0[self.timesteps]
            xt = trained.posterior_xt[self.timesteps]
            weights = [-xt / x0, 1 / x0]
        return torch.stack(weights, 1)

    def _with_decoder_variance(self, variance: Tensor) -> Tensor:
        # β̃_1 is zero, so the authors' decoder borrows β̃_2 under both choices.
        table = variance.clone()
        table[1] = self.posterior_variance[2] if len(self) > 1 else self.beta[1]
        return table

    def at(self, table: str, t: Time, like: Tensor) -> Tensor:
        """The named table's entries at t, in float32 or better, shaped to broadcast against the batch `like`."""
        dtype = torch.promote_types(like.dtype, torch.float32)
        key = (table, like.device, dtype)
        if key not in self._copies:
            with torch.inference_mode(False):  # The copy may later serve a training step.
                self._copies[key] = getattr(self, table).to(dtype, copy=True).to(like.device)
        copy = self._copies[key]
        return copy[t].reshape(-1, *[1] * (like.ndim - 1), *copy.shape[1:])

    # Distributions

    def marginal(self, x0: Tensor, t: Time) -> Gaussian:
        """q(x_t | x_0) (eq. 4)."""
        return Gaussian(self.at("signal", t, x0) * x0, self.at("noise_variance", t, x0))

    def transition(self, xs: Tensor, s: int, t: int) -> Gaussian:
        """q(x_t | x_s) for s < t (eq. 2)."""
        kept = self.at("alpha_bar", t, xs) / self.at("alpha_bar", s, xs)
        return Gaussian(kept.sqrt() * xs, 1 - kept)

    def posterior(self, x0: Tensor, xt: Tensor, t: Time) -> Gaussian:
        """q(x_{t−1} | x_t, x_0) (eqs. 6 and 7)."""
        mean = self.at("posterior_x0", t, xt) * x0 + self.at("posterior_xt", t, xt) * xt
        return Gaussian(mean, self.at("posterior_variance", t, xt))

    def reverse(self, prediction: Prediction, xt: Tensor, t: Time) -> Gaussian:
        """p(x_{t−1} | x_t) (eqs. 1 and 11). At t = 1 it is the decoder's Gaussian."""
        mean = self.posterior(prediction.x0, xt, t).mean
        output = prediction.variance_output
        if output is None or self.given_variance is not None:
            return Gaussian(mean, self.at("reverse_variance", t, xt))
        small = self.at("small_variance", t, xt)
        large = self.at("large_variance", t, xt)
        if self.variance_type == "learned_range":
            return Gaussian(mean, small * (large / small) ** ((output + 1) / 2))
        if self.variance_type == "learned_log":
            return Gaussian(mean, large * output.exp())
        return Gaussian(mean, output.clamp(min=1e-20))

    def step(self, prediction: Prediction, xt: Tensor, t: int, generator: Generators = None) -> Tensor:
        """Draw x_{t−1} from the reverse Gaussian (Algorithm 2). The last step adds no noise."""
        reverse = self.reverse(prediction, xt, t)
        if t == 1 or self.eta == 0:
            return reverse.mean
        return reverse.sample(noise_like(reverse.mean, generator))

    # The network's side

    def predict(self, output: Tensor, xt: Tensor, t: Time, *, clip: bool = True) -> Prediction:
        """Decode a network's output at (x_t, t) (eq. 15)."""
        self._check_output(output, xt)
        mean_output, variance_output = output.chunk(2, 1) if self.learns_variance else (output, None)
        a, b = self.at("output_weights", t, xt).unbind(-1)
        prediction = Prediction(a * xt + b * mean_output, variance_output)
        return self.clipped(prediction) if clip else prediction

    def noise_of(self, x0: Tensor, xt: Tensor, t: Time) -> Tensor:
        """The ε that takes x_0 to x_t. Of x̂_0, it is ε̂."""
        marginal = self.marginal(x0, t)
        return (xt - marginal.mean) / marginal.variance.sqrt()

    def network_output(self, prediction: Prediction, xt: Tensor, t: Time) -> Tensor:
        """The output that `predict` would decode, unclipped, as `prediction`."""
        a, b = self.at("output_weights", t, xt).unbind(-1)
        output = (prediction.x0 - a * xt) / b
        return output if prediction.variance_output is None else torch.cat([output, prediction.variance_output], 1)

    def clipped(self, prediction: Prediction) -> Prediction:
        """With x̂_0 brought into the data's range, if the process has one."""
        x0 = prediction.x0
        if self.clip is None:
            return prediction
        if self.quantile is None:
            return prediction._replace(x0=x0.clamp(-self.clip, self.clip))
        magnitudes = x0.reshape(len(x0), -1).abs()
        scale = per_sample(magnitudes.quantile(self.quantile, 1).clamp(1, self.clip), x0)
        return prediction._replace(x0=x0.clamp(-scale, scale) / scale)

    def _check_output(self, output: Tensor, xt: Tensor) -> None:
        shape = list(xt.shape)
        if self.learns_variance:
            shape[1] *= 2
        if list(output.shape) != shape:
            raise UserError(
                f"variance_type {self.variance_type!r} needs an output of shape {tuple(shape)}, and the network gives "
                f"{tuple(output.shape)}. Mend its output channels, or use the scheduler that it was trained with."
            )

    # Terms of the bound (eq. 5), in bits/dim for each sample

    def prior_term(self, x0: Tensor) -> Tensor:
        """L_T."""
        return to_bits(self.marginal(x0, len(self)).kl(Gaussian(x0.new_zeros(()), x0.new_ones(()))))

    def step_term(self, x0: Tensor, prediction: Prediction, xt: Tensor, t: Tensor) -> Tensor:
        """L_{t−1}: the decoder's −log p(x_0 | x_1) where t = 1, and KL(posterior ‖ reverse) elsewhere."""
        posterior = self.posterior(x0, xt, t)
        reverse = self.reverse(prediction, xt, t)
        # With β̃_2 in the place of β̃_1 = 0, the KL that t = 1 discards has a finite gradient.
        term = to_bits(Gaussian(posterior.mean, self.at("small_variance", t, xt)).kl(reverse))
        # Picking out the samples at t = 1 would stall a GPU, so the others get a harmless stand-in.
        first = per_sample(t == 1, x0)
        decoder = Gaussian(reverse.mean.where(first, x0), reverse.variance.where(first, 1.0))
        return term.where(t != 1, -to_bits(decoder.discretized_log_prob(x0)))


def to_bits(nats: Tensor) -> Tensor:
    """Nats for each dimension of a batch, as bits/dim for each sample."""
    return mean_per_sample(nats) / math.log(2)


def mean_per_sample(batch: Tensor) -> Tensor:
    return batch.reshape(len(batch), -1).mean(1)


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    """A value for each sample, shaped to broadcast against the batch `like`."""
    return values.view(-1, *[1] * (like.ndim - 1))
