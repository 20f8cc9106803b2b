"""The paper's experiments on the chain (sections 4.3 and 4.4). Here t is the paper's: 0 is the image itself."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ddpm_hf.errors import UserError, whole_number
from ddpm_hf.images import Panel, to_previews
from ddpm_hf.process import Process
from ddpm_hf.runtime.seeds import Generators, derive_generator, draw_seed, noise_like
from ddpm_hf.sampling.chain import Chain

Times = Sequence[int] | None


def _times(process: Process, times: Times, fractions: Sequence[float]) -> list[int]:
    if times is None:
        return list(dict.fromkeys(round(fraction * len(process)) for fraction in fractions))
    if not len(times) or not all(0 <= t <= len(process) for t in times):
        raise UserError(f"Each t must be from 0 to {len(process)}.")
    return [whole_number(t, "Each t") for t in times]


def _labels(times: Sequence[int]) -> list[str]:
    return [f"t = {t}" for t in times]


def _decode(chain: Chain, xt: Tensor, t: int, generator: Generators) -> list[Image.Image]:
    if t == 0:
        return to_previews(xt)
    solver = chain.options.stochastic().solver(generator, t)
    return to_previews(chain.walk(xt, solver))


def forward(process: Process, x0: Tensor, times: Times, generator: torch.Generator | None) -> Panel:
    """One path of the forward chain (eq. 2)."""
    times = sorted(_times(process, times, (0, 0.025, 0.05, 0.1, 0.2, 0.3, 0.5, 0.75, 1)))
    states = [x0]
    for s, t in zip([0, *times], times, strict=False):
        states.append(process.transition(states[-1], s, t).sample(noise_like(x0, generator)))
    return Panel([to_previews(torch.cat(states[1:]))], ["$x_t$"], _labels(times))


def progressive(chain: Chain, noise: Tensor, frames: int, generator: Generators) -> Panel:
    """x_t above x̂_0 for each sample, at `frames` points of the chain that are evenly spread in t."""
    if frames < 2:
        raise UserError("There must be at least 2 frames.")
    solver = chain.options.stochastic().solver(generator)
    visited = np.array(solver.times)
    aims = np.linspace(visited[0] - 1, 0, frames)
    frame_times = {int(visited[np.abs(visited - 1 - aim).argmin()]) for aim in aims}
    states = [state for state in chain.states(noise, solver) if state.t in frame_times]
    xt = torch.stack([state.xt for state in states], 1)
    x0 = torch.stack([state.x0 for state in states if state.x0 is not None], 1)
    rows = [to_previews(row) for pair in zip(xt, x0, strict=True) for row in pair]
    return Panel(rows, ["xₜ", "x̂₀"] * len(noise), _labels([int(state.t) for state in states]))


def shared_latent(chain: Chain, x0: Tensor, times: Times, count: int, generator: torch.Generator | None) -> Panel:
    """For each t, `count` decodings of one x_t."""
    times = _times(chain.denoiser.process, times, (1, 0.75, 0.5, 0.25, 0))
    rows = []
    for t in times:
        xt = chain.denoiser.process.marginal(x0, t).sample(noise_like(x0, generator))
        rows.append(_decode(chain, xt.expand(count, -1, -1, -1), t, generator))
    return Panel(rows, _labels(times), [f"draw {i + 1}" for i in range(count)])


def interpolate(chain: Chain, ends: Tensor, times: Times, count: int, generator: torch.Generator | None) -> Panel:
    """For each t, decodings of (1 − λ) x_t + λ x'_t at `count` values of λ, which share all their noise."""
    if count < 2:
        raise UserError("An interpolation needs at least 2 images across.")
    times = _times(chain.denoiser.process, times, (0, 0.125, 0.25, 0.375, 0.5, 0.75))
    weights = torch.linspace(0, 1, count, device=ends.device)
    rows = []
    for t in times:
        first, second = chain.denoiser.process.marginal(ends, t).sample(noise_like(ends, generator))
        seed = draw_seed(generator)
        mixed = first.lerp(second, weights.view(-1, 1, 1, 1))
        rows.append(_decode(chain, mixed, t, [derive_generator(seed) for _ in weights]))
    return Panel(rows, _labels(times), [f"λ = {weight:.2f}" for weight in weights])
