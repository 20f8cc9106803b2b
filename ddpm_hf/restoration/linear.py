"""Upscaling, colourising and a user's own operator: one walk, with a measurement for each."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from ddpm_hf.config.choices import Kernel
from ddpm_hf.errors import UserError
from ddpm_hf.images import describe_channels
from ddpm_hf.restoration.blocks import Block, covering, whole
from ddpm_hf.restoration.canvas import WHOLE, Canvas, Region
from ddpm_hf.restoration.measurement import Measured, Measurement, Operator
from ddpm_hf.restoration.painter import Painter
from ddpm_hf.sampling import Chain
from ddpm_hf.sampling.solvers import Renoising

# Of rounding to 256 levels, which is all that a model knows of any picture.
ROUNDING_NOISE = 2 / 255 / math.sqrt(12)
# ITU-R 601, as Pillow converts to grey.
LUMA = (0.299, 0.587, 0.114)


class Walk(NamedTuple):
    """Its noise levels are ratios of noise to signal."""

    steps: int
    highest: float
    fresh_above: float
    lowest: float = 0.02
    probes: bool = False

    def solver(self, painter: Painter) -> Renoising:
        return painter.solver(self.steps, self.highest, self.lowest, self.fresh_above)


FAITHFUL = Walk(steps=20, highest=10, fresh_above=0, lowest=0.03)
SHARP = Walk(steps=20, highest=10, fresh_above=1.1, probes=True)
# Upscaling starts from the bicubic picture, with just enough noise to hide its blur.
NOISE_FOR_EACH_FACTOR = 0.35
FAITHFUL_UPSCALING = FAITHFUL._replace(steps=12)
SHARP_UPSCALING = SHARP._replace(steps=10)


def solve(painter: Painter, chain: Chain, measurement: Measurement, guess: Tensor, walk: Walk) -> Tensor:
    solver = walk.solver(painter)
    guided = chain.guided_by(lambda denoiser: Measured(denoiser, measurement, walk.probes))
    return guided.walk(solver.start(guess), solver)


def upscale(
    painter: Painter, pictures: Sequence[Canvas], factor: int, kernel: Kernel, sigma: float, steps: int | None
) -> list[Canvas]:
    height, width = pictures[0].size
    pictures[0].check_result((height * factor, width * factor), pictures[0].channels, painter.total_samples)
    pictures = [picture.fill_transparent_pixels() for picture in pictures]
    for picture in pictures:
        picture.check_channels(painter.channels)
    noise = _noise(pictures[0], sigma)
    sheets = painter.sheets(pictures, lambda picture: picture.enlarged(factor, noise))
    walk = SHARP_UPSCALING if painter.num_samples else FAITHFUL_UPSCALING
    walk = walk._replace(steps=steps or walk.steps, highest=NOISE_FOR_EACH_FACTOR * factor + 2 * noise)

    def draw(chain: Chain, block: Block) -> Tensor:
        rows, columns = (slice(span.start // factor, span.stop // factor) for span in block.outer)
        small = _measured(painter, pictures, (rows, columns), noise)
        down, across = (_shrinking(side, factor, kernel).to(small) for side in block.size)
        measurement = Measurement(lambda x: down @ x @ across.T, small, noise)
        guess = interpolate(small, block.size, mode="bicubic")
        return solve(painter, painter.continuing(chain, sheets, block), measurement, guess, walk)

    painter.paint(sheets, covering(sheets[0].size, painter.shape, factor), draw)
    return sheets


def colorize(painter: Painter, pictures: Sequence[Canvas], sigma: float, steps: int | None) -> list[Canvas]:
    if painter.channels != 3:
        raise UserError(f"The model is for {describe_channels(painter.channels)}. Use one for RGB to colourise.")
    for picture in pictures:
        picture.check_channels(3)
    noise = _noise(pictures[0], sigma)
    sheets = painter.sheets(pictures, lambda picture: picture.blank(3))
    weights = torch.tensor(LUMA).view(3, 1, 1).to(painter.device)

    def brightness(x: Tensor) -> Tensor:
        return (weights * x).sum(1, keepdim=True)

    def draw(chain: Chain, block: Block) -> Tensor:
        grey = brightness(_measured(painter, pictures, block.outer, noise))
        chain = painter.continuing(chain, sheets, block)
        return solve(
            painter, chain, Measurement(brightness, grey, noise), grey.repeat(1, 3, 1, 1), walk_for(painter, steps)
        )

    painter.paint(sheets, covering(pictures[0].size, painter.shape), draw)
    return sheets


def restore(
    painter: Painter,
    pictures: Sequence[Canvas],
    operator: Operator,
    sigma: float,
    size: tuple[int, int] | None,
    steps: int | None,
) -> list[Canvas]:
    """An operator may mix any pixels, so the picture is one block."""
    size = size or pictures[0].size
    noise = _noise(pictures[0], sigma)
    sheets = painter.sheets(pictures, lambda picture: picture.blank(painter.channels, size))

    def draw(chain: Chain, block: Block) -> Tensor:
        seen = painter.read(pictures, WHOLE, pictures[0].channels)
        guess = seen.new_zeros(len(seen), painter.channels, *size)
        _check_operator(operator, guess, seen)
        # The operator takes black as 0, where the model has −1.
        measurement = Measurement(operator, seen + 1 - operator(guess + 1).detach(), noise)
        return solve(painter, chain, measurement, guess, walk_for(painter, steps))

    painter.paint(sheets, [whole(size)], draw)
    return sheets


def walk_for(painter: Painter, steps: int | None = None) -> Walk:
    walk = SHARP if painter.num_samples else FAITHFUL
    return walk._replace(steps=steps or walk.steps)


def _noise(picture: Canvas, sigma: float) -> float:
    return math.hypot(picture.noise_level(sigma), ROUNDING_NOISE)


def _measured(painter: Painter, pictures: Sequence[Canvas], region: Region, noise: float) -> Tensor:
    return painter.read(pictures, region).clamp(-1 - 4 * noise, 1 + 4 * noise)


def _shrinking(length: int, factor: int, kernel: Kernel) -> Tensor:
    """The matrix of Pillow's filter of that name."""
    if kernel == "box":
        return torch.eye(length // factor).repeat_interleave(factor, 1) / factor
    return interpolate(torch.eye(length)[None, None], (length // factor, length), mode="bicubic", antialias=True)[0, 0]


def _check_operator(operator: Callable[[Tensor], Tensor], like: Tensor, seen: Tensor) -> None:
    first, second = torch.rand(2, *like.shape, generator=torch.Generator().manual_seed(0)).to(like)
    result = operator(first)
    if not isinstance(result, Tensor) or result.shape != seen.shape:
        found = tuple(result.shape) if isinstance(result, Tensor) else f"a {type(result).__name__}"
        raise UserError(
            f"The operator must turn a tensor of shape {tuple(like.shape)} into one of {tuple(seen.shape)}, "
            f"and gives {found}. Mend it, or give the result's size."
        )
    error = operator(2 * first - second) - (2 * result - operator(second))
    if not error.abs().max() <= 0.01 * result.abs().max():
        raise UserError("The operator is not linear. Leave out any clipping, rounding, offset or noise.")
    with suppress(RuntimeError):  # As from a detour through NumPy.
        if torch.func.vjp(operator, first)[1](result)[0].any():
            return
    raise UserError("No gradient passes through the operator. Write it with torch's own functions.")
