"""The β schedules, in float64."""

import math
from collections.abc import Sequence

import torch
from diffusers import DDPMScheduler
from torch import Tensor

from ddpm_hf.config.choices import BETA_END, BETA_START, TIMESTEPS
from ddpm_hf.errors import UserError

STOCK_NAMES = {"cosine": "squaredcos_cap_v2", "quadratic": "scaled_linear"}


def named_betas(
    name: str = "linear", length: int = TIMESTEPS, start: float = BETA_START, end: float = BETA_END
) -> Tensor:
    """β_1 … β_T. By default they are the paper's.

    Args:
        name: "linear", "cosine" or "quadratic", or a name of diffusers'.
        length: T.
        start: β_1, which the cosine schedule ignores.
        end: β_T, likewise.

    Returns:
        A float64 tensor of the shape (T,).

    Examples:
        >>> from ddpm_hf.schedules import named_betas
        >>> Process(named_betas("cosine"))
    """
    name = STOCK_NAMES.get(name, name)
    if length < 1:
        raise UserError(f"num_train_timesteps must be at least 1, not {length}.")
    if name == "linear":
        return torch.linspace(start, end, length, dtype=torch.float64)
    if name == "scaled_linear":
        return torch.linspace(start**0.5, end**0.5, length, dtype=torch.float64).square()
    if name == "squaredcos_cap_v2":
        progress = torch.linspace(0, 1, length + 1, dtype=torch.float64)
        alpha_bar = torch.cos((progress + 0.008) / 1.008 * math.pi / 2).square()
        return (1 - alpha_bar[1:] / alpha_bar[:-1]).clamp(max=0.999)
    if name in ("sigmoid", "laplace"):  # Only stock models use these, so stock defines them.
        return DDPMScheduler(length, start, end, name).betas.double()
    raise UserError(f"Unknown beta_schedule {name!r}. Use linear, cosine or quadratic, or pass trained_betas.")


def checked_betas(betas: Sequence[float] | Tensor, length: int) -> Tensor:
    """`betas` as a float64 tensor, refused unless they define a diffusion of `length` steps."""
    table = torch.as_tensor(betas, dtype=torch.float64, device="cpu")
    if table.shape != (length,):
        raise UserError(f"There are {table.numel()} betas for num_train_timesteps={length}. Make the two agree.")
    if not ((table > 0).all() and (table[:-1] < 1).all() and table[-1] <= 1):
        raise UserError(
            f"Every beta must lie between 0 and 1, but these span {table.min():.3g} to {table.max():.3g}. "
            "Change the schedule's ends, or use more timesteps."
        )
    return table
