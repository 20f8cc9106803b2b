"""The spectrum of an image's noise, for luma and chroma, from the DCT of its blocks.

JPEG, WebP and demosaicing leave noise that is correlated between pixels and channels. It differs from detail in two
ways, and each gives a lower bound on its variance: it is equally strong in every block, and its spectrum has a plateau.
"""

import math
from statistics import NormalDist

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

BLOCK_SIDE = 8
MIN_IMAGE_SIDE = 2 * BLOCK_SIDE
MAX_BLOCK_VALUES = 2**22
# In DCT indices, of which 16 are one cycle per pixel.
BAND_EDGES = (0.5, 1.6, 3.1, 4.6, 6.6)
BAND_FREQUENCIES = np.array([1.1, 2.4, 3.9, 5.6, 7.8]) / 16
# Quantiles of a band's energy over the blocks.
FLAT_QUANTILE, CALM_QUANTILE, BUSY_QUANTILE = 0.06, 0.3, 0.95
# How many times the gap between calm and flat blocks is subtracted from the flat ones.
LUMA_EXTRAPOLATION, CHROMA_EXTRAPOLATION = 2.0, 1.0
# Luma noise is told from a uniform texture only with this many blocks, of which the busy ones are this much stronger.
MIN_STATIONARY_BLOCKS, MIN_BUSY_RATIO = 5000, 3.0
# Detail keeps less than this fraction of its power from one band to the next.
MAX_DETAIL_DECAY, MAX_JPEG_DETAIL_DECAY = 0.35, 0.23
# On JPEG's own grid, high frequencies are at most this fraction of their size at other offsets.
JPEG_GRID_RATIO = 0.4
_BAND_OF_COEFFICIENT = np.digitize(np.hypot(*np.indices((BLOCK_SIDE, BLOCK_SIDE))), BAND_EDGES).ravel() - 1


def build_dct_matrix(size: int) -> np.ndarray:
    """Return the orthonormal DCT. Across channels, its first row gives luma and the others give chroma."""
    matrix = np.cos(np.pi * np.arange(size)[:, None] * (np.arange(size) + 0.5) / size)
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True)


def sample_blocks(pixels: np.ndarray, side: int) -> np.ndarray:
    """Return a bounded number of blocks of (height, width, channels) `pixels`, as (blocks, channels, side, side)."""
    stride = math.ceil(math.sqrt(pixels.size * side**2 / MAX_BLOCK_VALUES)) | 1  # An even one would follow JPEG's grid.
    windows = sliding_window_view(pixels, (side, side), (0, 1))[::stride, ::stride]
    return windows.astype(np.float64).reshape(-1, pixels.shape[2], side, side)


def has_jpeg_grid(pixels: np.ndarray) -> bool:
    """Return whether the luma's high frequencies are quantized to zero on an 8 × 8 grid at some offset."""
    top, left = (max(0, side // 2 - 64) for side in pixels.shape[:2])
    crop = pixels[top : top + 128, left : left + 128].astype(np.float64)
    luma = crop @ np.array([0.299, 0.587, 0.114]) if crop.shape[2] == 3 else crop.mean(2)
    windows = sliding_window_view(luma, (BLOCK_SIDE, BLOCK_SIDE))
    magnitudes = np.abs(_transform(windows)[..., _BAND_OF_COEFFICIENT >= 3])
    medians = [np.median(magnitudes[y::BLOCK_SIDE, x::BLOCK_SIDE]) for y, x in np.ndindex(BLOCK_SIDE, BLOCK_SIDE)]
    return bool(min(medians) < JPEG_GRID_RATIO * np.median(medians))


def estimate_spectrum(blocks: np.ndarray, is_jpeg: bool) -> np.ndarray:
    """Return the noise's standard deviation as (2, bands): for luma, then for chroma."""
    coefficients = build_dct_matrix(blocks.shape[1]) @ _transform(blocks)
    bands = [coefficients[..., band == _BAND_OF_COEFFICIENT] for band in range(len(BAND_EDGES))]
    flat, calm, busy = np.transpose([_estimate_variances(band[:, 0]) for band in bands])
    luma = np.zeros(len(bands))
    if len(blocks) >= MIN_STATIONARY_BLOCKS:
        luma = np.where(busy > MIN_BUSY_RATIO * calm, _extrapolate(flat, calm, LUMA_EXTRAPOLATION), 0)
    luma[-1] = max(luma[-1], _estimate_plateau(flat[-2], flat[-1], MAX_DETAIL_DECAY))
    if is_jpeg:  # Quantization replaces the noise of the highest band by an error that is as large.
        luma[-1] = max(*luma[-2:], _estimate_plateau(flat[-3], flat[-2], MAX_JPEG_DETAIL_DECAY))
    chroma = np.array([_estimate_chroma_variance(band) for band in bands]) if blocks.shape[1] > 1 else luma
    luma = np.maximum(luma, chroma)
    variances = np.stack([luma, luma if is_jpeg else chroma]).clip(0)  # JPEG's chroma error leaves no trace to measure.
    # Detail hides the noise in the lower bands, where it is at least as strong as in higher ones.
    variances[:, 0] = 0
    return np.sqrt(np.maximum.accumulate(variances[:, ::-1], 1)[:, ::-1])


def _transform(blocks: np.ndarray) -> np.ndarray:
    dct = build_dct_matrix(BLOCK_SIDE)
    return (dct @ blocks @ dct.T).reshape(*blocks.shape[:-2], -1)


def _estimate_variances(coefficients: np.ndarray) -> np.ndarray:
    """Return the variances that the flat, calm and busy blocks imply. For Gaussian noise all three are equal."""
    quantiles = (FLAT_QUANTILE, CALM_QUANTILE, BUSY_QUANTILE)
    # The quantiles of χ²/k, by Wilson and Hilferty's approximation.
    spread = 2 / (9 * coefficients.shape[1])
    expected = [(1 - spread + NormalDist().inv_cdf(quantile) * math.sqrt(spread)) ** 3 for quantile in quantiles]
    return np.quantile(np.square(coefficients).mean(1), quantiles) / expected


def _extrapolate(flat: np.ndarray, calm: np.ndarray, factor: float) -> np.ndarray:
    """Detail fades toward the flattest blocks and noise does not, so extrapolate to a block with no detail."""
    return np.minimum(flat - factor * (calm - flat), calm)


def _estimate_plateau(lower_variance: float, upper_variance: float, decay: float) -> float:
    """Detail weakens by `decay` from one band to the next, and noise does not. Solve for the noise."""
    return min((upper_variance - decay * lower_variance) / (1 - decay), lower_variance)


def _estimate_chroma_variance(coefficients: np.ndarray) -> float:
    """Detail is shared between channels, so measure along the color direction with the least variance."""
    vectors = coefficients.transpose(1, 0, 2).reshape(coefficients.shape[1], -1)
    direction = np.linalg.eigh(vectors @ vectors.T).eigenvectors[:, 0]
    flat, calm, _ = _estimate_variances(direction @ coefficients)
    return float(_extrapolate(flat, calm, CHROMA_EXTRAPOLATION))
