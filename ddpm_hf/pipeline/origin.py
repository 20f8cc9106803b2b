"""A loaded or trained network remembers its pipeline, so that `train(network=…)` keeps the schedule that it learned."""

from typing import Any, NamedTuple

from torch import nn

from ddpm_hf.pipeline.wrapped import WrappedModule

ATTRIBUTE = "_ddpm_hf_origin"


class Origin(NamedTuple):
    name: str
    """The pipeline's folder or Hub id."""
    scheduler: dict[str, Any]
    network: dict[str, Any]
    """Both are configs."""

    def mark(self, network: nn.Module) -> None:
        """The mark is not saved, and is kept by copies and by wrappers."""
        inner = network.module if isinstance(network, WrappedModule) else network
        vars(inner)[ATTRIBUTE] = self

    @staticmethod
    def of(network: nn.Module) -> Origin | None:
        return next((vars(layer)[ATTRIBUTE] for layer in network.modules() if ATTRIBUTE in vars(layer)), None)
