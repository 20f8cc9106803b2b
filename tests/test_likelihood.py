import math
from dataclasses import replace

import datasets
import diffusers
import numpy as np
import pytest
import torch
from helpers import exact_pipeline, quiet, random_images, seed, small_pipeline, stock_unet
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.distributions import Normal, kl_divergence

from ddpm_hf import DDPMPaperPipeline, DDPMPaperScheduler, figures
from ddpm_hf.config.settings import DataSettings
from ddpm_hf.data import load_images
from ddpm_hf.likelihood.estimator import draw_terms, expected_visits

STD = 0.2


def gaussian_images(count):
    return ((torch.randn(count, 3, 8, 8, generator=seed(5)) * STD + 1) * 127.5).round().to(torch.uint8)


@pytest.mark.slow
@pytest.mark.parametrize("variance", ["fixed_large", "fixed_small"])
def test_against_the_closed_form_for_gaussian_data(variance):
    images = gaussian_images(24)
    bound = exact_pipeline(0.0, STD, variance_type=variance).bits_per_dim(images, seed(), exact=True, batch_size=2000)
    beta = np.linspace(1e-4, 0.02, 1000)
    alpha_bar = np.cumprod(1 - beta)
    tilde = beta[1:] * (1 - alpha_bar[:-1]) / (1 - alpha_bar[1:])
    sigma2 = beta[1:] if variance == "fixed_large" else tilde
    error = 1 / (1 / STD**2 + alpha_bar / (1 - alpha_bar))[1:] * alpha_bar[:-1] * (beta[1:] / (1 - alpha_bar[1:])) ** 2
    expected = ((tilde + error) / sigma2 - 1 + np.log(sigma2 / tilde)).sum() / 2 / math.log(2)
    assert float(bound.diffusion.mean()) == pytest.approx(expected, rel=0.01)
    entropy = math.log2(STD * 127.5 * math.sqrt(2 * math.pi * math.e))
    assert entropy < bound.mean < entropy + (0.35 if variance == "fixed_large" else 0.8)


@pytest.mark.parametrize("variance", ["fixed_large", "fixed_small", "learned_range", "learned_log"])
def test_each_term_against_torch_distributions(variance):
    process = DDPMPaperScheduler(variance_type=variance, clip_sample=False).process
    t, (x0, noise, predicted, spread) = torch.tensor([2, 77, 1000]), torch.randn(4, 3, 5, dtype=torch.float64)
    beta, now, before = process.betas[t - 1, None], process.alpha_bar[t, None], process.alpha_bar[t - 1, None]
    xt, tilde = now.sqrt() * x0 + (1 - now).sqrt() * noise, beta * (1 - before) / (1 - now)
    sigma2 = {
        "fixed_large": beta,
        "fixed_small": tilde,
        "learned_range": ((spread + 1) / 2 * beta.log() + (1 - spread) / 2 * tilde.log()).exp(),
        "learned_log": beta * spread.exp(),
    }[variance]
    posterior = Normal((before.sqrt() * beta * x0 + (1 - beta).sqrt() * (1 - before) * xt) / (1 - now), tilde.sqrt())
    reverse = Normal((xt - beta * predicted / (1 - now).sqrt()) / (1 - beta).sqrt(), sigma2.sqrt())
    output = torch.cat([predicted, spread], 1) if process.learns_variance else predicted
    found = process.step_term(x0, process.predict(output, xt, t), xt, t)
    torch.testing.assert_close(found, kl_divergence(posterior, reverse).mean(1) / math.log(2))


@pytest.mark.slow
@pytest.mark.parametrize("budget", [1, 2, 5, 32])
@pytest.mark.parametrize("variance", ["fixed_large", "fixed_small"])
def test_the_estimate_is_unbiased(budget, variance):
    pipe, image = exact_pipeline(0.0, STD, variance_type=variance), gaussian_images(1)
    exact = pipe.bits_per_dim(image.expand(40, -1, -1, -1), seed(), exact=True, batch_size=4000)
    estimate = pipe.bits_per_dim(
        image.expand(4000 // budget, -1, -1, -1), seed(1), num_evaluations=budget, batch_size=4000
    )
    allowed = 3.5 * math.hypot(estimate.standard_error, exact.standard_error)
    assert abs(estimate.mean - exact.mean) < allowed < 0.04 * exact.mean


@given(st.integers(1, 99), st.sampled_from(["linear", "cosine"]))
def test_every_term_can_be_drawn_within_the_budget(budget, schedule):
    visits = expected_visits(DDPMPaperScheduler(100, 1e-3, 0.2, schedule).process, budget)
    assert (visits > 0).all() and (visits <= 1).all() and float(visits.sum()) == pytest.approx(budget)
    assert len(draw_terms(visits, seed())) == budget


def test_terms_are_drawn_as_often_as_their_weights_assume():
    visits, generator = expected_visits(DDPMPaperScheduler(12, 0.01, 0.7).process, 5), seed()
    counts = torch.cat([draw_terms(visits, generator) for _ in range(10_000)]).bincount(minlength=13)[1:]
    assert ((counts - 10_000 * visits).abs() <= 4 * (10_000 * visits).sqrt() + 1).all()


def test_batches_fill_across_timesteps_and_images():
    pipe = exact_pipeline(0.0, STD)
    pipe.bits_per_dim(gaussian_images(3), batch_size=40)
    assert pipe.unet.batches == [2, 40, 40, 16]  # The first finds that this network takes several timesteps.


def test_images_are_read_only_as_they_are_needed():
    pipe, lead = exact_pipeline(0.0, STD), []

    def images():
        for index, image in enumerate(gaussian_images(50)):
            lead.append(index - sum(pipe.unet.batches) // 2)
            yield image

    pipe.bits_per_dim(images(), num_evaluations=2, batch_size=8)
    assert max(lead) <= 4


def test_every_form_of_input_and_batch_size_scores_the_same(pipe):
    array = random_images(3)
    pil = [Image.fromarray(image) for image in array]
    forms = [pil, torch.tensor(array).permute(0, 3, 1, 2), datasets.Dataset.from_dict({"picture": pil, "n": [1, 2, 3]})]
    expected = pipe.bits_per_dim(array, seed(), num_evaluations=4)
    for size, form in enumerate(forms, 1):
        found = pipe.bits_per_dim(form, seed(), num_evaluations=4, batch_size=size)
        torch.testing.assert_close(found.total, expected.total, rtol=1e-5, atol=0)
    assert pipe.bits_per_dim(pil[0], seed(), num_evaluations=4).mean == pytest.approx(
        float(expected.total[0]), rel=1e-5
    )
    assert expected.standard_error == pytest.approx(np.std(expected.total.numpy(), ddof=1) / math.sqrt(3))


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (random_images(1) / 25 - 5, "8-bit"),
        (random_images(1).astype(int) + 200, "8-bit"),
        (random_images(1, (9, 8, 3)), "height 8"),
        (Image.new("L", (8, 8)), "3 channel"),
        (Image.new("CMYK", (8, 8)), "8-bit"),
        ([], "no images"),
    ],
)
def test_unfit_input_is_refused(pipe, images, message):
    with pytest.raises(ValueError, match=message):
        pipe.bits_per_dim(images)


def test_the_fitted_variance_is_the_optimal_one():
    pipe, images = exact_pipeline(0.0, STD), gaussian_images(128)
    fitted, process = pipe.fit_variance(images, seed()), pipe.process
    optimal = process.posterior_variance + process.posterior_x0.square() / (1 / STD**2 + process.snr)
    torch.testing.assert_close(fitted[1:], optimal[2:], rtol=0.03, atol=0)
    scores = {
        name: pipe.bits_per_dim(images, seed(), variance=name) for name in ("fitted", "fixed_large", "fixed_small")
    }
    assert all(score.variance == name for name, score in scores.items())
    assert scores["fitted"].mean < min(scores["fixed_large"].mean, scores["fixed_small"].mean)


def test_the_fit_is_stored_and_holds_only_for_its_weights(pipe, tmp_path):
    images = random_images(2)
    pipe.fit_variance(images)
    expected = pipe.bits_per_dim(images, seed(), variance="fitted").total
    pipe.save_pretrained(tmp_path / "ours")
    diffusers.DiffusionPipeline.from_pretrained(tmp_path / "ours").save_pretrained(str(tmp_path / "stock"))
    loaded = quiet(DDPMPaperPipeline.from_pretrained(tmp_path / "stock"))
    torch.testing.assert_close(loaded.bits_per_dim(images, seed(), variance="fitted").total, expected)
    loaded.unet.conv_out.bias.data += 0.01
    with pytest.raises(ValueError, match="fit-variance"):
        loaded.bits_per_dim(images, variance="fitted")


def test_rate_and_distortion_follow_their_definitions():
    bound = exact_pipeline(0.0, STD).bits_per_dim(gaussian_images(8), seed(), exact=True, batch_size=2000)
    table = figures.rate_distortion(bound).table
    assert float(table["rate"][0]) == pytest.approx(float((bound.prior + bound.diffusion).mean()))
    assert float(table["rate"][-1]) == pytest.approx(float(bound.prior.mean()))
    assert table["rmse"][[0, -1]].tolist() == pytest.approx([1.275, 127.5 * STD], rel=0.06)
    with pytest.raises(ValueError, match="exact=True"):
        figures.bound(replace(bound, terms=None))


def test_a_conditional_model_scores_with_and_without_labels():
    unet = stock_unet(num_class_embeds=3)
    unet.register_to_config(_class_names=["cat", "dog"])
    pipe, images = small_pipeline(unet), random_images(2)
    free, cat, mixed = (pipe.bits_per_dim(images, seed(), class_labels=c).total for c in (None, "cat", ["cat", None]))
    assert (free != cat).all()
    torch.testing.assert_close(mixed, torch.stack([cat[0], free[1]]))


@pytest.mark.slow
def test_the_papers_checkpoint_matches_its_measured_values(google, real_data):
    images = load_images(DataSettings(dataset=real_data / "cifar10"), limit=4)
    bound = google.bits_per_dim(images, seed())
    assert bound.total.tolist() == pytest.approx([4.07, 3.45, 3.65, 3.80], abs=0.1)
    assert [float(bound.diffusion.mean()), float(bound.decoder.mean())] == pytest.approx([1.767, 1.976], abs=0.04)
