"""Small linear maps that slide along images, as sparse sums of rows.

In channels-last layout a pixel is a row of channels, and a line of pixels is a longer row. `embedding_bag` sums rows
with weights, so it pads, tiles and transforms in one pass, and needs no compiler.
"""

import math
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag


class RowSums:
    """A sparse matrix with `weights` at (`rows`, `columns`). A negative row or column stands for padding."""

    def __init__(self, rows: Tensor, columns: Tensor, weights: Tensor, shape: tuple[int, int]) -> None:
        rows, columns, weights = torch.broadcast_tensors(rows, columns, weights)
        real = (rows >= 0) & (columns >= 0)
        rows, order = rows[real].sort(stable=True)
        self.columns = columns[real][order].int()
        self.weights = weights[real][order]
        self.shape = shape
        self.offsets = torch.searchsorted(rows, torch.arange(shape[0] + 1), out_int32=True)

    @classmethod
    def applying(cls, matrix: Tensor, sources: Tensor, targets: Tensor) -> RowSums:
        """`matrix` takes the rows that are numbered along the last axis of `sources` to those of `targets`."""
        target, source = matrix.nonzero().T
        shape = (int(targets.max()) + 1, int(sources.max()) + 1)
        return cls(targets[..., target], sources[..., source], matrix[target, source], shape)

    def __matmul__(self, dense: Tensor) -> Tensor:
        table = dense.detach().reshape(self.shape[1], -1).contiguous()
        return embedding_bag(
            self.columns, table, self.offsets, mode="sum", per_sample_weights=self.weights, include_last_offset=True
        )

    @cached_property
    def transposed(self) -> RowSums:
        rows = torch.repeat_interleave(self.offsets.diff())
        return RowSums(self.columns.long(), rows, self.weights, self.shape[::-1])


class Separable:
    """A map along one side of an image and then the other, which sums a third as many rows as both at once."""

    def __init__(self, first: RowSums, second: RowSums) -> None:
        self.first = first
        self.second = second

    def __matmul__(self, dense: Tensor) -> Tensor:
        return self.second @ (self.first @ dense)

    @cached_property
    def transposed(self) -> Separable:
        return Separable(self.second.transposed, self.first.transposed)


def numbered(*shape: int) -> Tensor:
    """Each row's place in memory."""
    return torch.arange(math.prod(shape)).view(shape)
