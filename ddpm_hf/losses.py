"""The training objectives. Each is read off the process's Gaussians, whatever the network predicts.

A loss is a function of a `Denoiser` and a `Batch` that returns one number for each sample. None clips x̂_0.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ddpm_hf.conditioning import UNCONDITIONAL, Condition
from ddpm_hf.config.choices import SNR_GAMMA
from ddpm_hf.denoiser import Denoiser
from ddpm_hf.errors import UserError
from ddpm_hf.process import Prediction, Process, mean_per_sample
from ddpm_hf.runtime.seeds import noise_like
from ddpm_hf.runtime.transfer import to_device

# Improved DDPM's weight on the whole bound in the hybrid loss.
HYBRID_WEIGHT = 1e-3


class Batch(NamedTuple):
    """Clean samples, and the same samples at some point of the forward process.

    Examples:
        >>> from ddpm_hf import losses
        >>> t = torch.full((len(points),), 500)
        >>> batch = losses.Batch.noised(denoiser.process, points, t, torch.randn_like(points))
        >>> losses.simple(denoiser, batch)
    """

    x0: Tensor
    t: Tensor
    """The paper's timestep for each sample, from 1 to T."""
    noise: Tensor
    xt: Tensor
    condition: Condition

    @classmethod
    def noised(
        cls, process: Process, x0: Tensor, t: Tensor, noise: Tensor, condition: Condition = UNCONDITIONAL
    ) -> Batch:
        """With x_t = √ᾱ_t x_0 + √(1 − ᾱ_t) ε (eq. 4)."""
        return cls(x0, t, noise, process.marginal(x0, t).sample(noise), condition)


Loss = Callable[[Denoiser, Batch], Tensor]


def simple(denoiser: Denoiser, batch: Batch) -> Tensor:
    """The mean squared error of what the network predicts. For ε it is the paper's L_simple (eq. 14)."""
    return _output_error(denoiser.process, _predict(denoiser, batch), batch)


def epsilon_error(denoiser: Denoiser, batch: Batch) -> Tensor:
    """The mean of (ε − ε̂)², whatever the network predicts. It compares models with different objectives."""
    snr = denoiser.process.at("snr", batch.t, batch.xt)
    return _weighted_error(snr, _predict(denoiser, batch), batch)


def weighted(denoiser: Denoiser, batch: Batch) -> Tensor:
    """w_t ‖ε − ε̂‖², with the bound's weights (eq. 12)."""
    snr = denoiser.process.at("snr", batch.t, batch.xt)
    weight = denoiser.process.at("loss_weight", batch.t, batch.xt)
    return _weighted_error(weight * snr, _predict(denoiser, batch), batch)


def min_snr(denoiser: Denoiser, batch: Batch, gamma: float = SNR_GAMMA) -> Tensor:
    """min(SNR, γ) ‖x_0 − x̂_0‖² (Hang et al. 2023)."""
    snr = denoiser.process.at("snr", batch.t, batch.xt)
    return _weighted_error(snr.clamp(max=gamma), _predict(denoiser, batch), batch)


def bound(denoiser: Denoiser, batch: Batch) -> Tensor:
    """L_{t−1} in bits/dim (eq. 5). At t = 1 it is the decoder's term, which is for 8-bit data on [−1, 1]."""
    return denoiser.process.step_term(batch.x0, _predict(denoiser, batch), batch.xt, batch.t)


def hybrid(denoiser: Denoiser, batch: Batch) -> Tensor:
    """`simple` plus 0.001 times the whole bound, which trains only the variance (Nichol and Dhariwal 2021)."""
    process = denoiser.process
    prediction = _predict(denoiser, batch)
    error = _output_error(process, prediction, batch)
    fixed_mean = prediction._replace(x0=prediction.x0.detach())
    term = process.step_term(batch.x0, fixed_mean, batch.xt, batch.t)
    return error + HYBRID_WEIGHT * len(process) * term


def named_loss(name: str, snr_gamma: float = SNR_GAMMA) -> Loss:
    """The function that `--loss` names."""
    losses: dict[str, Loss] = {loss.__name__: loss for loss in (simple, weighted, bound, hybrid)}
    losses["min_snr"] = partial(min_snr, gamma=snr_gamma)
    if name not in losses:
        raise UserError(f"Unknown loss {name!r}. Use one of {', '.join(losses)}.")
    return losses[name]


def sample_losses(
    denoiser: Denoiser,
    x0: Tensor,
    loss: str | Loss = simple,
    *,
    condition: Condition = UNCONDITIONAL,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Draw a uniform t and noise for each sample, and return each one's loss (Algorithm 1).

    Args:
        denoiser: the model to train.
        x0: floats of the shape (batch, ...), at a scale of about 1.
        loss: a function of this module, its name, or your own.
        condition: the network's other inputs.
        generator: draws t and the noise.

    Returns:
        The losses, of the shape (batch,).

    Examples:
        >>> sample_losses(denoiser, points).mean().backward()
    """
    if not x0.is_floating_point():
        raise UserError(f"The samples are {x0.dtype}. Pass floats: `ddpm_hf.images.to_unit` converts bytes.")
    process = denoiser.process
    drawn_on = generator.device if generator else x0.device
    t = torch.randint(1, len(process) + 1, (len(x0),), generator=generator, device=drawn_on)
    batch = Batch.noised(process, x0, to_device(t, x0.device), noise_like(x0, generator), condition.to(x0.device))
    objective = named_loss(loss) if isinstance(loss, str) else loss
    return objective(denoiser, batch)


def _predict(denoiser: Denoiser, batch: Batch) -> Prediction:
    return denoiser(batch.xt, batch.t, batch.condition)


def _output_error(process: Process, prediction: Prediction, batch: Batch) -> Tensor:
    _, output_weight = process.at("output_weights", batch.t, batch.xt).unbind(-1)
    return _weighted_error(output_weight**-2, prediction, batch)


def _weighted_error(weight: Tensor, prediction: Prediction, batch: Batch) -> Tensor:
    return mean_per_sample(weight * (prediction.x0 - batch.x0).square())
