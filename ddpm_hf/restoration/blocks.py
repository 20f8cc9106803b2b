"""The parts of a picture that are drawn one after another, so that the work's memory does not grow with it."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from ddpm_hf.images import Shape
from ddpm_hf.restoration.canvas import Region

# In pixels, unless that is under two of the model's windows.
BLOCK_SIDE = 256
# In the pixels of a picture that is upscaled. Its filter reaches two of them past a fade, which takes half the margin.
LEAST_MARGIN = 4
# A box that a hole fills less of than this is split, so as to follow a scratch.
LEAST_FILL = 0.25


class Block(NamedTuple):
    core: Region
    """What it draws."""
    outer: Region
    """That with its surroundings, which the model also sees."""
    fades: tuple[int, int] = (0, 0)
    """The first rows and columns of the core, which earlier blocks have drawn too."""

    @property
    def size(self) -> tuple[int, int]:
        return _sides(self.outer)

    @property
    def inner(self) -> Region:
        """Where the core lies within `outer`."""
        rows, columns = (
            slice(span.start - outer.start, span.stop - outer.start)
            for span, outer in zip(self.core, self.outer, strict=True)
        )
        return rows, columns


class _Span(NamedTuple):
    """One side of a block."""

    core: slice
    outer: slice
    fade: int


def covering(size: tuple[int, int], model: Shape, multiple: int = 1) -> list[Block]:
    """Blocks for a whole picture. Their outer edges lie on multiples of `multiple`."""
    rows, columns = (_spans(length, side, multiple) for length, side in zip(size, model[1:], strict=True))
    return [
        Block((down.core, across.core), (down.outer, across.outer), (down.fade, across.fade))
        for down, across in product(rows, columns)
    ]


def whole(size: tuple[int, int]) -> Block:
    region = (slice(0, size[0]), slice(0, size[1]))
    return Block(region, region)


def around(hole: np.ndarray, model: Shape) -> list[Block]:
    """Blocks for the true pixels of `hole`, and as little else as may be."""
    return [
        Block(box, (_widened(box[0], model[1], hole.shape[0]), _widened(box[1], model[2], hole.shape[1])))
        for box in _boxes(hole, whole(hole.shape).core, max(model[1:]))
    ]


def _spans(length: int, side: int, multiple: int) -> Iterator[_Span]:
    margin = max(math.ceil(side / 2 / multiple), LEAST_MARGIN) * multiple
    count = math.ceil(length / _longest(side))
    stride = math.ceil(length / count / multiple) * multiple
    for start in range(0, length, stride):
        stop = min(start + stride, length)
        fade = min(start, margin // 2)
        yield _Span(slice(start - fade, stop), slice(max(0, start - margin), min(stop + margin, length)), fade)


def _longest(side: int) -> int:
    return max(BLOCK_SIDE, 2 * side)


def _boxes(hole: np.ndarray, region: Region, side: int) -> Iterator[Region]:
    if not hole[region].any():
        return
    box = _tight(hole, region)
    axis = int(np.argmax(_sides(box)))
    length = _sides(box)[axis]
    if length <= 2 * side or (length <= _longest(side) and hole[box].mean() >= LEAST_FILL):
        yield box
        return
    # The cut goes through the least of the hole, and as near the middle as that allows.
    counts = hole[box].sum(1 - axis)
    cuts = range(length // 4 + 1, length - length // 4)
    cut = box[axis].start + min(cuts, key=lambda line: (counts[line], abs(2 * line - length)))
    for part in (slice(box[axis].start, cut), slice(cut, box[axis].stop)):
        yield from _boxes(hole, (box[0], part) if axis else (part, box[1]), side)


def _tight(hole: np.ndarray, region: Region) -> Region:
    rows, columns = (region[axis].start + np.flatnonzero(hole[region].any(1 - axis)) for axis in (0, 1))
    return slice(int(rows[0]), int(rows[-1]) + 1), slice(int(columns[0]), int(columns[-1]) + 1)


def _widened(span: slice, side: int, length: int) -> slice:
    """By a quarter of a window at each end, and to a whole window at least."""
    wanted = min(max(span.stop - span.start + side // 2, side), length)
    start = min(max(0, (span.start + span.stop - wanted) // 2), length - wanted)
    return slice(start, start + wanted)


def _sides(region: Region) -> tuple[int, int]:
    return region[0].stop - region[0].start, region[1].stop - region[1].start
