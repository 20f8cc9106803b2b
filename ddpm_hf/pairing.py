"""What a model that was trained on pairs knows of its input images. It is kept in the network's config."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ddpm_hf.images import Shape
from ddpm_hf.storage.stock import INPUT_KEY


@dataclass(frozen=True)
class LabelSet:
    """The classes of a dataset of label maps."""

    values: list[list[int]]
    """Each label's stored value or color."""
    palette: list[int] | None = None
    """The files' palette, as flat RGB triples."""


@dataclass(frozen=True)
class Pairing:
    channels: int
    made_by: str | None = None
    """`--input-from`, if the inputs were made from the images."""
    window: str | None = None
    """Of deep and float inputs."""
    gain: int = 1
    """What the bytes of a mask are multiplied by, in a model of format version 2."""
    zoom: float | None = 1.0
    """The model's pixels for each of an input's, along a side. None where inputs of mixed sizes were made to fit it."""
    input_labels: LabelSet | None = None
    target_labels: LabelSet | None = None
    """These two are set where that side of the pairs holds label maps."""

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Pairing | None:
        if not (fields := config.get(INPUT_KEY)):
            return None
        label_sets = {name: LabelSet(**fields[name]) for name in ("input_labels", "target_labels") if fields.get(name)}
        return cls(**fields | label_sets)

    def network_config(self) -> dict[str, Any]:
        return {INPUT_KEY: asdict(self)}

    @property
    def factor(self) -> int:
        """That of `downscale`, or 1."""
        return downscale_factor(self.made_by)

    def size_for(self, size: tuple[int, int], model: Shape) -> tuple[int, int]:
        """That at which the model sees an input of this size on the scale that it was trained at."""
        zoom = self.zoom or max(model[1] / size[0], model[2] / size[1])
        return max(1, round(size[0] * zoom)), max(1, round(size[1] * zoom))


def downscale_factor(made_by: str | None) -> int:
    return int((made_by or "").partition(":")[2] or 1)
