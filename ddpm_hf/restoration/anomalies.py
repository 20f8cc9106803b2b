"""Where a picture is unlikely: with some noise added, the model steadily draws something else there."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv2d

from ddpm_hf.data.formats import Values
from ddpm_hf.data.window import UNIT_RANGES
from ddpm_hf.restoration.blocks import Block, covering
from ddpm_hf.restoration.canvas import Canvas
from ddpm_hf.restoration.painter import Painter
from ddpm_hf.sampling import Chain

# Ratios of noise to signal. The lowest sees odd texture, and the highest odd shapes and colours.
LEVELS = (0.06, 0.22, 1.0)
DRAWS = 2
# In pixels.
SMOOTHING = 3.5
# Smoothing this power of the squared error lets a few large ones count for more than many small ones.
POWER = 1.5
# So that a picture that is mostly blank does not divide by nothing.
LEAST_USUAL = 0.003


def score(painter: Painter, pictures: Sequence[Canvas]) -> list[np.ndarray]:
    """The squared error of the mean x̂_0, in units of the noise, as a geometric mean over the levels.

    A busy picture has more of it everywhere, so it is divided by the square root of its median.
    """
    for picture in pictures:
        picture.check_channels(painter.channels)
    seen = [picture.as_trained_on(painter.channels) for picture in pictures]
    sheets = [Canvas(Values(np.zeros((*picture.size, 1), np.float32)), UNIT_RANGES[1]) for picture in pictures]

    def draw(chain: Chain, block: Block) -> Tensor:
        x0 = painter.read(seen, block.outer)
        times = chain.denoiser.process.nearest_time(torch.tensor(LEVELS)).tolist()
        errors = [_smoothed(_squared_bias(painter, chain, x0, int(t))) for t in chain.progress(times)]
        return painter.for_each_walk(torch.stack(errors).log().mean(0).exp())

    painter.paint(sheets, covering(pictures[0].size, painter.shape), draw)
    maps = [sheet.values.light[..., 0] for sheet in sheets]
    return [error / np.sqrt(max(float(np.median(error)), LEAST_USUAL), dtype=np.float32) for error in maps]


def _squared_bias(painter: Painter, chain: Chain, x0: Tensor, t: int) -> Tensor:
    process = chain.denoiser.process
    denoise = chain.denoiser.for_inference()
    condition = chain.condition.to(x0.device)
    noisy = (process.marginal(x0, t).sample(painter.noise(x0)) for _ in range(DRAWS))
    estimates = torch.stack([process.clipped(denoise(xt, t, condition)).x0 for xt in noisy])
    bias = painter.for_each_result(estimates.mean(0) - x0)
    return bias.square().mean(1, keepdim=True) * float(process.snr[t])


def _smoothed(error: Tensor) -> Tensor:
    """By a Gaussian. At the edges, what lies outside does not count."""
    reach = round(3 * SMOOTHING)
    bell = torch.exp(-((torch.arange(-reach, reach + 1, device=error.device) / SMOOTHING) ** 2) / 2)

    def blurred(x: Tensor) -> Tensor:
        return conv2d(conv2d(x, bell.view(1, 1, -1, 1), padding="same"), bell.view(1, 1, 1, -1), padding="same")

    return (blurred(error**POWER) / blurred(torch.ones_like(error[:1]))).clamp(min=0) ** (1 / POWER)
