"""Flips and quarter turns of a batch of images."""

from collections.abc import Collection

import torch
from torch import Tensor


def views(pixels: Tensor, symmetries: Collection[str]) -> list[Tensor]:
    """The batch in each orientation that `symmetries` can reach, once, starting with its own."""
    reached = [pixels]
    if "turns" in symmetries:
        reached = [pixels.rot90(turns, (2, 3)) for turns in range(4)]
    if "hflip" in symmetries:
        reached += [view.flip(3) for view in reached]
    if "vflip" in symmetries and len(reached) < 8:
        reached += [view.flip(2) for view in reached]
    return reached


def random_views(pixels: Tensor, symmetries: Collection[str], draws: Tensor) -> Tensor:
    """Each image in one of its orientations, chosen by its draw from [0, 1)."""
    choices = torch.stack(views(pixels, symmetries)[::-1])
    return choices[(draws * len(choices)).long(), torch.arange(len(pixels))]
