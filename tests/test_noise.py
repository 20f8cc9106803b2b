"""Blind denoising of noise that is not white."""

import io

import numpy as np
import pytest
from gaussian_pictures import gaussian_pipeline
from PIL import Image
from scipy.ndimage import gaussian_filter
from skimage import data as sample_data
from skimage.metrics import peak_signal_noise_ratio

CLEAN = sample_data.astronaut()[70:134, 190:254]
NOISE = np.random.default_rng(0).normal(size=CLEAN.shape)
BLURRED_NOISE = gaussian_filter(NOISE, (0.8, 0.8, 0))


def quantize(values):
    return values.round().clip(0, 255).astype(np.uint8)


def recompress(image, file_format, quality):
    Image.fromarray(image).save(file := io.BytesIO(), file_format, quality=quality)
    return np.asarray(Image.open(file))


NOISY_IMAGES = {
    "JPEG 95": recompress(quantize(CLEAN + 15 * NOISE), "JPEG", 95),
    "JPEG 75": recompress(quantize(CLEAN + 15 * NOISE), "JPEG", 75),
    "WebP": recompress(quantize(CLEAN + 15 * NOISE), "WebP", 80),
    "equal in all channels": quantize(CLEAN + 15 * NOISE[..., :1]),
    "blurred": quantize(CLEAN + 15 * BLURRED_NOISE / BLURRED_NOISE.std()),
}


def compute_psnr(pipe, noisy, sigma=None):
    return peak_signal_noise_ratio(CLEAN, np.asarray(pipe.denoise(noisy, sigma).images[0]))


@pytest.mark.parametrize("kind", NOISY_IMAGES)
def test_default_is_within_one_decibel_of_the_best_given_sigma(kind):
    pipe, noisy = gaussian_pipeline(), NOISY_IMAGES[kind]
    best_psnr = max(compute_psnr(pipe, noisy, sigma) for sigma in (10, 14, 18, 24, 30))
    assert compute_psnr(pipe, noisy) > best_psnr - 1 > peak_signal_noise_ratio(CLEAN, noisy)


def test_clean_image_is_nearly_unchanged():
    assert compute_psnr(gaussian_pipeline(), CLEAN) > 42


def test_poisson_noise_is_removed_evenly_and_without_bias():
    pipe = gaussian_pipeline(0.05 * np.ones((192, 192)) + 0.0004 * np.eye(192))
    levels = np.array([15, 40, 80, 120, 160, 200])
    clean = np.broadcast_to(levels.repeat(32)[:, None], (64, 192, 3))
    noisy = (np.random.default_rng(0).poisson(clean / 255 * 20) * 255 / 20).astype(np.float32)
    results = [pipe.denoise(noisy, sigma, window=(0, 255)).images[0] for sigma in (None, 25)]
    blind, given = (result.reshape(64, 6, 32, 3)[:, :, 8:24] for result in results)
    np.testing.assert_allclose(blind.mean((0, 2, 3)), levels, atol=3)
    assert blind[:, 0].std() < 0.75 * given[:, 0].std()  # The dark band gets its own, lower noise level.


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["JPEG 75", "blurred"])
def test_trained_model_gains_three_decibels(google, kind):
    assert compute_psnr(google, NOISY_IMAGES[kind]) > peak_signal_noise_ratio(CLEAN, NOISY_IMAGES[kind]) + 3
