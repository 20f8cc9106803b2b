"""Blind denoising by kind of noise, beside our best given sigma and scikit-image's best setting."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from scipy.ndimage import gaussian_filter
from skimage import data, restoration

from benchmarks.degradations import quantize, recompress
from benchmarks.harness import table
from benchmarks.sampling import load
from ddpm_hf import DDPMPaperPipeline
from ddpm_hf.config.settings import SourceSettings
from ddpm_hf.data import load_images
from ddpm_hf.restoration.fidelity import psnr

IMAGE_COUNT = 64
CROP_SIDE = 128
# Multiples of the noise's RMS that are tried as a given sigma.
SIGMA_FACTORS = (0.8, 1.0, 1.3, 1.6, 2.0)


def compare_noise_kinds(options: Namespace) -> None:
    """PSNR in dB, as the mean of each image's. The best settings are chosen by comparing with the clean images."""
    pipe = load(options.model, options.device)
    test_images = load_images(SourceSettings(dataset=options.dataset), shape=pipe.image_shape, limit=IMAGE_COUNT)
    crops = [photo[100 : 100 + CROP_SIDE, 150 : 150 + CROP_SIDE] for photo in (data.chelsea(), data.rocket())]
    for name, clean in (("test images", test_images[:].permute(0, 2, 3, 1).numpy()), ("crops", np.stack(crops))):
        header = [f"{len(clean)} {name}", "Noisy", "Default", "Best given σ", "scikit-image's best"]
        table(header, ([kind, *_measure(pipe, noisy, clean)] for kind, noisy in _generate_noisy_images(clean)))


def _generate_noisy_images(clean: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    generator = np.random.default_rng(0)
    noise = generator.normal(size=clean.shape)
    blurred = gaussian_filter(noise, (0, 0.8, 0.8, 0))
    yield "None", clean
    yield "White, σ = 25", quantize(clean + 25 * noise)
    for file_format, quality in (("JPEG", 95), ("JPEG", 75), ("WebP", 80)):
        yield f"σ = 15, as {file_format} {quality}", recompress(quantize(clean + 15 * noise), file_format, quality)
    yield "σ = 15, equal in all channels", quantize(clean + 15 * noise[..., :1])
    yield "σ = 15, blurred by 0.8 pixels", quantize(clean + 15 * blurred / blurred.std())
    yield "Poisson, 20 counts at white", quantize(generator.poisson(clean / 255 * 20) * 255 / 20)


def _measure(pipe: DDPMPaperPipeline, noisy: np.ndarray, clean: np.ndarray) -> list[str]:
    def score(images: list) -> float:
        return float(psnr(torch.tensor(np.stack(images) / 255), torch.tensor(clean / 255)).mean())

    default = f"{score(pipe.denoise(noisy).images):.2f}"
    if noisy is clean:
        return ["", default, "", ""]
    sigmas = [factor * np.std(noisy - clean.astype(float)) for factor in SIGMA_FACTORS]
    best_given = max(score(pipe.denoise(noisy, sigma).images) for sigma in sigmas)
    best_classical = max(
        score([quantize(255 * method(image / 255, channel_axis=-1)) for image in noisy])
        for sigma in sigmas
        for method in _list_classical_methods(sigma / 255)
    )
    return [f"{score(list(noisy)):.2f}", default, f"{best_given:.2f}", f"{best_classical:.2f}"]


def _list_classical_methods(sigma: float) -> list[Callable[..., np.ndarray]]:
    non_local_means = partial(restoration.denoise_nl_means, patch_distance=6, sigma=sigma)
    return [
        *(partial(non_local_means, patch_size=side, h=h * sigma) for side in (3, 5) for h in (0.4, 0.6, 0.8)),
        *(partial(restoration.denoise_tv_chambolle, weight=weight * sigma) for weight in (0.5, 0.8)),
        *(
            partial(restoration.denoise_wavelet, wavelet=name, convert2ycbcr=True, sigma=sigma)
            for name in ("db1", "sym4")
        ),
    ]
