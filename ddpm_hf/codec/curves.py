"""The sizes of real files against their distortion, each as a mean over some pictures."""

from collections.abc import Sequence
from statistics import mean
from typing import NamedTuple

import torch
from torch import Tensor

from ddpm_hf.codec.classical import CODECS

QUALITIES = range(0, 101, 5)
OURS = "ddpm_hf"


class Point(NamedTuple):
    file_bytes: float
    header_bytes: float
    rmse: float
    """On the 0..255 scale."""

    @classmethod
    def of(cls, sizes: Sequence[int], headers: Sequence[int], decoded: Sequence[Tensor], truth: Tensor) -> Point:
        errors = torch.stack(list(decoded)).float() - truth
        return cls(mean(sizes), mean(headers), float(errors.square().mean().sqrt()))


class Curves(NamedTuple):
    values: int
    """In each picture."""
    points: dict[str, list[Point]]
    """By codec."""


def classical_curves(pictures: Tensor) -> dict[str, list[Point]]:
    """For a batch of bytes. These codecs hold grey and RGB alone."""
    curves = {}
    for name, codec in CODECS.items() if pictures.shape[1] in (1, 3) else ():
        points = []
        for setting in zip(*(codec.trials(pixels, QUALITIES) for pixels in pictures), strict=True):
            files, decoded = zip(*setting, strict=True)
            points.append(Point.of(list(map(len, files)), list(map(codec.header_bytes, files)), decoded, pictures))
        curves[name] = _unbeaten(points)
    return curves


def _unbeaten(points: Sequence[Point]) -> list[Point]:
    best: list[Point] = []
    for point in sorted(points):
        if not best or point.rmse < best[-1].rmse:
            best.append(point)
    return best
