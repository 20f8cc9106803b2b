"""Each method for the user's own pictures, beside a classical one."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter
from scipy.stats import mannwhitneyu
from torch.nn.functional import conv2d, pad

from benchmarks.degradations import quantize
from benchmarks.harness import seconds, table
from benchmarks.sampling import load
from ddpm_hf import DDPMPaperPipeline
from ddpm_hf.config.choices import Kernel
from ddpm_hf.config.settings import SourceSettings
from ddpm_hf.data import load_images
from ddpm_hf.restoration.fidelity import psnr
from ddpm_hf.runtime.seeds import derive_generator

COUNT = 64
PATCH = 8
type Row = tuple[str, Callable[[], Any]]


def methods(options: Namespace) -> None:
    """Restoration of the first 64 CIFAR-10 test images. PSNR is the mean of each image's."""
    pipe = load(options.model, options.device)
    pixels = load_images(SourceSettings(dataset=options.dataset), shape=pipe.image_shape, limit=2 * COUNT)[:]
    truth, others = np.split(pixels.permute(0, 2, 3, 1).numpy(), 2)

    def rows() -> Iterator[list[str]]:
        for task in (_upscaling, _deblurring, _inpainting, _inversion):
            yield from (_timed(name, work, partial(_quality, truth=truth)) for name, work in task(pipe, truth))
        pasted, is_pasted = _pasted(truth, others)
        yield _timed(
            "Finding a pasted 8×8 patch",
            lambda: pipe.anomaly_map(pasted, generator=derive_generator(0)).scores,
            partial(_area_under_curve, is_true=is_pasted),
        )

    table(["", "Result", "Seconds an image"], rows())


def _timed(name: str, work: Callable[[], Any], judge: Callable[[np.ndarray], str]) -> list[str]:
    results: list[Any] = []
    taken = seconds(lambda: results.extend(work()))
    return [name, judge(np.stack(results)), f"{taken / COUNT:.2g}"]


def _quality(images: np.ndarray, truth: np.ndarray) -> str:
    return f"{psnr(torch.tensor(images / 255), torch.tensor(truth / 255)).mean():.2f} dB"


def _area_under_curve(scores: np.ndarray, is_true: np.ndarray) -> str:
    """Of all the images' pixels together."""
    wins = mannwhitneyu(scores[is_true], scores[~is_true]).statistic
    return f"AUROC {wins / is_true.sum() / (~is_true).sum():.3f}"


def _upscaling(pipe: DDPMPaperPipeline, truth: np.ndarray) -> Iterator[Row]:
    def resized(images: Any, side: int, kernel: int = Image.Resampling.BICUBIC) -> list[np.ndarray]:
        return [np.asarray(Image.fromarray(image).resize((side, side), kernel)) for image in images]

    def upscale(small: list[np.ndarray], num_samples: int = 0, kernel: Kernel = "bicubic") -> Any:
        return pipe.upscale(small, 2, kernel=kernel, num_samples=num_samples, generator=derive_generator(0)).images

    small, averaged = resized(truth, 16), resized(truth, 16, Image.Resampling.BOX)
    yield "Upscaling by 2", partial(upscale, small)
    yield "  one sharp sample", partial(upscale, small, 1)
    yield "  bicubic", partial(resized, small, 32)
    yield "Upscaling by 2 of pictures that were shrunk by averaging", partial(upscale, averaged)
    yield "  with the kernel `box`", partial(upscale, averaged, kernel="box")
    yield "  bicubic", partial(resized, averaged, 32)


def _deblurring(pipe: DDPMPaperPipeline, truth: np.ndarray) -> Iterator[Row]:
    bell = torch.exp(-(torch.arange(-4.0, 5) ** 2) / 2)
    kernel = (torch.outer(bell, bell) / bell.sum() ** 2).expand(3, 1, 9, 9)

    def blur(x: torch.Tensor) -> torch.Tensor:
        return conv2d(pad(x, (4,) * 4, "replicate"), kernel.to(x), groups=3)

    blurred = gaussian_filter(truth.astype(float), (0, 1, 1, 0), mode="nearest")
    seen = quantize(blurred + np.random.default_rng(0).normal(0, 2, truth.shape))
    yield (
        "Deblurring a Gaussian of 1 pixel, σ = 2",
        lambda: pipe.restore(seen, blur, 2, generator=derive_generator(0))[0],
    )
    yield "  the blurred pictures", lambda: seen


def _inpainting(pipe: DDPMPaperPipeline, truth: np.ndarray) -> Iterator[Row]:
    hole = np.pad(np.ones((16, 16), bool), 8)
    yield "Inpainting the centre 16×16", lambda: pipe.inpaint(truth, hole, generator=derive_generator(0)).images


def _inversion(pipe: DDPMPaperPipeline, truth: np.ndarray) -> Iterator[Row]:
    yield "Inversion and back, 20 steps each way", lambda: pipe(None, None, 20, latents=pipe.invert(truth).images)[0]


def _pasted(images: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    pasted, is_pasted = images.copy(), np.zeros(images.shape[:3], bool)
    corners = np.random.default_rng(0).integers(0, images.shape[1] - PATCH + 1, (len(images), 4))
    for index, starts in enumerate(corners):
        top, left, from_top, from_left = (slice(start, start + PATCH) for start in starts)
        pasted[index, top, left] = others[index, from_top, from_left]
        is_pasted[index, top, left] = True
    return pasted, is_pasted
