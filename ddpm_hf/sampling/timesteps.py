"""The timesteps that a shortened chain visits."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch

from ddpm_hf.errors import UserError, whole_number
from ddpm_hf.process import Process

Grid = str | Sequence[int]
GRIDS = ("uniform", "quadratic", "logsnr", "tuned")
# Noise-to-signal ratios above this hold no image, but a cosine schedule reaches 20,000 and a zero-SNR one ∞.
MAX_SIGMA = 160.0
# Measured on the paper's CIFAR-10 network for the fast sampler, at 10 and 20 evaluations.
TUNED_POWER = 0.3
TUNED_GAP = 0.85


def checked_steps(steps: int, most: int) -> int:
    count = whole_number(steps, "The number of steps")
    if not 1 <= count <= most:
        raise UserError(f"The number of steps must be from 1 to {most} for this model, not {count}.")
    return count


def timestep_grid(process: Process, steps: int | None, grid: Grid, start: int | None = None) -> tuple[int, ...]:
    """The paper's timesteps t to visit, ascending.

    A named grid has `steps` distinct entries and ends at `start` (T by default). A list holds diffusers' indices.
    """
    start = start or len(process)
    if not isinstance(grid, str):
        return _listed(grid, steps, start)
    steps = start if steps is None else checked_steps(steps, start)
    if grid == "uniform":
        return _even(np.arange(start), steps)
    if grid == "quadratic":
        return _even(np.sqrt(np.arange(start)), steps)
    if grid == "logsnr":
        return _even(np.log(_sigma(process, start)), steps)
    if grid == "tuned":
        return tuned_grid(process, steps, start=start)
    raise UserError(f"Unknown timestep grid {grid!r}. Use one of {GRIDS}, or a list.")


def _listed(indices: Sequence[int], steps: int | None, start: int) -> tuple[int, ...]:
    times = [whole_number(index, "A timestep") + 1 for index in indices][::-1]
    if not times or times[0] < 1 or times[-1] > start or any(a >= b for a, b in pairwise(times)):
        raise UserError(f"A list of timesteps must descend, without repeats, within {start - 1} to 0.")
    if steps not in (None, len(times)):
        raise UserError(f"{steps} steps were asked for with a list of {len(times)} timesteps. Give only one.")
    return tuple(times)


def tuned_grid(process: Process, steps: int, start: int | None = None) -> tuple[int, ...]:
    """Even in a power of −log ᾱ_t. The step to x_0 is most of a stride long, so no evaluation is spent on t = 1."""
    return _even(np.log1p(_sigma(process, start or len(process)) ** 2) ** TUNED_POWER, steps, TUNED_GAP)


def noise_grid(process: Process, steps: int, lowest: float, highest: float) -> tuple[int, ...]:
    """Between two ratios of noise to signal, even in their seventh root (Karras et al. 2022). Repeats are dropped."""
    roots = torch.linspace(highest ** (1 / 7), lowest ** (1 / 7), steps)
    return tuple(sorted(set(process.nearest_time(roots**7).tolist())))


def _sigma(process: Process, start: int) -> np.ndarray:
    return process.noise_to_signal[1 : start + 1].clamp(max=MAX_SIGMA).numpy()


def _even(axis: np.ndarray, steps: int, gap: float = 0) -> tuple[int, ...]:
    """Timesteps that are evenly spaced in `axis`, which has a coordinate for each t."""
    start = len(axis)
    first = axis[0] + gap * (axis[-1] - axis[0]) / steps
    points = np.interp(np.linspace(first, axis[-1], steps), axis, np.arange(start)).round().astype(int) + 1
    points[-1] = start
    # Where rounding merges points, spread them upwards to keep the count.
    rank = np.arange(steps)
    offsets = np.minimum(np.maximum.accumulate(points - rank), start - steps + 1)
    return tuple((offsets + rank).tolist())
