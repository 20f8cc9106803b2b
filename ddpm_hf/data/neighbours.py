"""Nearest neighbours, in memory that does not grow with the set that is searched."""

from collections.abc import Iterable

import torch
from torch import Tensor

BLOCK = 1024


def nearest(queries: Tensor, blocks: Iterable[Tensor], count: int) -> tuple[Tensor, Tensor]:
    """The distances and indices of each query's `count` nearest rows among `blocks`, nearest first."""
    distances, indices, start = torch.empty(len(queries), 0), torch.empty(len(queries), 0, dtype=torch.long), 0
    for block in blocks:
        rows = block.flatten(1).float()
        centre = rows.mean(0)  # Distances come from dot products, which lose less about the centre.
        rows = rows - centre
        parts = (torch.cdist(part.flatten(1) - centre, rows) for part in queries.split(BLOCK))
        found = [part.topk(min(count, len(rows)), largest=False) for part in parts]
        distances = torch.cat([distances, torch.cat([best.values for best in found])], 1)
        indices = torch.cat([indices, torch.cat([best.indices for best in found]) + start], 1)
        distances, order = distances.topk(min(count, distances.shape[1]), largest=False)
        indices, start = indices.gather(1, order), start + len(rows)
    return distances, indices
