"""From one picture or many to batches, and to a generator for each result."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from ddpm_hf.config.choices import MAX_SAMPLES
from ddpm_hf.errors import UserError, whole_number
from ddpm_hf.images import Shape
from ddpm_hf.restoration.blocks import BLOCK_SIDE
from ddpm_hf.restoration.canvas import Canvas, Picture
from ddpm_hf.runtime.hardware import batch_size_for
from ddpm_hf.runtime.seeds import Generators, draw_seed, image_generators

type Pictures = Picture | Sequence[Picture]
# Of the samples that go through the sampler together. A smaller image is padded to at least the model's size.
MAX_PIXELS_AT_ONCE, MIN_COUNTED_SIDE = 2**20, 128


@dataclass(frozen=True)
class Seeds:
    """How many results each picture gets, and where their noise comes from."""

    num_samples: int
    generator: Generators

    def __post_init__(self) -> None:
        if whole_number(self.num_samples, "The number of samples") < 0:
            raise UserError(f"The number of samples cannot be {self.num_samples}. Give 0 for the faithful estimate.")
        if self.num_samples > MAX_SAMPLES:
            raise UserError(f"The number of samples can be at most {MAX_SAMPLES}, not {self.num_samples}.")

    @property
    def results_for_each(self) -> int:
        return self.num_samples or 1

    def generators(self, pictures: int) -> list[torch.Generator]:
        """One for each result, so that batching changes none."""
        count = pictures * self.results_for_each
        if not isinstance(self.generator, list):
            return image_generators(draw_seed(self.generator), range(count))
        if len(self.generator) != count:
            raise UserError(f"There are {len(self.generator)} generators for {count} results. Pass one for each.")
        return self.generator


def is_several(image: Pictures) -> bool:
    return isinstance(image, list | tuple) or (isinstance(image, np.ndarray | Tensor) and image.ndim == 4)


def as_list(image: Pictures) -> list[Picture]:
    pictures: list[Picture] = list(image) if is_several(image) else [image]  # type: ignore[arg-type, list-item]
    if not pictures:
        raise UserError("The list of images is empty.")
    return pictures


def groups(pictures: Sequence[Canvas], model: Shape, device: torch.device, results_for_each: float) -> Iterator[slice]:
    """Runs of pictures of one size and scale, each of about a batch."""
    start = 0
    for (size, _), run in groupby(pictures, lambda picture: (picture.size, picture.window)):
        end = start + len(list(run))
        batch = batch_size_for((model[0], max(size[0], model[1]), max(size[1], model[2])), device)
        count = max(1, math.floor(batch / results_for_each))
        yield from (slice(first, min(first + count, end)) for first in range(start, end, count))
        start = end


def split_results(group: slice, results_for_each: int, size: tuple[int, int]) -> Iterator[slice]:
    """Yield the rows of a group's results, in parts if one image has too many samples to draw at once."""
    start, stop = group.start * results_for_each, group.stop * results_for_each
    block_pixels = math.prod(min(max(side, MIN_COUNTED_SIDE), BLOCK_SIDE) for side in size)
    part_size = max(1, MAX_PIXELS_AT_ONCE // block_pixels) if group.stop - group.start == 1 else stop - start
    return (slice(first, min(first + part_size, stop)) for first in range(start, stop, part_size))


class Meter:
    """Tells a progress bar of each whole per cent."""

    def __init__(self, update: Callable[[int], object]) -> None:
        self.update = update
        self.done = 0.0

    def part(self, size: float) -> Callable[[float], None]:
        """What to tell of each share of a part of the work."""
        return lambda share: self._advance(size * share)

    def _advance(self, share: float) -> None:
        before = round(100 * self.done)
        self.done += share
        self.update(round(100 * self.done) - before)
