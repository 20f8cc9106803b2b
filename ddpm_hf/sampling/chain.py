"""The reverse loop."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ddpm_hf.conditioning import UNCONDITIONAL, Condition
from ddpm_hf.denoiser import Denoiser
from ddpm_hf.errors import UserError
from ddpm_hf.runtime.seeds import Generators
from ddpm_hf.sampling.options import Sampler, SolverOptions
from ddpm_hf.sampling.solvers import Solver
from ddpm_hf.sampling.timesteps import Grid

ProgressBar = Callable[[Sequence[float]], Iterable[float]]


def counting(advance: Callable[[], object]) -> ProgressBar:
    """Tells one bar of each step of many walks."""

    def counted(times: Sequence[float]) -> Iterator[float]:
        for t in times:
            yield t
            advance()

    return counted


@dataclass
class State:
    """One step of a chain. The chain goes on from `x`, so whoever reads the states may replace it."""

    t: float
    """The paper's timestep of the state before the step."""
    xt: Tensor
    """That state."""
    x0: Tensor | None
    """x̂_0 there, if the solver gives it."""
    x: Tensor
    """The state after the step."""


def reverse_chain(
    denoiser: Denoiser, solver: Solver, x: Tensor, condition: Condition = UNCONDITIONAL, progress: ProgressBar = iter
) -> Iterator[State]:
    """Walk from `x` to x_0 without dropout or gradients, and yield each step.

    Args:
        denoiser: the model, guided or not.
        solver: a new one, which says where the walk starts and how it steps.
        x: the batch at the solver's first timestep.
        condition: the network's other inputs.
        progress: wraps the list of timesteps, as `tqdm` does.
    """
    denoise = partial(denoiser.for_inference(), condition=condition.to(x.device))
    for i, t in enumerate(progress(solver.times)):
        following, x0 = solver.step(denoise, x, i)
        state = State(t, x, x0, following)
        yield state
        x = state.x
    if not torch.isfinite(x).all():
        raise UserError("Sampling gave NaN or infinite values. Try float32; if that fails, the weights are damaged.")


@dataclass(frozen=True)
class Chain:
    """All that it takes to sample one batch, but the noise."""

    denoiser: Denoiser
    options: SolverOptions
    condition: Condition = UNCONDITIONAL
    progress: ProgressBar = iter
    autoguidance_scale: float = 1.0
    """The one in `denoiser`, for reports."""

    def guided_by(self, guidance: Callable[[Denoiser], Denoiser]) -> Chain:
        return replace(self, denoiser=guidance(self.denoiser))

    def states(self, x: Tensor, solver: Solver) -> Iterator[State]:
        return reverse_chain(self.denoiser, solver, x, self.condition, self.progress)

    def walk(self, x: Tensor, solver: Solver) -> Tensor:
        """The end of the walk."""
        for state in self.states(x, solver):
            x = state.x
        return x


def sample(
    denoiser: Denoiser,
    noise: Tensor,
    sampler: Sampler | None = None,
    steps: int | None = None,
    *,
    condition: Condition = UNCONDITIONAL,
    grid: Grid | None = None,
    eta: float | None = None,
    generator: Generators = None,
) -> Tensor:
    """Turn noise into samples of the same shape. With no options, this is the paper's Algorithm 2.

    Args:
        denoiser: the model, guided or not.
        noise: x_T, standard normal, of the shape (batch, ...) and on the network's device.
        sampler: "ancestral", "ddim", "fast" or a `Solver` class, or a `partial` of one.
            By default "fast" for fewer than T steps.
        steps: network evaluations, from 1 to T. By default T for "ancestral", 50 for "ddim" and 20 for "fast".
        condition: the network's other inputs.
        grid: "uniform", "quadratic", "logsnr", "tuned", or a descending list of diffusers' indices.
        eta: the noise of "ddim", from 0 to 1.
        generator: for a sampler that adds noise. A list has one for each sample.

    Returns:
        x_0, of the shape of `noise`.

    Examples:
        >>> points = sample(denoiser, torch.randn(1000, 2), "fast")
    """
    options = SolverOptions(denoiser.process, sampler, steps, grid, eta)
    solver = options.solver(generator)
    return Chain(denoiser, options, condition).walk(noise * solver.noise_scale, solver)
