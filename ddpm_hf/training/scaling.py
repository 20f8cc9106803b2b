"""Loss scaling (Micikevicius et al. 2018). Most gradients are too small for fp16, so the loss is multiplied first."""

import torch
from torch import Tensor

FIRST_SCALE = 2.0**16
# After so many steps without an overflow, the scale doubles.
STEADY_STEPS = 2000


class LossScale:
    """Always a power of two, so that dividing it out again changes no bit."""

    def __init__(self) -> None:
        self.value = FIRST_SCALE
        self.steady_steps = 0

    def should_retry(self, norm: Tensor) -> bool:
        """Whether gradients of this norm have overflowed, and are to be computed again at a lower scale."""
        if norm.isfinite():
            self.steady_steps += 1
            if self.steady_steps == STEADY_STEPS:
                self._multiply(2)
            return False
        if self.value <= 1:  # Then the scale is not the cause.
            return False
        self._multiply(0.5)
        return True

    def _multiply(self, factor: float) -> None:
        self.value *= factor
        self.steady_steps = 0

    def state(self) -> dict[str, Tensor]:
        return {"value": torch.tensor(self.value), "steady_steps": torch.tensor(self.steady_steps)}

    def restore(self, state: dict[str, Tensor]) -> None:
        if state:  # A checkpoint from another precision has none.
            self.value = float(state["value"])
            self.steady_steps = int(state["steady_steps"])
