"""The noise that both sides can draw. In each round, a lane's byte and its byte before name one of 65,536 vectors.

A round's vectors are one normal draw with its signs flipped by the rows of a Hadamard matrix. So a fast transform
compares all of them with a residual for the price of a few.
"""

import hashlib
import math
from collections.abc import Iterator
from functools import reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

# Their scores fill a processor's cache.
LANES_AT_ONCE = 8
# The entry (a, b) is −1 where a and b share an odd number of one bits.
HADAMARD = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 4)


def normal_quantiles(count: int) -> Tensor:
    return torch.special.ndtri((torch.arange(count, dtype=torch.float64) + 0.5) / count)


NORMAL = normal_quantiles(2**16).float().numpy()


def vector(count: int, offset: int, before: np.ndarray, chosen: np.ndarray) -> Tensor:
    """The standard normal noise of the round at `offset` in the body. It has a byte for each lane in `chosen`."""
    columns, normal = _draw(count, offset)
    rows = np.tile(256 * before.astype(np.uint16) + chosen, math.ceil(count / len(chosen)))[:count]
    is_flipped = np.bitwise_count(rows & columns) & 1
    return torch.from_numpy(normal * (1 - 2 * is_flipped.astype(np.float32)))


def scores(residual: Tensor, offset: int, lanes: int) -> Iterator[tuple[slice, Tensor]]:
    """A few lanes at a time: each vector's product with `residual`, as (lane, the byte before, the byte chosen)."""
    columns, normal = _draw(residual.numel(), offset)
    places = _dealt(torch.from_numpy(columns.astype(np.int64)), lanes)
    values = _dealt(residual.flatten() * torch.from_numpy(normal), lanes)
    for first in range(0, lanes, LANES_AT_ONCE):
        some = slice(first, first + LANES_AT_ONCE)
        sums = torch.zeros(len(values[some]), 2**16).scatter_add_(1, places[some], values[some])
        for _ in range(4):  # Each pass transforms four bits of the index, and moves them to its end.
            sums = sums.view(len(sums), 16, -1).mT @ HADAMARD
        yield some, sums.view(-1, 256, 256)


def _dealt(values: Tensor, lanes: int) -> Tensor:
    """A row for each lane, which take the values in turn. Zeros fill the last turn."""
    return pad(values, (0, -len(values) % lanes)).view(-1, lanes).T


def _draw(count: int, offset: int) -> tuple[np.ndarray, np.ndarray]:
    # SHAKE is a fixed standard. torch's and NumPy's generators may change with the release or the machine.
    stream = hashlib.shake_128(b"ddpm" + offset.to_bytes(4, "little")).digest(4 * count)
    columns, quantiles = np.frombuffer(stream, "<u2").reshape(-1, 2).T
    return columns, NORMAL.take(quantiles)
