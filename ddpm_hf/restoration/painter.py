"""What the methods share: the model in windows, noise for each result, and the walk over a picture's blocks."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ddpm_hf.images import Shape
from ddpm_hf.restoration.blocks import Block
from ddpm_hf.restoration.canvas import Canvas, Region
from ddpm_hf.restoration.measurement import Measured, Measurement
from ddpm_hf.runtime.seeds import noise_like
from ddpm_hf.sampling import Chain
from ddpm_hf.sampling.solvers import Renoising
from ddpm_hf.sampling.tiling import Tiling
from ddpm_hf.sampling.timesteps import noise_grid


@dataclass(frozen=True)
class Painter:
    """Draws the results for some pictures of one size.

    Each picture has `num_samples` results, or with 0 one that estimates their mean. That is the mean of two walks whose
    noise is opposite, which cancels all of the noise's effect that is linear. The chain has a row for each walk.
    """

    chain: Chain
    """Its condition has a row for each result."""
    shape: Shape
    """The model's."""
    device: torch.device
    generators: list[torch.Generator]
    """One for each result."""
    num_samples: int
    advance: Callable[[float], None]
    """Is told of each share of the work that is done."""
    total_samples: int = 0
    """Of each picture, if other painters draw some of them."""

    @property
    def channels(self) -> int:
        return self.shape[0]

    def sheets(self, pictures: Sequence[Canvas], make: Callable[[Canvas], Canvas]) -> list[Canvas]:
        """A canvas for each result."""
        first = make(pictures[0])
        pictures[0].check_result(first.size, first.channels, self.total_samples)
        del first
        return [make(picture) for picture in pictures for _ in range(self.num_samples or 1)]

    def read(self, canvases: Sequence[Canvas], region: Region, channels: int | None = None) -> Tensor:
        """A row for each walk, from a canvas for each picture or for each result."""
        return self.for_each_walk(torch.stack([canvas.read(channels or self.channels, region) for canvas in canvases]))

    def for_each_walk(self, x: Tensor) -> Tensor:
        walks = len(self.generators) * (1 if self.num_samples else 2)
        return x.repeat_interleave(walks // len(x), 0).to(self.device)

    def noise(self, like: Tensor) -> Tensor:
        if self.num_samples:
            return noise_like(like, self.generators)
        noise = noise_like(like[::2], self.generators)
        return torch.stack([noise, -noise], 1).flatten(0, 1)

    def for_each_result(self, x: Tensor) -> Tensor:
        return x if self.num_samples else (x[::2] + x[1::2]) / 2

    def solver(self, steps: int, highest: float, lowest: float, fresh_above: float) -> Renoising:
        """Between two ratios of noise to signal."""
        process = self.chain.denoiser.process
        on_grid = replace(process, grid=noise_grid(process, steps, lowest, highest))
        return Renoising(on_grid, self.noise, fresh_above)

    def paint(
        self, sheets: Sequence[Canvas], blocks: Sequence[Block], draw: Callable[[Chain, Block], Tensor], stride: int = 1
    ) -> None:
        """Write on `sheets` what `draw` gives for each block, in a row for each walk.

        Args:
            stride: windows start on its multiples.
        """
        area = sum(math.prod(block.size) for block in blocks)
        results = torch.arange(len(sheets))
        condition = self.chain.condition[results if self.num_samples else results.repeat_interleave(2)]
        chain = replace(self.chain, denoiser=Tiling(self.chain.denoiser, self.shape, stride), condition=condition)
        for block in blocks:
            progress = partial(self._counted, math.prod(block.size) / area)
            drawn = self.for_each_result(draw(replace(chain, progress=progress), block))
            for sheet, x in zip(sheets, drawn, strict=True):
                sheet.write(_faded_in(x[:, *block.inner].cpu(), sheet, block), block.core)

    def continuing(
        self, chain: Chain, sheets: Sequence[Canvas], block: Block, transform: Callable[[Tensor], Tensor] = lambda x: x
    ) -> Chain:
        """`chain`, held to what earlier blocks of a `covering` have drawn, so that a sample goes on with no seam.

        `transform` maps their pixels to the domain in which `chain` runs.
        """
        rows, columns = block.inner
        if not (self.num_samples and (rows.start or columns.start)):
            return chain
        is_drawn = torch.zeros(block.size)
        is_drawn[: rows.start] = 1
        is_drawn[: rows.stop, : columns.start] = 1
        drawn = Measurement.of_pixels(transform(self.read(sheets, block.outer).clamp(-1, 1)), is_drawn.to(self.device))
        return chain.guided_by(lambda denoiser: Measured(denoiser, drawn))

    def _counted(self, share: float, times: Sequence[float]) -> Iterator[float]:
        for t in times:
            yield t
            self.advance(share / len(times))


def _faded_in(x: Tensor, sheet: Canvas, block: Block) -> Tensor:
    if not any(block.fades):
        return x
    down, across = (
        (torch.arange(1, length + 1) / (fade + 1)).clamp(max=1)
        for length, fade in zip(x.shape[1:], block.fades, strict=True)
    )
    share = torch.outer(down, across)
    return sheet.read(len(x), block.core).lerp(x, share).where(share < 1, x)
