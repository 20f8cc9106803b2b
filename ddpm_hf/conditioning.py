"""What a network is told besides x_t and t, and the classes that are the usual case of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ddpm_hf.errors import UserError, listing
from ddpm_hf.runtime.transfer import to_device
from ddpm_hf.storage.stock import CLASS_NAMES_KEY

Label = int | str | None
INPUT_IMAGE = "input_image"
# A sinusoidal class embedding does not record its class count, so the indices of ImageNet are accepted.
SINUSOIDAL_CLASS_COUNT = 1000
Labels = Label | Sequence[Label] | Tensor | np.ndarray


class Condition:
    """Tensors with a row for each sample, which the network gets as keyword arguments.

    Args:
        inputs: by the name of the network's argument.

    Examples:
        >>> condition = Condition(class_labels=torch.tensor([3, 7]))
        >>> condition[:1].inputs
    """

    def __init__(self, **inputs: Tensor) -> None:
        self.inputs = inputs

    @classmethod
    def of_input(cls, image: Tensor) -> Condition:
        """For a model of pairs. `image` is on [−1, 1], and the network gets it as further channels of x_t."""
        return cls(**{INPUT_IMAGE: image})

    def with_image(self, change: Callable[[Tensor], Tensor]) -> Condition:
        """With `change` made to the input image, if there is one."""
        return self | Condition.of_input(change(self.inputs[INPUT_IMAGE])) if INPUT_IMAGE in self.inputs else self

    def __getitem__(self, rows: slice | Tensor) -> Condition:
        return Condition(**{name: tensor[rows] for name, tensor in self.inputs.items()})

    def __or__(self, other: Condition) -> Condition:
        """Both sets of inputs. Where they share a name, `other` counts."""
        return Condition(**self.inputs | other.inputs)

    def check_rows(self, count: int) -> None:
        for name, tensor in self.inputs.items():
            rows = len(tensor) if isinstance(tensor, Tensor) and tensor.ndim else 0
            if rows != count:
                raise UserError(f"The condition's {name} has {rows} row(s). Give a tensor with {count}, one a sample.")

    def to(self, device: torch.device) -> Condition:
        """The same inputs on `device`."""
        return Condition(**{name: to_device(tensor, device) for name, tensor in self.inputs.items()})

    @staticmethod
    def cat(parts: Sequence[Condition]) -> Condition:
        """The condition of several batches, one after another."""
        return Condition(**{name: torch.cat([part.inputs[name] for part in parts]) for name in parts[0].inputs})


UNCONDITIONAL = Condition()


@dataclass(frozen=True)
class Classes:
    """The classes that a network knows, in index order. An unconditional one knows none."""

    names: list[str]
    can_go_without: bool = True
    """Whether it has also learned to run with no class, as ours do."""

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Classes:
        if names := config.get(CLASS_NAMES_KEY):
            return cls(list(names))
        # A stock network has no names, so its indices serve.
        is_sinusoidal = config.get("class_embed_type") == "timestep"
        count = config.get("num_class_embeds") or (SINUSOIDAL_CLASS_COUNT if is_sinusoidal else 0)
        return cls([str(index) for index in range(count)], can_go_without=False)

    @property
    def no_class(self) -> int:
        """The index that stands for no class."""
        if not self.can_go_without:
            raise UserError("This model was not trained to run without a class. Give one, and use no guidance.")
        return len(self.names)

    def network_config(self) -> dict[str, Any]:
        return {"num_class_embeds": self.no_class + 1, CLASS_NAMES_KEY: self.names} if self.names else {}

    def in_turn(self, count: int) -> list[str] | None:
        """A label for each of `count` images, going round the classes."""
        return list(islice(cycle(self.names), count)) or None

    def encode(self, labels: Labels, count: int) -> Condition:
        """The condition of `count` images, from one name or index, or from one for each. None is no class."""
        if not self.names:
            if labels is not None:
                raise UserError("This model has no classes. Leave the class out, or train a conditional model.")
            return UNCONDITIONAL
        given = plain_labels(labels)
        each = given if is_label_list(given) else [given] * count
        if len(each) != count:
            raise UserError(f"There are {len(each)} classes for {count} images. Pass one, or one for each.")
        self._refuse_mixed_numbers(each)
        return Condition(class_labels=torch.tensor([self._index(label) for label in each]))

    def indices(self, labels: Labels, count: int) -> list[int | None]:
        """As `encode`, with None for an image that has no class."""
        encoded = self.encode(labels, count).inputs.get("class_labels", torch.zeros(count, dtype=torch.long))
        return [index if index < len(self.names) else None for index in encoded.tolist()]

    def _index(self, label: Label) -> int:
        if label is None:
            return self.no_class
        label = plain_labels(label)
        name = str(label)
        # Where classes are called 1, 2 and 10, a number is a name first.
        if name in self.names and not isinstance(label, _Index):
            return self.names.index(name)
        if not (name.isdecimal() and int(name) < len(self.names)):
            known = f"0 to {len(self.names) - 1}, or one of: {listing(self.names, 50)}"
            raise UserError(f"Unknown class {label!r}. Use {known}.")
        return int(name)

    def _refuse_mixed_numbers(self, labels: Sequence[Label]) -> None:
        """For classes called 1, 2 and 3, the list [0, 1, 2] would give the first twice."""
        numbers = {label for label in labels if type(label) is int}
        named = {number for number in numbers if str(number) in self.names}
        if named != numbers and any(self.names.index(str(number)) != number for number in named):
            raise UserError(
                "Some of these numbers are class names and some are not. Pass strings, or a tensor of indices."
            )


class _Index(int):
    """A class's place among the names, even if some class has this number as its name."""


def plain_labels(labels: Any) -> Any:
    """Python values in the place of a tensor or an array, whose numbers are indices."""
    if not isinstance(labels, Tensor | np.ndarray | np.generic):
        return labels
    if labels.ndim:
        return [plain_labels(label) for label in labels]  # type: ignore[union-attr]
    value = labels.item()
    return _Index(value) if isinstance(value, int) else value


def is_label_list(labels: object) -> bool:
    return isinstance(labels, Sequence) and not isinstance(labels, str)
