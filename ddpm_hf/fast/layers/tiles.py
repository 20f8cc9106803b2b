"""Winograd's transforms of an image's tiles."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ddpm_hf.fast.layers.sparse import RowSums, Separable, numbered

# The side of a tile of output.
TILE = 4
# Pixels go through in groups of about this many tiles, whose transforms stay in the cache.
GROUP_TILES = 256


class Scheme(NamedTuple):
    output: Tensor
    """Aᵀ."""
    filter: Tensor
    """G, on both sides of a flattened filter."""
    input: Tensor
    """Bᵀ."""


def _toom_cook(points: list[float], zoom: int) -> Scheme:
    def evaluate(terms: int) -> Tensor:  # A polynomial at the points and at infinity.
        powers = torch.vander(torch.tensor(points, dtype=torch.float64), terms, increasing=True)
        return torch.cat([powers, torch.eye(terms)[-1:]])

    # The input's pixel under each of the six that a tile reads.
    sources = (torch.arange(TILE + 2) + zoom - 1) // zoom
    input = (evaluate(TILE + 2).inverse().T @ torch.eye(int(sources[-1]) + 1).double()[sources]).round(decimals=12)
    used = input.any(1)
    filter = evaluate(3)[used]
    return Scheme(evaluate(TILE)[used].T.float(), torch.kron(filter, filter).float(), input[used].float())


# By zoom. The first points round less than the usual 0, ±1, ±2. With the second, a doubled image has nothing at −1.
SCHEMES = {1: _toom_cook([0, 0.625, -0.625, 1.5, -1.5], 1), 2: _toom_cook([0, 1, -1, 1.75, -1.75], 2)}


class Group(NamedTuple):
    """A few images, or a band of a large one."""

    images: slice
    input_rows: slice
    output_rows: slice
    frequencies: int
    into: Separable
    """From pixels to frequencies × tiles."""
    back: Separable

    def of_input(self, x: Tensor) -> Tensor:
        return x[self.images, :, self.input_rows].permute(0, 2, 3, 1)

    def of_output(self, y: Tensor) -> Tensor:
        return y[self.images, :, self.output_rows].permute(0, 2, 3, 1)

    def spectrum(self, x: Tensor) -> Tensor:
        """(frequencies, tiles, channels)."""
        return (self.into @ self.of_input(x)).view(self.frequencies, -1, x.shape[1])


def count_tiles(height: int, width: int) -> int:
    return math.ceil(height / TILE) * math.ceil(width / TILE)


def groups(output_shape: Sequence[int], zoom: int) -> list[Group]:
    count, _, height, width = output_shape
    images = max(1, GROUP_TILES // count_tiles(height, width))
    rows = TILE * max(1, GROUP_TILES // count_tiles(TILE, width))
    found = []
    for first, top in product(range(0, count, images), range(0, height, rows)):
        last, bottom = min(first + images, count), min(top + rows, height)
        above, below = int(top > 0), int(bottom < height)
        read = slice(top // zoom - above, bottom // zoom + below)
        transforms = _transforms(last - first, bottom - top, width, above, below, zoom)
        found.append(Group(slice(first, last), read, slice(top, bottom), len(SCHEMES[zoom].filter), *transforms))
    return found


@lru_cache(maxsize=32)
def _transforms(count: int, height: int, width: int, above: int, below: int, zoom: int) -> tuple[Separable, Separable]:
    """For `height` rows of output. Where the image goes on `above` or `below`, a row of it is read and not padding."""
    scheme = SCHEMES[zoom]
    points, window = scheme.input.shape
    down, across = math.ceil(height / TILE), math.ceil(width / TILE)
    spectra = numbered(points, points, count, down, across).permute(2, 3, 0, 4, 1)
    # Halfway, there is a line of pixels for each point and each line of tiles.
    lines = numbered(count, down, points)
    rows_read = _windows(numbered(count, above + height // zoom + below), down, window, TILE // zoom, 1 - above)
    pixels_read = _windows(numbered(*lines.shape, width // zoom), across, window, TILE // zoom, 1)
    rows_written = _windows(numbered(count, height), down, TILE, TILE, 0)
    pixels_written = _windows(numbered(*lines.shape, width), across, TILE, TILE, 0)
    into = RowSums.applying(scheme.input, rows_read, lines), RowSums.applying(scheme.input, pixels_read, spectra)
    back = (
        RowSums.applying(scheme.output, spectra, pixels_written),
        RowSums.applying(scheme.output, lines, rows_written),
    )
    return Separable(*into), Separable(*back)


def _windows(rows: Tensor, count: int, size: int, stride: int, before: int) -> Tensor:
    """`count` of them along the last axis, which is padded at both ends."""
    after = (count - 1) * stride + size - before - rows.shape[-1]
    return pad(rows, (before, after), value=-1).unfold(-1, size, stride)
