"""From the user's sampling choices to a solver on its grid."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, get_args

import torch
from diffusers import DDPMScheduler, SchedulerMixin

from ddpm_hf.config.choices import SamplerName
from ddpm_hf.errors import UserError
from ddpm_hf.process import Process
from ddpm_hf.runtime.seeds import Generators
from ddpm_hf.sampling.solvers import DDIM, Ancestral, Fast, Fitted, Solver, Stock
from ddpm_hf.sampling.solvers.stock import has_parameter
from ddpm_hf.sampling.timesteps import Grid, checked_steps, timestep_grid
from ddpm_hf.storage.fits import SolverFit

MakeSolver = Callable[[Process, Generators], Solver]
Sampler = SamplerName | MakeSolver
SOLVERS: dict[str, type[Solver]] = {"ancestral": Ancestral, "ddim": DDIM, "fast": Fast}


@dataclass(frozen=True)
class SolverOptions:
    """Those left as None follow from the rest."""

    process: Process
    sampler: Sampler | None = None
    steps: int | None = None
    grid: Grid | None = None
    eta: float | None = None
    fits: Mapping[int, SolverFit] = field(default_factory=dict)
    """What the fitted sampler has for this model, by number of steps."""
    scheduler: SchedulerMixin | None = None
    """A stock scheduler, which is used unless a sampler is named."""
    device: torch.device | None = None
    """Where that scheduler keeps its timesteps."""

    def __post_init__(self) -> None:
        if not (callable(self.sampler) or self.sampler in (None, *get_args(SamplerName))):
            raise UserError(f"Unknown sampler {self.sampler!r}. Use one of {', '.join(get_args(SamplerName))}.")
        if self.eta is not None and (self.sampler not in (None, "ddim") or not 0 <= self.eta <= 1):
            raise UserError("eta runs from 0 to 1, and belongs to the ddim sampler alone.")
        if self.steps is not None:
            checked_steps(self.steps, len(self.process))

    @property
    def is_shortened(self) -> bool:
        return not isinstance(self.grid, str | None) or self.steps not in (None, len(self.process))

    def stochastic(self) -> SolverOptions:
        """Where no sampler was chosen: the paper's chain, or DDIM with η = 1, its clean form in few steps."""
        if self.sampler is not None or self.eta is not None:
            return replace(self, scheduler=None)
        if self.is_shortened:
            return replace(self, sampler="ddim", eta=1.0)
        return replace(self, sampler="ancestral")

    def solver(self, generator: Generators = None, start: int | None = None) -> Solver:
        """A solver for one walk, from the paper's timestep `start` (T by default)."""
        start = start or len(self.process)
        if self.sampler is None and self.scheduler is not None:
            return self._stock_solver(self.scheduler, generator)
        if self.sampler == "fitted":
            return self._fitted_solver(start)
        if self.eta is not None:
            return DDIM(self._on_grid(DDIM, start), generator, self.eta)
        sampler = self.sampler or ("fast" if self.is_shortened else "ancestral")
        make = SOLVERS[sampler] if isinstance(sampler, str) else sampler
        kind: Any = getattr(make, "func", make)  # That of a `partial`.
        return make(self._on_grid(kind if isinstance(kind, type) else Solver, start), generator)

    def _on_grid(self, kind: type[Solver], start: int) -> Process:
        grid = kind.default_grid if self.grid is None else self.grid
        if isinstance(grid, str):
            steps = min(self.steps or kind.default_steps or start, start)
            return replace(self.process, grid=timestep_grid(self.process, steps, grid, start))
        visited = timestep_grid(self.process, self.steps, grid)
        if start < len(self.process):
            visited = (*(t for t in visited if t < start), start)
        return replace(self.process, grid=visited)

    def _fitted_solver(self, start: int) -> Solver:
        if self.grid is not None or start < len(self.process):
            raise UserError("The fitted sampler walks its own grid from pure noise. Use fast.")
        fit = self.fits.get(self.steps or max(self.fits, default=0))
        if fit is None:
            known = f"is fitted only for {' or '.join(map(str, self.fits))} steps" if self.fits else "is not fitted"
            raise UserError(
                f"This model's sampler {known}. Use fast, or run `ddpm-hf fit-sampler` or pipe.fit_sampler."
            )
        return Fitted(replace(self.process, grid=tuple(fit.grid)), fit.coefficients)

    def _stock_solver(self, scheduler: SchedulerMixin, generator: Generators) -> Solver:
        scheduler = copy.deepcopy(scheduler)  # It holds per-call state, and concurrent calls share the pipeline's.
        if self.grid is None:
            length = len(self.process)
            default = None if isinstance(scheduler, DDPMScheduler) else Stock.default_steps
            scheduler.set_timesteps(self.steps or min(default or length, length), device=self.device)
        elif has_parameter(scheduler.set_timesteps, "timesteps"):
            visited = timestep_grid(self.process, self.steps, self.grid)
            scheduler.set_timesteps(timesteps=[t - 1 for t in reversed(visited)], device=self.device)
        else:
            raise UserError(f"{type(scheduler).__name__} takes no timestep grid. Leave it out, or name a sampler.")
        return Stock(self.process, generator, scheduler, self.eta)
