"""The parts of a run that only Python can give: a network, a loss and a callback."""

from collections.abc import Callable
from typing import NamedTuple

from ddpm_hf.config.settings import TrainSettings
from ddpm_hf.losses import Loss
from ddpm_hf.pipeline import DDPMPaperPipeline
from ddpm_hf.training.own_network import OwnNetwork

Callback = Callable[[DDPMPaperPipeline, int, float], object]


class Custom(NamedTuple):
    network: OwnNetwork | None = None
    loss: Loss | None = None
    callback: Callback | None = None

    def settings(self, requested: TrainSettings) -> TrainSettings:
        """With what these parts decide filled in."""
        settings = self.network.settings(requested) if self.network else requested
        is_open = {"log_snr_mean", "log_snr_std"}.isdisjoint(requested.given())
        # A loss is written for uniform t, unless its author says otherwise.
        return settings.over({"noise_levels": "uniform"}) if self.loss and is_open else settings

    def format_changed_defaults(self, requested: TrainSettings) -> str:
        """Return the settings that these parts imply and `requested` leaves open, as `name=value` pairs."""
        explicit_values = requested.given()
        implied_values = self.settings(requested).given()
        return ", ".join(f"{name}={value}" for name, value in implied_values.items() if name not in explicit_values)

    def describe(self) -> dict[str, str]:
        """What a resumed run must be given again. Code cannot be stored, so these are names."""
        parts = {"network": self.network.describe()} if self.network else {}
        return parts | ({"loss": _name(self.loss)} if self.loss else {})


def _name(loss: Loss) -> str:
    """With the numbers that a `partial` gives it."""
    function = getattr(loss, "func", loss)
    name = getattr(function, "__name__", type(function).__name__)
    keywords = sorted(getattr(loss, "keywords", {}).items())
    numbers = [f"{key}={value:g}" for key, value in keywords if isinstance(value, int | float)]
    return f"{name}({', '.join(numbers)})" if numbers else name


NOTHING_CUSTOM = Custom()
