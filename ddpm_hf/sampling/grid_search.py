"""Choosing the timesteps of a fitted solver from a converged solution, with no further evaluation of the network.

A fitted solver can only reach sums of x_T and of the x̂_0 that it has seen. So a grid is good if the converged solution
stays close to those sums: at the end, and wherever the network is asked, since an error there spoils its answer.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations, pairwise, product
from typing import cast

import torch
from torch import Tensor

from ddpm_hf.process import Process
from ddpm_hf.sampling.chain import State
from ddpm_hf.sampling.timesteps import MAX_SIGMA, tuned_grid

# Neighbouring estimates are nearly equal. This keeps their weights small enough not to amplify rounding.
RIDGE = 1e-7
# An error in the state reaches the picture whole where the noise is well under this many times the signal.
LASTING_SIGMA = 2.0
# The shares of that error that the network is taken to pass on, for each unit of log σ. Each gives a grid to try.
FEEDBACKS = (0.4, 0.7)
PIXELS_AT_ONCE = 2**16


def with_ridge(gram: Tensor) -> Tensor:
    return gram + (RIDGE * gram.diagonal()).diag()


class GridSearch:
    """Among the timesteps of `states`, which are those of one walk. A grid is a list of places in that walk."""

    def __init__(self, process: Process, states: Sequence[State]) -> None:
        self.process = process
        self.times = torch.tensor([int(state.t) for state in states])
        self.reach = (process.alpha_bar + process.noise_variance / LASTING_SIGMA**2)[self.times].rsqrt()
        self.log_sigma = process.noise_to_signal[self.times].clamp(max=MAX_SIGMA).log()
        vectors = [state.xt for state in states] + [states[-1].x] + [cast(Tensor, state.x0) for state in states]
        parts = zip(*(vector.flatten().split(PIXELS_AT_ONCE) for vector in vectors), strict=True)
        rows = (torch.stack(part).cpu().double() for part in parts)
        self.gram = torch.stack([part @ part.T for part in rows]).sum(0)

    def candidates(self, steps: int) -> list[tuple[int, ...]]:
        """The tuned grid and better ones, each as the paper's timesteps, ascending."""
        tuned = self._nearest_to_tuned(steps)
        grids = [tuned, *(self._improved(tuned, feedback) for feedback in FEEDBACKS)]
        return [tuple(self.times[grid].flip(0).tolist()) for grid in grids]

    def _improved(self, grid: list[int], feedback: float) -> list[int]:
        cost = partial(self._cost, feedback=feedback)
        while (better := min([grid, *self._neighbours(grid)], key=cost)) != grid:
            grid = better
        return grid

    def _nearest_to_tuned(self, steps: int) -> list[int]:
        wanted = torch.tensor(tuned_grid(self.process, steps)).flip(0)
        nearest = (self.times - wanted[:, None]).abs().argmin(1)
        rank = torch.arange(steps)
        return ((nearest - rank).cummax(0).values.clamp(max=len(self.times) - steps) + rank).tolist()

    def _neighbours(self, grid: list[int]) -> Iterator[list[int]]:
        """Any run of places moves by one, but the walk still starts at T."""
        for (first, end), shift in product(combinations(range(1, len(grid) + 1), 2), (-1, 1)):
            moved = [place + shift * (first <= index < end) for index, place in enumerate(grid)]
            if all(a < b for a, b in pairwise([*moved, len(self.times)])):
                yield moved

    def _cost(self, grid: list[int], feedback: float) -> float:
        count = len(self.times)
        seen = [0, *(count + 1 + place for place in grid)]
        targets = [*grid[1:], count]
        basis = torch.linalg.cholesky(with_ridge(self.gram[seen][:, seen]))
        shares = torch.linalg.solve_triangular(basis, self.gram[seen][:, targets], upper=False)
        # Step i has x_T and i + 1 estimates.
        misses = self.gram.diagonal()[targets] - shares.square().triu(-1).sum(0)
        strides = -self.log_sigma[grid].diff()
        passed_on = (feedback * strides * self.reach[grid[1:]]).square()
        return float(passed_on @ misses[:-1] + misses[-1])
