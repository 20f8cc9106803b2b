"""Restoration against closed forms, Pillow and scikit-image."""

import numpy as np
import pytest
import torch
from gaussian_pictures import COVARIANCE, draw, gaussian_pipeline, matrix_of, posterior, rms
from helpers import exact_pipeline, random_images, seed
from PIL import Image
from scipy.ndimage import gaussian_filter, uniform_filter
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from torch.nn.functional import avg_pool2d

from ddpm_hf import UserError, sample
from ddpm_hf.config.settings import SourceSettings
from ddpm_hf.data import load_images
from ddpm_hf.data.formats import Values
from ddpm_hf.data.window import BYTES
from ddpm_hf.restoration import Measured, Measurement
from ddpm_hf.restoration.canvas import Canvas
from ddpm_hf.restoration.fidelity import psnr, ssim
from ddpm_hf.restoration.noise_level import estimate_noise

HOLE = np.pad(np.ones((4, 4), bool), 2)


@pytest.fixture
def exact():
    return gaussian_pipeline()


def noisy(values, sigma):
    return values + np.random.default_rng(1).normal(0, sigma, values.shape)


def shrink(picture, factor=2):
    size = (picture.shape[1] // factor, picture.shape[0] // factor)
    return np.dstack(
        [Image.fromarray(band).resize(size, Image.BICUBIC) for band in np.float32(picture).transpose(2, 0, 1)]
    )


def brightness(picture):
    return picture @ np.array([0.299, 0.587, 0.114])


def blur(picture):
    return uniform_filter(picture, (3, 3, 1), mode="constant")


@pytest.mark.parametrize("sigma", [0.03, 0.1, 0.3])
def test_denoising_gives_the_posterior_mean(exact, sigma):
    seen = noisy(draw(1)[0], sigma)
    mean, _ = posterior(np.eye(192), seen, sigma)
    assert rms(exact.denoise(seen, sigma, window=(0, 1)).images[0] - mean) < 0.02 * rms(seen - mean)
    assert exact.unet.evaluations == 1


@pytest.mark.parametrize("shade", [0, 10, 128, 255])
def test_noise_that_was_clipped_does_not_turn_white_grey(shade):
    """The model takes each picture for one flat shade."""
    pipe = gaussian_pipeline(np.ones((192, 192)))
    seen = noisy(np.full((40, 40, 3), shade), 25).round().clip(0, 255).astype(np.uint8)
    assert np.mean(pipe.denoise(seen, 25).images[0]) == pytest.approx(shade, abs=1.5)


def test_a_grey_picture_is_denoised_by_a_colour_model(exact):
    """Taken as three channels with noise of their own, it would keep too much of it."""
    truth = draw(200).mean(3)
    seen = noisy(truth, 0.1)
    matrix = matrix_of(lambda picture: picture.mean(2))
    best = np.stack([posterior(matrix, picture, 0.1)[0].mean(2) for picture in seen])
    for form in (seen, seen[..., None].repeat(3, 3)):
        ours = np.stack(exact.denoise(list(form), 0.1, window=(0, 1)).images).reshape(200, 8, 8, -1)
        assert not np.ptp(ours, axis=3).any() and rms(ours[..., 0] - best) < 0.03 * rms(seen - best)


def test_denoising_samples_spread_as_the_posterior_does(exact):
    seen = noisy(draw(1)[0], 0.1)
    mean, std = posterior(np.eye(192), seen, 0.1)
    result = exact.denoise(seen, 0.1, num_samples=300, num_inference_steps=60, generator=seed())
    assert rms(np.mean(result.images, 0) - mean) < 0.1 * rms(std)
    np.testing.assert_allclose(result.uncertainty[0], np.sqrt(np.square(std).mean(2)), rtol=0.15)


CASES = {
    "upscale": (shrink, lambda pipe, seen, sigma, **more: pipe.upscale(seen, 2, sigma=sigma, **more)),
    "colorize": (brightness, lambda pipe, seen, sigma, **more: pipe.colorize(seen, sigma=sigma, num_samples=0, **more)),
    "deblur": (
        blur,
        lambda pipe, seen, sigma, **more: pipe.restore(seen, lambda x: avg_pool2d(x, 3, 1, 1), sigma, **more),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("sigma", [0.002, 0.03])
@pytest.mark.parametrize(("steps", "within"), [(None, 0.2), (300, 0.1)])
def test_the_faithful_estimate_is_the_posterior_mean(exact, name, sigma, steps, within):
    """To within a share of the posterior's own spread."""
    measure, restore = CASES[name]
    seen = noisy(measure(draw(1)[0]), sigma)
    mean, std = posterior(matrix_of(measure), seen, sigma)
    (estimate,) = restore(exact, seen, sigma, num_inference_steps=steps, window=(0, 1)).images
    assert rms(estimate - mean) < within * rms(std)


def test_inpainting_has_the_posterior_mean_and_spread(exact):
    truth = draw(1)[0]
    mean, std = posterior(np.eye(192)[~HOLE.ravel().repeat(3)], truth[~HOLE], 0)
    samples = np.stack(exact.inpaint(truth, HOLE, 400, seed()).images)
    assert rms((samples.mean(0) - mean)[HOLE]) < 0.3 * rms(std[HOLE])
    assert 0.8 < rms(samples.std(0)[HOLE]) / rms(std[HOLE]) < 1.1
    assert exact.unet.evaluations <= 400 * 230 / 4
    for steps, within in ((None, 0.2), (300, 0.1)):
        (estimate,) = exact.inpaint(truth, HOLE, 0, None, steps).images
        assert rms((estimate - mean)[HOLE]) < within * rms(std[HOLE])


def test_a_probe_makes_a_guided_estimate_exact_for_one_measured_number(exact):
    xt, weights = torch.randn(2, 3, 8, 8), torch.rand(3, 8, 8)
    measurement = Measurement(lambda x: (x * weights).sum((1, 2, 3))[:, None], torch.tensor([[5.0], [-9.0]]))
    alpha_bar = float(exact.process.alpha_bar[300])
    given_xt = np.linalg.inv(np.linalg.inv(4 * COVARIANCE) + np.eye(192) * alpha_bar / (1 - alpha_bar))
    mean = xt.permute(0, 2, 3, 1).flatten(1).numpy() @ given_xt * alpha_bar**0.5 / (1 - alpha_bar)
    row = weights.permute(1, 2, 0).flatten().numpy()
    mean += (measurement.values.numpy() - mean @ row[:, None]) * (given_xt @ row) / (row @ given_xt @ row)
    guided = Measured(exact.denoiser(), measurement, probes=True)
    np.testing.assert_allclose(guided(xt, 300).x0.detach().permute(0, 2, 3, 1).flatten(1), mean, atol=1e-4)
    torch.testing.assert_close(measurement.operator(sample(guided, xt, "fast", 5)), measurement.values)


@pytest.mark.parametrize("num_samples", [0, 2])
def test_results_agree_with_what_was_measured(exact, num_samples):
    picture = (255 * gaussian_filter(np.random.default_rng(0).random((9, 14, 3)), (1, 1, 0))).astype(np.uint8)
    for large in exact.upscale(picture, 3, num_samples=num_samples).images:
        assert np.abs(shrink(np.asarray(large), 3) - picture).max() < 1
    for large in exact.upscale(picture, 3, kernel="box", num_samples=num_samples).images:
        assert np.abs(np.asarray(large.reduce(3), int) - picture).max() <= 1
    grey = Image.fromarray(picture).convert("L")
    for coloured in exact.colorize(grey, num_samples=num_samples).images:
        assert np.abs(np.asarray(coloured.convert("L"), int) - np.asarray(grey)).max() <= 1
        assert not num_samples or np.ptp(np.asarray(coloured), axis=2).mean() > 5


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (lambda x: x[..., ::2], "shape"),
        (lambda x: x.clamp(0, 1), "not linear"),
        (lambda x: x.detach(), "No gradient"),
        (lambda x: x.numpy(), "ndarray"),
        (lambda x: torch.from_numpy(x.numpy() * 2), "No gradient"),
    ],
)
def test_an_operator_that_cannot_serve_is_refused(pipe, operator, message):
    with pytest.raises(UserError, match=message):
        pipe.restore(random_images(1)[0], operator)


def test_an_operator_may_change_the_size(exact):
    seen = draw(1)[0][::2]
    (whole,) = exact.restore(seen, lambda x: x[:, :, ::2], size=(8, 8)).images
    assert whole.shape == (8, 8, 3) and np.abs(whole[::2] - seen).max() < 0.002


@pytest.mark.parametrize("shape", [(32, 32, 3), (28, 28), (300, 200), (40, 40, 5)])
@pytest.mark.parametrize("sigma", [4, 30])
def test_the_noise_is_estimated(shape, sigma):
    smooth = gaussian_filter(np.random.default_rng(0).normal(2000, 900, shape), (4, 4, 2)[: len(shape)])
    seen = noisy(smooth, sigma).round().astype(np.uint16)
    if shape[0] > 100:
        seen[:100] = 0
    model = estimate_noise(Canvas(Values(np.atleast_3d(seen)), BYTES))
    assert 127.5 * model.level == pytest.approx(sigma, rel=0.12) and model.spectrum is model.stabilizer is None


def test_inversion_finds_the_noise_of_gaussian_data():
    """The ODE takes x_T to mean + std · x_T."""
    pipe, noise = exact_pipeline(0.1, 0.2), torch.randn(2, 3, 8, 12)
    pictures = ((1.1 + 0.2 * noise) * 127.5).round().byte()
    assert (pipe.invert(pictures).images - noise).square().mean().sqrt() < 0.08


def test_inverted_noise_gives_the_picture_back(exact):
    picture = (draw(1)[0] * 255).round().astype(np.uint8)
    (again,) = exact(latents=exact.invert(picture).images, num_inference_steps=20).images
    assert rms(np.asarray(again, int) - picture) < 2


def test_the_anomaly_map_peaks_at_what_is_odd(exact):
    picture = gaussian_filter(np.random.default_rng(0).normal(0.5, 0.5, (40, 50, 1)), 3).repeat(3, 2)
    usual = exact.anomaly_map(picture, generator=seed()).scores[0]
    picture[28:32, 10:14] += (0.3, -0.3, 0)
    result = exact.anomaly_map(picture, generator=seed())
    assert np.abs(np.unravel_index(result.scores[0].argmax(), (40, 50)) - np.array([29.5, 11.5])).max() < 2
    assert result.scores[0].max() > 10 * usual.max()
    heat = np.asarray(result.images[0], int).sum(2)
    assert heat[30, 12] > 3 * heat[5, 40]


def test_psnr_and_ssim_are_scikit_images():
    truth = gaussian_filter(np.random.default_rng(0).random((1, 3, 20, 24)), (0, 0, 1, 1))
    seen = noisy(truth, 0.05)
    theirs = structural_similarity(
        seen[0], truth[0], channel_axis=0, data_range=1, gaussian_weights=True, use_sample_covariance=False
    )
    assert ssim(torch.tensor(seen), torch.tensor(truth)).item() == pytest.approx(theirs, abs=1e-5)
    assert psnr(torch.tensor(seen), torch.tensor(truth)).item() == pytest.approx(peak_signal_noise_ratio(truth, seen))


@pytest.mark.slow
def test_the_papers_model_restores_real_images(google, real_data):
    truth = load_images(SourceSettings(dataset=real_data / "cifar10"), limit=3)[:]

    def quality(result):
        return psnr(result.images, truth / 255).mean()

    seen = (truth + 25 * torch.randn(truth.shape, generator=seed())).round().clamp(0, 255).byte()
    assert quality(google.denoise(seen, output_type="pt")) > 28
    assert quality(google(latents=google.invert(truth).images, num_inference_steps=20, output_type="pt")) > 35
