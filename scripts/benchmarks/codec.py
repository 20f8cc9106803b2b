"""The codec against JPEG, WebP, AVIF and the paper's ideal, and its time against sampling."""

import math
from argparse import Namespace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import seconds, table
from benchmarks.sampling import load
from ddpm_hf import DDPMPaperPipeline
from ddpm_hf.codec.classical import CODECS
from ddpm_hf.config.settings import SourceSettings
from ddpm_hf.data import load_images
from ddpm_hf.images import to_unit
from ddpm_hf.likelihood.estimator import variance_terms
from ddpm_hf.restoration.fidelity import as_decibels, psnr
from ddpm_hf.runtime.seeds import derive_generator, noise_like
from ddpm_hf.sampling.timesteps import noise_grid

NUM_IMAGES = 100
TIMED_ALONE = 6
DECIBELS = (26.5, 31.0)
# The ideal's error is measured at so many timesteps, between these ratios of noise to signal.
LEVELS, LOWEST, HIGHEST = 32, 0.05, 160.0


def sizes(options: Namespace) -> None:
    """Mean bytes for 100 CIFAR-10 test images, when each is brought to the PSNR."""
    pipe, images = _set_up(options)
    rows = {"Ideal, from the bound": _ideal(pipe, images)}
    rows["ddpm_hf"] = np.array([list(map(len, pipe.compress(images, psnr=wanted))) for wanted in DECIBELS]).T
    classical = {name: np.array([_smallest(name, pixels) for pixels in images]) for name in CODECS}
    for kind, name in enumerate(("The smallest of the three", "The same without headers")):
        rows[name] = np.min([each[:, kind] for each in classical.values()], 0)
    rows |= {name: each[:, 0] for name, each in classical.items()}
    table(
        ["", *(f"{wanted} dB" for wanted in DECIBELS)],
        ([name, *map(_cell, each.T, rows["ddpm_hf"].T, strict=True)] for name, each in rows.items()),
    )


def times(options: Namespace) -> None:
    """Seconds for each of the first CIFAR-10 test images, in a batch and one at a time."""
    pipe, images = _set_up(options)
    images = images[: options.batch_size]
    files = pipe.compress(images, psnr=DECIBELS[-1])
    low, high = DECIBELS
    works = {
        "A 20-step sample": lambda some: pipe(len(images[some]), num_inference_steps=20),
        "Compress to 80 bytes": lambda some: pipe.compress(images[some], 80),
        f"Compress to {low} dB": lambda some: pipe.compress(images[some], psnr=low),
        f"Compress to {high} dB": lambda some: pipe.compress(images[some], psnr=high),
        f"Decompress at {high} dB": lambda some: pipe.decompress(files[some]),
    }

    def column(batches: list[slice]) -> list[str]:
        laps = [[seconds(partial(work, some)) / len(images[some]) for work in works.values()] for some in batches]
        taken = np.mean(laps, 0)
        return [f"{each:.2f} ({each / taken[0]:.2f}x)" for each in taken]

    together = column([slice(None)] * options.rounds)
    alone = column([slice(index, index + 1) for index in range(min(len(images), TIMED_ALONE))])
    table(["", f"In a batch of {len(images)}", "Alone"], zip(works, together, alone, strict=True))


def _set_up(options: Namespace) -> tuple[DDPMPaperPipeline, Tensor]:
    pipe = load(options.model, options.device)
    return pipe, load_images(SourceSettings(dataset=options.dataset), shape=pipe.image_shape, limit=NUM_IMAGES)[:]


def _cell(theirs: np.ndarray, ours: np.ndarray) -> str:
    """Over the images that a codec can bring to the PSNR at all."""
    can = np.isfinite(theirs)
    count = "" if can.all() else f", {can.sum()} images"
    return f"{theirs[can].mean():.1f} ({theirs[can].mean() / ours[can].mean():.2f}x{count})"


def _smallest(name: str, pixels: Tensor) -> list[list[float]]:
    """For each PSNR the smallest file, and then the same without headers."""
    codec = CODECS[name]
    files, decoded = zip(*codec.trials(pixels, range(0, 101, 2)), strict=True)
    reached = psnr(torch.stack(decoded) / 255, pixels[None] / 255).tolist()
    good = [[file for file, got in zip(files, reached, strict=True) if got >= wanted] for wanted in DECIBELS]
    whole = [min(map(len, each), default=math.inf) for each in good]
    return [whole, [min((len(file) - codec.header_bytes(file) for file in each), default=math.inf) for each in good]]


def _ideal(pipe: DDPMPaperPipeline, images: Tensor) -> np.ndarray:
    """All the bound's terms down to each PSNR, from errors that are interpolated between timesteps."""
    process, denoise = pipe.process, pipe.denoiser().for_inference()
    grid = list(noise_grid(process, LEVELS, LOWEST, HIGHEST))
    generator = derive_generator(0)

    def error(x0: Tensor, t: int) -> Tensor:
        estimate = process.clipped(denoise(process.marginal(x0, t).sample(noise_like(x0, generator)), t)).x0
        return (estimate - x0).square().mean((1, 2, 3)).cpu()

    batches = to_unit(images).to(pipe.device).split(16)
    measured = torch.stack([torch.cat([error(x0, t) for x0 in batches]) for t in grid], 1)
    descending = torch.arange(len(process), grid[0] - 1, -1)
    weights = (process.loss_weight * process.snr)[descending] / math.log(2)
    rows = []
    for errors in measured:
        at_each = torch.tensor(np.interp(descending.log(), np.log(grid), errors.log())).exp()
        terms = weights * at_each + variance_terms(process)[descending - 1]
        sent = (terms.cumsum(0) - terms) * images[0].numel() / 8
        rows.append(np.interp(DECIBELS, as_decibels(at_each / 4).cummax(0).values, sent))
    return np.array(rows)
