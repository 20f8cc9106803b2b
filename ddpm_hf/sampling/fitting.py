"""Fitting a solver to one model: its grid by search and trial, and its coefficients by least squares.

The coefficients are fitted in order, from the states that the solver itself reaches to those of a converged solution,
so each step also mends what it can of earlier error.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import attrgetter

import torch
from torch import Tensor

from ddpm_hf.errors import UserError
from ddpm_hf.images import Shape
from ddpm_hf.process import Process
from ddpm_hf.sampling.chain import Chain, State
from ddpm_hf.sampling.grid_search import FEEDBACKS, GridSearch, with_ridge
from ddpm_hf.sampling.solvers import Fast, Fitted
from ddpm_hf.sampling.timesteps import timestep_grid
from ddpm_hf.storage.fits import SolverFit

MAX_STEPS = 25
TEACHER_STEPS = 60


def count_evaluations(steps: Sequence[int]) -> int:
    return TEACHER_STEPS + (1 + len(FEEDBACKS)) * sum(steps)


def count_images(shape: Shape) -> int:
    """Larger images each hold more pixels to fit to."""
    return min(32, max(4, 2**15 // (shape[1] * shape[2])))


def fit_solvers(exact: Chain, chain: Chain, noise: Tensor, steps: Sequence[int]) -> dict[int, SolverFit]:
    """For each number of steps, the solver that brings `chain` closest to the converged images of `noise`.

    `exact` is the same model in float32. So a fit for a coarser `chain` learns not to amplify its rounding.
    """
    process = replace(chain.denoiser.process, eta=0.0)
    most = min(MAX_STEPS, len(process))
    if not steps or not all(2 <= count <= most for count in steps):
        raise UserError(f"A sampler is fitted for 2 to {most} steps. For any other number, use the fast sampler.")
    states = _converged(exact, noise)
    search = GridSearch(process, states)
    targets = {int(state.t): state.xt for state in states} | {0: states[-1].x}

    def fit(grid: tuple[int, ...]) -> SolverFit:
        student = _Student(replace(process, grid=grid), targets)
        miss = chain.walk(noise, student).clamp(-1, 1) - targets[0].clamp(-1, 1)
        error = 127.5 * float(miss.square().mean().sqrt())
        return SolverFit(list(grid), student.coefficients, error, chain.autoguidance_scale)

    return {count: min(map(fit, search.candidates(count)), key=attrgetter("error")) for count in steps}


def _converged(chain: Chain, noise: Tensor) -> list[State]:
    """The steps of a close solution of the ODE."""
    process = chain.denoiser.process
    grid = timestep_grid(process, min(TEACHER_STEPS, len(process)), "quadratic")
    solver = Fast(replace(process, grid=grid), clip=False)
    states = []
    for state in chain.states(noise, solver):
        if solver.needs_noise is not None:
            raise UserError("This model is too little trained to follow its ODE. Use the fast sampler.")
        states.append(state)
    return states


class _Student(Fitted):
    """Fits each step as it comes to it. `targets` are the converged states, by the paper's t."""

    def __init__(self, process: Process, targets: Mapping[int, Tensor]) -> None:
        super().__init__(process, [])
        self.targets = targets

    def weights(self, terms: list[Tensor], i: int) -> list[float]:
        target = self.targets[self.process.timesteps[self.path[i] - 1]]
        rows = torch.stack([*terms, target]).flatten(1).cpu().double()
        gram = rows[:-1] @ rows.T
        self.coefficients.append(torch.linalg.solve(with_ridge(gram[:, :-1]), gram[:, -1]).tolist())
        return self.coefficients[i]
