"""Autoguidance, and the guide that a run keeps."""

import json
import shutil

import pytest
import torch
from diffusers import DiffusionPipeline
from helpers import (
    assert_same_weights,
    exact_pipeline,
    final_state,
    quiet,
    saved_weights,
    seed,
    small_pipeline,
    stock_unet,
)
from safetensors.torch import load_file

import ddpm_hf
from ddpm_hf import DDPMPaperPipeline, UserError
from ddpm_hf.sampling import Autoguidance
from ddpm_hf.sampling.autoguidance import COLOUR_SHARE
from ddpm_hf.storage.checkpoints import list_checkpoints
from ddpm_hf.training import guides

GUIDE = "guide/diffusion_pytorch_model.safetensors"


@pytest.fixture
def train(dataset, model, tmp_path, monkeypatch):
    monkeypatch.setattr(guides, "FIRST_COPY", 2)

    def run(name, steps, **settings):
        quick = {"init_from": model, "batch_size": 2, "eval_every": 0, "learning_rate": 0.01, "warmup_steps": 0}
        ddpm_hf.train(dataset, output_dir=tmp_path / name, max_steps=steps, **quick | settings)
        return tmp_path / name

    return run


@pytest.fixture
def guided(train):
    return train("run", 6)


def load(name, **options):
    return quiet(DDPMPaperPipeline.from_pretrained(name, **options))


def draw(pipe, steps=4, **options):
    return pipe(2, seed(), steps, "pt", **options).images


def test_guiding_gaussians_gives_the_gaussian_of_the_extrapolated_precision():
    """Its score is w ∇log p − (w − 1) ∇log p_guide, for all but the mean colour."""
    model, guide = exact_pipeline(0, 0.5).denoiser(), exact_pipeline(0, 0.8).denoiser()
    alpha_bar = float(model.process.alpha_bar[200])
    precision, weaker = (1 / (alpha_bar * std**2 + 1 - alpha_bar) for std in (0.5, 0.8))
    detail = torch.randn(2, 3, 8, 8)
    detail -= detail.mean((2, 3), keepdim=True)
    for x, scale in ((detail, 3), (torch.ones_like(detail), 1 + 2 * COLOUR_SHARE)):
        score = -(scale * precision - (scale - 1) * weaker) * x
        expected = (x + (1 - alpha_bar) * score) / alpha_bar**0.5
        torch.testing.assert_close(Autoguidance(model, guide, 3)(x, 200).x0, expected, atol=1e-4, rtol=0)


def test_the_same_model_on_another_schedule_is_no_guidance():
    pipe, cosine = exact_pipeline(0.2, 0.5), exact_pipeline(0.2, 0.5, beta_schedule="cosine")
    plain = final_state(pipe, 4, seed(), 10)
    torch.testing.assert_close(final_state(pipe, 4, seed(), 10, guide=cosine), plain, atol=0.02, rtol=0)
    assert final_state(pipe, 4, seed(), 10, guide=exact_pipeline(0.2, 0.8)).std() < 0.8 * plain.std()


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "copied"), [(6, 2), (23, 2), (24, 4)])
def test_the_guide_is_the_model_of_an_early_part_of_the_run(train, steps, copied):
    torch.testing.assert_close(
        load_file(train("run", steps) / GUIDE), saved_weights(train("early", copied)), rtol=0, atol=0
    )


@pytest.mark.slow
def test_an_extended_run_has_the_guide_of_a_whole_one(train):
    for steps in (5, 9, 24):
        parts = train("parts", steps, resume=True)
    whole = train("whole", 24)
    assert_same_weights(parts, whole)
    assert (parts / GUIDE).read_bytes() == (whole / GUIDE).read_bytes()
    assert torch.equal(draw(load(list_checkpoints(parts)[-1])), draw(load(whole)))
    assert not (train("none", 6, autoguidance_scale=1) / "guide").exists()


@pytest.mark.slow
def test_few_steps_are_guided_and_the_whole_chain_is_stocks(guided):
    pipe, stock = load(guided), quiet(DiffusionPipeline.from_pretrained(guided))
    unguided = quiet(DDPMPaperPipeline(stock.unet, stock.scheduler))
    unguided.guide = None
    assert torch.equal(draw(pipe, autoguidance_scale=1), draw(unguided))
    assert not torch.allclose(draw(pipe), draw(unguided), atol=1e-3)
    assert torch.equal(draw(pipe), draw(pipe, autoguidance_scale=pipe.autoguidance_scale))
    ours, theirs = (p(1, seed(), 40, "np").images for p in (pipe, stock))
    assert ours == pytest.approx(theirs, abs=1e-4)


@pytest.mark.slow
def test_the_guide_travels_to_the_hub_and_back_and_stock_ignores_it(cli, hub, guided, model, tmp_path):
    cli("push", guided, "org/model")
    assert "autoguidance" in hub.files("org/model")["README.md"].decode()
    assert set(DiffusionPipeline.from_pretrained("org/model").components) == {"unet", "scheduler"}
    load("org/model").save_pretrained(tmp_path / "copy")
    assert torch.equal(draw(load(tmp_path / "copy")), draw(load(guided)))
    cli("push", model, "org/model")
    load(model).save_pretrained(tmp_path / "copy")
    assert GUIDE not in hub.files("org/model") and not (tmp_path / "copy" / GUIDE).exists()


@pytest.mark.slow
def test_a_guide_serves_only_its_own_network(guided, train):
    pipe = load(guided)
    pipe.unet = stock_unet()
    assert torch.equal(draw(pipe), draw(small_pipeline()))
    assert load(train("tuned", 1, init_from=guided)).autoguidance_scale == 1


@pytest.mark.slow
def test_a_lost_guide_is_named_and_resuming_brings_it_back(guided, train, caplog):
    before = draw(load(guided))
    shutil.rmtree(guided / "guide")
    assert load(guided).autoguidance_scale == 1 and "not autoguided" in caplog.text
    assert torch.equal(draw(load(train("run", 6, resume=True))), before)


@pytest.mark.slow
def test_reports_say_what_was_used(cli, cli_error, guided, model, extractor, tmp_path):
    command = ["sample", guided, "--steps", 3, "--num-images", 1, "--output-dir", tmp_path / "samples"]
    cli(*command)
    sampling = json.loads((tmp_path / "samples" / "samples.json").read_text())["sampling"]
    assert sampling["autoguidance_scale"] == load(guided).autoguidance_scale > 1
    assert "differ in guide" in cli_error(
        *command, "--guide", model, "--autoguidance-scale", sampling["autoguidance_scale"]
    )
    options = ["--num-images", 11, "--steps", 2, "--extractor", extractor, "--autoguidance-scale", 1.5]
    report = cli("evaluate", guided, "--guide", model, *options)
    assert f"autoguidance 1.5 with the guide {load(model).record.weights[:8]}" in report


@pytest.mark.slow
def test_a_fitted_sampler_draws_the_guided_images(guided):
    pipe = load(guided)
    pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, clip_sample=False)
    pipe.fit_sampler(12, seed(1))
    fitted = draw(pipe, 12, sampler="fitted")
    near, far = ((fitted - draw(pipe, 39, autoguidance_scale=scale)).abs().mean() for scale in (None, 1))
    assert near < 0.5 * far
    assert pipe.progressive(1, 2, seed(), sampler="fitted").images
    pipe.guide = None
    assert not pipe.fits.solvers


def test_a_pipeline_that_diffusers_loaded_finds_its_guide(guided):
    assert torch.equal(
        draw(quiet(DDPMPaperPipeline.from_pipe(DiffusionPipeline.from_pretrained(guided)))), draw(load(guided))
    )


def test_a_conditional_model_takes_a_guide_without_classes(train, model):
    pipe = load(train("run", 6, conditional=True))
    images = [draw(pipe, class_labels="dog", guidance_scale=2, guide=guide) for guide in (None, load(model))]
    assert not torch.allclose(*images)


@pytest.mark.slow
def test_guidance_runs_on_a_gpu(cli, train, model, gpu, tmp_path):
    run = train("run", 7, eval_every=7)
    train("run", 24, resume=True)
    for name, flags in {"own": [], "other": ["--guide", model]}.items():
        cli("sample", run, "--steps", 2, "--num-images", 1, "--output-dir", tmp_path / name, *flags)
        assert json.loads((tmp_path / name / "samples.json").read_text())["sampling"]["guide"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"autoguidance_scale": 2}, "has no guide"),
        (lambda: {"autoguidance_scale": 1, "guide": small_pipeline()}, "no effect"),
        (lambda: {"guide": small_pipeline(stock_unet(in_channels=1, out_channels=1))}, "1 channel"),
        (lambda: {"guide": stock_unet()}, "from_pretrained"),
    ],
)
def test_what_cannot_guide_is_refused(pipe, options, message):
    with pytest.raises(UserError, match=message):
        draw(pipe, **options())


def test_class_guidance_takes_the_place_of_autoguidance_unless_both_are_asked_for(train):
    pipe = load(train("run", 6, conditional=True))
    default, alone, both = (
        draw(pipe, class_labels="dog", guidance_scale=3, autoguidance_scale=scale) for scale in (None, 1, 2)
    )
    assert torch.equal(default, alone)
    assert not torch.allclose(default, both, atol=1e-3)


def test_rescaled_guidance_keeps_the_unguided_mean_and_contrast():
    model, guide = exact_pipeline(0, 0.5).denoiser(), small_pipeline().denoiser()
    xt = torch.randn(4, 3, 8, 8, generator=seed())
    unguided = model(xt, 200).x0
    guided = Autoguidance(model, guide, 2.0, rescale=True)(xt, 200).x0
    torch.testing.assert_close(guided.mean((2, 3)), unguided.mean((2, 3)))
    torch.testing.assert_close(guided.var((2, 3)).sum(1), unguided.var((2, 3)).sum(1))
    assert not torch.allclose(guided, unguided, atol=0.01)


def test_default_guidance_keeps_the_brightness_of_data_on_black(tmp_path, monkeypatch):
    monkeypatch.setattr(guides, "FIRST_COPY", 2)
    pipe = quiet(ddpm_hf.train(output_dir=tmp_path, resolution=8, max_steps=6, batch_size=2, eval_every=0))
    torch.nn.init.constant_(pipe.guide.conv_out.bias, 0.5)
    guided, unguided = (pipe(4, seed(), 1, "pt", autoguidance_scale=scale).images for scale in (None, 1))
    assert pipe.autoguidance_scale == 2 and float(guided.mean()) == pytest.approx(float(unguided.mean()), abs=0.01)
