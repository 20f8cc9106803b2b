"""The moving average of the weights, which is the model that a run saves."""

import torch
from torch import Tensor, nn


def ema_decay(most: float, step: int) -> float:
    """It warms up, so that the average spans about the last tenth of a run and forgets the first weights."""
    return min(most, step / (step + 9))


class MovingAverage:
    """Keeps `network` following `trained`, of which it began as a copy."""

    def __init__(self, network: nn.Module, trained: nn.Module, decay: float) -> None:
        self.network = network
        self.decay = decay
        self.trained = trained
        self.weights: list[Tensor] = [weight for weight in trained.parameters() if weight.requires_grad]
        self.averages: list[Tensor] = [weight for weight in network.parameters() if weight.requires_grad]
        self.has_buffers = any(True for _ in trained.buffers())

    @torch.no_grad()
    def update(self, step: int) -> None:
        torch._foreach_lerp_(self.averages, self.weights, 1 - ema_decay(self.decay, step))
        if self.has_buffers:  # Running statistics are averages already.
            for ours, theirs in zip(self.network.buffers(), self.trained.buffers(), strict=True):
                ours.copy_(theirs)

    def state_dict(self) -> dict[str, Tensor]:
        return self.network.state_dict()

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.network.load_state_dict(state)
