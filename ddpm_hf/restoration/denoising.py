"""Denoising. A noisy picture is an x_t, so one evaluation gives its posterior mean, and the chain gives samples."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ddpm_hf.config.spelling import get_logger
from ddpm_hf.process import per_sample
from ddpm_hf.restoration.blocks import Block, covering
from ddpm_hf.restoration.canvas import Canvas
from ddpm_hf.restoration.detail_recovery import recover_detail
from ddpm_hf.restoration.noise_level import NoiseModel, estimate_noise
from ddpm_hf.restoration.painter import Painter
from ddpm_hf.sampling import Chain

logger = get_logger(__name__)
SAMPLE_STEPS = 10
# The noise of the last step, as a share of the picture's.
LAST_NOISE = 0.1
# Each at least halves the error.
UNBIASING_ROUNDS = 8


def denoise(painter: Painter, pictures: Sequence[Canvas], sigma: float | None, steps: int | None) -> list[Canvas]:
    """Samples need a grid for their own noise level, so they are drawn for one picture at a time."""
    noise_models = {picture: _get_noise_model(picture, sigma, painter.channels) for picture in pictures}
    sheets = painter.sheets(pictures, lambda picture: picture.enlarged(noise=noise_models[picture].level))
    is_grey = torch.tensor([picture.is_grey and painter.channels == 3 for picture in pictures])
    is_clipped = torch.tensor([_clipped_ends(picture) for picture in pictures])
    own = torch.tensor([model.level for model in noise_models.values()])
    # Three equal channels have their noise in common. With that much noise in its colour too, it is white again.
    white = own * torch.where(is_grey, math.sqrt(3), 1)

    def map_images(function: Callable[..., Tensor], *batches: Tensor) -> Tensor:
        """Call `function` with each image's noise model and its rows of `batches`."""
        chunks = (batch.chunk(len(pictures)) for batch in batches)
        return torch.cat(list(map(function, noise_models.values(), *chunks, strict=True)))

    def draw(chain: Chain, block: Block) -> Tensor:
        noisy = map_images(_stabilize, painter.read(pictures, block.outer))
        level = per_sample(painter.for_each_walk(white), noisy)
        grey = per_sample(painter.for_each_walk(is_grey), noisy)
        noisy = noisy.clamp(-1 - 4 * level, 1 + 4 * level)
        noise = painter.noise(noisy)
        noisy = noisy + level * (noise - noise.mean(1, keepdim=True)).where(grey, 0)
        if painter.num_samples:
            chain = painter.continuing(chain, sheets, block, partial(map_images, _stabilize))
            clean = _sample(painter, chain, noisy, float(white[0]), steps)
        elif is_grey.any():
            clean = _posterior_mean(chain, noisy, white.repeat_interleave(2))
        else:  # With no noise added, the two walks would be the same.
            once = replace(chain, condition=chain.condition[::2])
            clean = painter.for_each_walk(_posterior_mean(once, noisy[::2], white))
        clean, noisy = (x.mean(1, keepdim=True).where(grey, x) for x in (clean, noisy))
        clean = map_images(_restore_detail, clean, noisy)
        clean = _unbiased(clean, painter.for_each_walk(own), painter.for_each_walk(is_clipped))
        return map_images(_destabilize, clean)

    painter.paint(sheets, covering(pictures[0].size, painter.shape), draw)
    return sheets


def _get_noise_model(image: Canvas, sigma: float | None, channels: int) -> NoiseModel:
    image.check_channels(channels)
    if sigma is not None:
        return NoiseModel(image.noise_level(sigma))
    model = estimate_noise(image)
    correlation = "white" if model.spectrum is None else "correlated"
    dependence = ", and grows with intensity" if model.stabilizer else ""
    logger.info(
        "The noise in %s is %s at about %.2g%% of its range%s.", image.name, correlation, 50 * model.level, dependence
    )
    return model


def _stabilize(model: NoiseModel, x: Tensor) -> Tensor:
    return model.stabilizer.apply(x) if model.stabilizer else x


def _destabilize(model: NoiseModel, mean: Tensor) -> Tensor:
    return model.stabilizer.invert_mean(mean, model.level) if model.stabilizer else mean


def _restore_detail(model: NoiseModel, clean: Tensor, noisy: Tensor) -> Tensor:
    """The network ran at the strongest band's level, and so also removed detail from the weaker bands."""
    if model.spectrum is None:
        return clean
    is_gray = clean.shape[1] > 1 and bool((noisy == noisy[:, :1]).all())
    residual = (noisy - clean)[:, : 1 if is_gray else None]
    return clean + recover_detail(residual, model.spectrum)


def _clipped_ends(picture: Canvas) -> tuple[bool, bool]:
    """Whether its values stop exactly at black, and at white."""
    light = picture.values.light
    axes = (0, 1) if len(picture.window.bands) > 1 else None
    return bool(np.all(light.min(axes) == picture.window.black)), bool(np.all(light.max(axes) == picture.window.white))


def _unbiased(mean: Tensor, levels: Tensor, is_clipped: Tensor) -> Tensor:
    """The x whose clipped noisy values have this mean (Foi 2009). Otherwise a white ground would come out grey."""
    level = per_sample(levels.clamp(min=1e-9), mean)
    at_black, at_white = (per_sample(end, mean) for end in is_clipped.unbind(1))

    def lost_past(distance: Tensor) -> Tensor:
        z = distance / level
        return level * (torch.exp(-z * z / 2) / math.sqrt(2 * math.pi) - z * torch.erfc(z / math.sqrt(2)) / 2)

    x = mean
    for _ in range(UNBIASING_ROUNDS):
        x = mean + lost_past(1 - x).where(at_white, 0) - lost_past(1 + x).where(at_black, 0)
        x = x.clamp(mean.clamp(max=-1), mean.clamp(min=1))
    return x


def _posterior_mean(chain: Chain, noisy: Tensor, levels: Tensor) -> Tensor:
    process = chain.denoiser.process
    times = process.nearest_time(levels)
    # By Tweedie's formula the change is the noise's variance times the score, which is known at the nearest timestep.
    shares = (levels / process.noise_to_signal[times]).square().clamp(max=1).float().to(noisy.device)
    t = times.to(noisy.device) if len(times.unique()) > 1 else int(times[0])
    denoise = chain.denoiser.for_inference()
    for _ in chain.progress([0]):
        prediction = denoise(process.marginal(noisy, t).mean, t, chain.condition.to(noisy.device))
    return noisy.lerp(process.clipped(prediction).x0, per_sample(shares, noisy))


def _sample(painter: Painter, chain: Chain, noisy: Tensor, level: float, steps: int | None) -> Tensor:
    solver = painter.solver(steps or SAMPLE_STEPS, level, LAST_NOISE * level, fresh_above=math.inf)
    return chain.walk(solver.process.marginal(noisy, solver.path[0]).mean, solver)
