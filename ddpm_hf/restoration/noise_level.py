"""Estimating an image's noise: how it depends on the signal, its white part, and its spectrum."""

import math
from typing import NamedTuple

import numpy as np

from ddpm_hf.data.window import NO_DATA
from ddpm_hf.errors import UserError
from ddpm_hf.restoration.canvas import Canvas
from ddpm_hf.restoration.noise_spectrum import (
    BLOCK_SIDE,
    MIN_IMAGE_SIDE,
    estimate_spectrum,
    has_jpeg_grid,
    sample_blocks,
)
from ddpm_hf.restoration.stabilizer import Stabilizer, fit_stabilizer

PATCH_VALUES = 48
PATCHES_FOR_EACH_VALUE = 4
# The noise counts as white unless a band is this many times as strong as the white estimate.
MIN_CORRELATED_RATIO = 1.4
# Clipping weakens the noise of blocks whose mean is this near black or white, in model units.
CLIPPING_MARGIN = 0.15
MIN_UNCLIPPED_FRACTION = 0.25


class NoiseModel(NamedTuple):
    """An image's noise, in model units after any stabilizer."""

    level: float
    """The standard deviation of white noise, or that of the strongest band."""
    spectrum: np.ndarray | None = None
    """For noise that is not white: the standard deviation of luma and of chroma in each band."""
    stabilizer: Stabilizer | None = None
    """For noise that depends on the signal."""


def estimate_noise(image: Canvas) -> NoiseModel:
    """Estimate the noise of `image`. One that is stored as RGB but is gray counts as one channel."""
    pixels = _get_distinct_channels(image)
    patches = _sample_valid_blocks(image, pixels, choose_patch_side(image))
    if min(image.size) < MIN_IMAGE_SIDE or not len(blocks := _sample_valid_blocks(image, pixels, BLOCK_SIDE)):
        return NoiseModel(_estimate_white_level(patches))
    is_unclipped = (np.abs(blocks.mean((2, 3))) < 1 - CLIPPING_MARGIN).all(1)
    if stabilizer := fit_stabilizer(blocks):
        patches, blocks = stabilizer.apply(patches), stabilizer.apply(blocks)
    white_level = _estimate_white_level(patches)
    if is_unclipped.mean() >= MIN_UNCLIPPED_FRACTION:
        blocks = blocks[is_unclipped]
    spectrum = estimate_spectrum(blocks, pixels.dtype == np.uint8 and has_jpeg_grid(pixels))
    if spectrum.max() <= MIN_CORRELATED_RATIO * white_level:
        return NoiseModel(white_level, None, stabilizer)
    return NoiseModel(float(spectrum.max()), spectrum.clip(white_level), stabilizer)


def choose_patch_side(image: Canvas) -> int:
    """Return the largest patch side of which `image` has enough patches, or raise `UserError`."""
    height, width, channels = _get_distinct_channels(image).shape
    for side in range(max(2, round(math.sqrt(PATCH_VALUES / channels))), 1, -1):
        if max(0, height - side + 1) * max(0, width - side + 1) >= PATCHES_FOR_EACH_VALUE * channels * side**2:
            return side
    raise UserError(f"{image.name} is {height}x{width}, which is too small to estimate its noise. Give sigma.")


def _get_distinct_channels(image: Canvas) -> np.ndarray:
    return image.values.light[..., : 1 if image.is_grey else None]


def _sample_valid_blocks(image: Canvas, pixels: np.ndarray, side: int) -> np.ndarray:
    """Return blocks in model units, without missing values. Constant ones, such as borders, are dropped."""
    blocks = sample_blocks(pixels, side)
    blocks = blocks[(np.abs(blocks) < NO_DATA).all((1, 2, 3))]
    blocks = blocks[np.ptp(blocks, axis=(2, 3)).any(1)]
    return np.moveaxis(image.window.normalize(np.moveaxis(blocks, 1, 3)), 3, 1)


def _estimate_white_level(patches: np.ndarray) -> float:
    """A clean image's patches lie near a few directions. In the others, the variance is noise (Chen et al. 2015)."""
    if len(patches) <= math.prod(patches.shape[1:]):
        return 0.0
    variances = np.linalg.eigvalsh(np.cov(patches.reshape(len(patches), -1).T)).clip(0)
    # Noise eigenvalues scatter evenly about their mean, and one of the image's pulls the mean above their median.
    while variances.mean() > np.median(variances):
        variances = variances[:-1]
    return math.sqrt(variances.mean())
