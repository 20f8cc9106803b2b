"""What the reverse loop asks of a solver."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from operator import add
from typing import ClassVar, NamedTuple

from torch import Tensor

from ddpm_hf.process import Prediction, Process
from ddpm_hf.runtime.seeds import Generators

Denoise = Callable[[Tensor, float], Prediction]


class Step(NamedTuple):
    x: Tensor
    """The next state."""
    x0: Tensor | None
    """The x̂_0 that led there, if the solver has one to show."""


class Solver(ABC):
    """Takes the steps of one walk of the chain.

    Args:
        process: the model's process on the grid to walk. It numbers the places on that grid from 1, and 0 is x_0.
        generator: for a solver that adds noise.

    Examples:
        >>> from ddpm_hf.sampling import Solver, Step
        >>> class Mean(Solver):
        ...     def step(self, denoise, x, i):
        ...         x0 = self.process.clipped(denoise(x, self.times[i])).x0
        ...         return Step(self.process.posterior(x0, x, self.path[i]).mean, x0)
        >>> pipe(num_inference_steps=20, sampler=Mean)
    """

    default_grid: ClassVar[str] = "uniform"
    default_steps: ClassVar[int | None] = None
    """None is every timestep."""
    noise_scale = 1.0
    """Of x_T."""

    def __init__(self, process: Process, generator: Generators = None) -> None:
        self.process = process
        self.generator = generator
        self.path = list(range(len(process), 0, -1))
        """The place on the grid where each step starts."""

    @cached_property
    def times(self) -> Sequence[float]:
        """The paper's t at the start of each step."""
        return [self.process.timesteps[place] for place in self.path]

    @abstractmethod
    def step(self, denoise: Denoise, x: Tensor, i: int) -> Step:
        """Take step `i` from `x`. `denoise(x, self.times[i])` gives the unclipped prediction there."""


def weighted_sum(weights: Sequence[float], terms: Sequence[Tensor]) -> Tensor:
    return reduce(add, (weight * term for weight, term in zip(weights, terms, strict=True)))
