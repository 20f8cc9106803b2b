"""Numbers that were fitted to one model. They are kept in its scheduler's config, with the model's id."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# Stock diffusers ignores keys that begin with an underscore, and keeps them.
VARIANCE_KEY = "_fitted_variance"
SOLVERS_KEY = "_fitted_sampler"


class SolverFit(NamedTuple):
    """A solver's numbers for one number of steps."""

    grid: list[int]
    """The paper's timesteps, ascending."""
    coefficients: list[list[float]]
    """For each step, the weights of the state and of each x̂_0 so far."""
    error: float
    """The RMSE (0..255) that was left on the noise that it was fitted to."""
    autoguidance_scale: float = 1.0
    """That of the model's own guide, which it was fitted with."""


@dataclass
class Fits:
    model: str
    """The `model_id` that they hold for."""
    variances: list[float] | None = None
    """σ_1² … σ_T²."""
    solvers: dict[int, SolverFit] = field(default_factory=dict)
    """By number of steps."""

    @classmethod
    def read(cls, config: Mapping[str, Any], model: str, autoguidance_scale: float) -> Fits:
        """Leaves out what was fitted to another model."""

        def entry(key: str) -> Mapping[str, Any]:
            stored = config.get(key) or {}
            return stored if stored.get("model") == model else {}

        fits = (SolverFit(**fit) for fit in entry(SOLVERS_KEY).get("fits", []))
        solvers = {len(fit.grid): fit for fit in fits if fit.autoguidance_scale == autoguidance_scale}
        return cls(model, entry(VARIANCE_KEY).get("variances"), solvers)

    def config(self) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        if self.variances:
            entries[VARIANCE_KEY] = {"model": self.model, "variances": self.variances}
        if self.solvers:
            fits = [fit._asdict() for _, fit in sorted(self.solvers.items())]
            entries[SOLVERS_KEY] = {"model": self.model, "fits": fits}
        return entries


def without_fits(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in (VARIANCE_KEY, SOLVERS_KEY)}
