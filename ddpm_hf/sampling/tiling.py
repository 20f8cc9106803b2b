"""Pictures larger than a model's own: overlapping windows agree on one x̂_0 (MultiDiffusion, Bar-Tal et al. 2023)."""

import math
from dataclasses import replace
from itertools import batched, product
from operator import itemgetter

import torch
from torch import Tensor

from ddpm_hf.conditioning import UNCONDITIONAL, Condition
from ddpm_hf.denoiser import Denoiser
from ddpm_hf.images import Shape, even_indices
from ddpm_hf.process import Prediction
from ddpm_hf.runtime.hardware import batch_size_for
from ddpm_hf.sampling.chain import Chain
from ddpm_hf.sampling.guidance import Guidance

# The least share of a window's side that the next one covers too. Compressed files depend on it, and on the taper.
OVERLAP = 0.5


class Tiling(Guidance):
    """Calls `denoiser` on windows of its own `shape`, and blends them, trusting each most at its centre.

    Windows start on multiples of `stride`. A picture that is smaller than one is mirrored out to its size.
    """

    def __init__(self, denoiser: Denoiser, shape: Shape, stride: int = 1) -> None:
        super().__init__(denoiser)
        self.shape = shape
        self.stride = stride

    def forward(self, xt: Tensor, t: float | Tensor, condition: Condition = UNCONDITIONAL) -> Prediction:
        _, height, width = self.shape
        if xt.shape[2:] == (height, width):
            return self.denoiser(xt, t, condition)
        if xt.shape[2] < height or xt.shape[3] < width:
            prediction = self(self._mirrored(xt), t, condition.with_image(self._mirrored))
            return Prediction(*(part[:, :, : xt.shape[2], : xt.shape[3]] for part in prediction if part is not None))
        trust = torch.outer(_taper(height, xt.device), _taper(width, xt.device))
        total_trust = xt.new_zeros(xt.shape[2:])
        totals = [torch.zeros_like(xt), torch.zeros_like(xt)]
        windows = product(_spans(xt.shape[2], height, self.stride), _spans(xt.shape[3], width, self.stride))
        for group in batched(windows, max(1, batch_size_for(self.shape, xt.device) // len(xt)), strict=False):
            cuts = [itemgetter((..., rows, columns)) for rows, columns in group]
            times = t.expand(len(xt)).repeat(len(group)) if isinstance(t, Tensor) else t
            conditions = Condition.cat([condition.with_image(cut) for cut in cuts])
            prediction = self.denoiser(torch.cat([cut(xt) for cut in cuts]), times, conditions)
            outputs = [output.split(len(xt)) for output in prediction if output is not None]
            for index, (rows, columns) in enumerate(group):
                total_trust[rows, columns] += trust
                for total, output in zip(totals, outputs, strict=False):
                    total[:, :, rows, columns] += trust * output[index]
        return Prediction(*(total / total_trust for total in totals[: len(outputs)]))

    def _mirrored(self, x: Tensor) -> Tensor:
        for axis, side in zip((2, 3), self.shape[1:], strict=True):
            while x.shape[axis] < side:
                x = torch.cat([x, x.flip(axis)], axis).narrow(axis, 0, min(side, 2 * x.shape[axis]))
        return x


def tiled(chain: Chain, own: Shape, wanted: Shape) -> Chain:
    """The chain for images of the `wanted` shape, from that of a model with its `own`."""
    return chain if wanted == own else replace(chain, denoiser=Tiling(chain.denoiser, own))


def count_windows(own: Shape, wanted: Shape) -> int:
    return len(_spans(wanted[1], own[1])) * len(_spans(wanted[2], own[2]))


def _spans(length: int, side: int, stride: int = 1) -> list[slice]:
    count = math.ceil((length - side) / (side * (1 - OVERLAP))) + 1
    stride = stride if 2 * stride <= side else 1  # Longer ones could leave gaps.
    starts = even_indices(math.ceil((length - side) / stride) + 1, count) * stride
    return [slice(start, start + side) for start in starts.clip(max=length - side).tolist()]


def _taper(side: int, device: torch.device) -> Tensor:
    return torch.sin((torch.arange(side, device=device) + 0.5) * math.pi / side).square()
