import math

import diffusers
import pytest
import torch
from helpers import exact_pipeline, final_state, quiet, seed, stock_unet
from hypothesis import given
from hypothesis import strategies as st

from ddpm_hf import DDPMPaperScheduler, figures
from ddpm_hf.sampling.timesteps import GRIDS, timestep_grid

PAPER = DDPMPaperScheduler()


@pytest.mark.parametrize(
    ("t", "expected"),
    [
        (1, (0.0001, 0.9999, 0, 0.500050005001)),
        (2, (0.00011991991992, 0.999780092072, 5.4531876613e-5, 0.272692084278)),
        (10, (0.000279279279279, 0.998105204786, 0.000238182027823, 0.0737170159328)),
        (500, (0.01004004004, 0.0785872428818, 0.0100313554146, 0.00550343192562)),
        (1000, (0.02, 4.03582976538e-5, 0.0199999835266, 0.0102044934686)),
    ],
)
def test_reference_values(t, expected):
    process = PAPER.process
    weight = figures.loss_weights(process).table["fixed_large"][t - 1]
    found = [process.beta[t], process.alpha_bar[t], process.posterior_variance[t], weight]
    assert [float(value) for value in found] == pytest.approx(expected, rel=1e-9, abs=0)


def test_the_first_weight_and_the_prior():
    assert float(PAPER.process.loss_weight[1]) == pytest.approx(0.916987, rel=1e-6)
    assert float(PAPER.process.prior_term(torch.ones(1, 4, dtype=torch.float64))) == pytest.approx(2.91129e-5, rel=1e-5)


@pytest.mark.parametrize("variance", ["fixed_large", "fixed_small"])
def test_the_decoder_uses_the_second_posterior_variance(variance):
    x0, x1 = (torch.full((1, 1, 1, 1), value, dtype=torch.float64) for value in (128 / 127.5 - 1, 0))
    found = DDPMPaperScheduler(variance_type=variance).decoder_log_likelihood(x0, torch.zeros_like(x1), x1)
    assert float(found) == pytest.approx(-1.033093117)


@given(st.lists(st.integers(1, 999), min_size=3, max_size=3))
def test_the_posterior_obeys_bayes_rule(indices):
    index, (x0, xt) = torch.tensor(indices), torch.randn(2, 3, 1, dtype=torch.float64, generator=seed())
    beta, before = PAPER.process.betas[index, None], PAPER.marginal(x0, index - 1)
    precision = 1 / before.variance + (1 - beta) / beta
    mean = (before.mean / before.variance + (1 - beta).sqrt() * xt / beta) / precision
    torch.testing.assert_close(tuple(PAPER.posterior(x0, xt, index)), (mean, 1 / precision))


@pytest.mark.parametrize("prediction", ["epsilon", "sample", "v_prediction", "mean"])
def test_a_perfect_prediction_gives_the_posterior_mean(prediction):
    index, (x0, noise) = torch.tensor([0, 1, 400, 999]), torch.randn(2, 4, 5, dtype=torch.float64)
    xt = PAPER.add_noise(x0, noise, index)
    mean = PAPER.posterior(x0, xt, index).mean
    output = {"epsilon": noise, "sample": x0, "v_prediction": PAPER.get_velocity(x0, noise, index), "mean": mean}
    scheduler = DDPMPaperScheduler(prediction_type=prediction, clip_sample=False)
    torch.testing.assert_close(scheduler.reverse(output[prediction], xt, index).mean, mean)
    scheduler.set_timesteps(timesteps=[400, 7])
    torch.testing.assert_close(scheduler.step(output[prediction][2:3], 400, xt[2:3]).pred_original_sample, x0[2:3])


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"variance_type": "fixed_large"},
        {"variance_type": "fixed_small_log", "clip_sample_range": 0.5},
        {"variance_type": "learned_range"},
        {"variance_type": "learned"},
        {"prediction_type": "sample", "beta_schedule": "squaredcos_cap_v2"},
        {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True, "timestep_spacing": "trailing"},
        {"rescale_betas_zero_snr": True, "timestep_spacing": "leading"},
        {"beta_schedule": "scaled_linear", "timestep_spacing": "leading", "steps_offset": 1},
        {"beta_schedule": "sigmoid", "clip_sample": False},
        {"thresholding": True, "sample_max_value": 2.0},
    ],
    ids=str,
)
def test_steps_agree_with_stock(config):
    stock = diffusers.DDPMScheduler(**{"timestep_spacing": "linspace"} | config)
    ours = DDPMPaperScheduler.from_config(stock.config)
    x = torch.randn(2, 3, 4, 4)
    output = torch.rand(2, 6 if "learned" in stock.config.variance_type else 3, 4, 4)
    stock.set_timesteps(20)
    ours.set_timesteps(20)
    assert ours.timesteps.tolist() == stock.timesteps.tolist()
    for t in stock.timesteps:
        expected, found = (scheduler.step(output, t, x, seed()).prev_sample for scheduler in (stock, ours))
        torch.testing.assert_close(found, expected, atol=2e-4, rtol=2e-4)


def test_it_works_inside_the_stock_pipeline():
    unet = stock_unet()
    stock = diffusers.DDPMScheduler(variance_type="fixed_large", timestep_spacing="linspace")
    found, expected = (
        quiet(diffusers.DDPMPipeline(unet, s))(2, seed(), 10, "pt").images for s in (DDPMPaperScheduler(), stock)
    )
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["DDPM", "DDIM", "DPMSolverMultistep", "UniPCMultistep"])
@pytest.mark.parametrize(
    "ours",
    [
        PAPER,
        DDPMPaperScheduler(500, 2e-4, 0.04, "quadratic"),
        DDPMPaperScheduler(beta_schedule="cosine", prediction_type="v_prediction"),
        DDPMPaperScheduler(trained_betas=torch.linspace(0.01, 0.3, 50)),
    ],
)
def test_stock_schedulers_build_from_its_config(name, ours):
    stock = getattr(diffusers, f"{name}Scheduler").from_config(ours.config)
    torch.testing.assert_close(stock.alphas_cumprod, ours.alphas_cumprod)
    assert (stock.config.prediction_type, stock.config.variance_type) == (ours.config.prediction_type, "fixed_large")
    assert DDPMPaperScheduler.from_config(stock.config).config.variance_type == "fixed_large"


def test_a_key_that_stock_left_out_takes_the_stock_default():
    for config in (diffusers.DDPMScheduler().config, {"_class_name": "DDPMScheduler"}):
        assert DDPMPaperScheduler.from_config(config).config.variance_type == "fixed_small"


def test_fixed_large_returns_standard_normal_data():
    x = final_state(exact_pipeline(0.0, 1.0), 200, seed())
    assert float(x.mean()) == pytest.approx(0, abs=0.02)
    assert float(x.var()) == pytest.approx(1, abs=0.025)


@pytest.mark.parametrize(("variance", "kept"), [("fixed_large", True), ("fixed_small", False)])
def test_fixed_large_keeps_unit_variance_at_every_step(variance, kept):
    scheduler, index = DDPMPaperScheduler(variance_type=variance, clip_sample=False), torch.arange(1, 1000)
    xt = torch.ones(999, 1, dtype=torch.float64)
    reverse = scheduler.reverse(scheduler.marginal(xt, index).variance.sqrt() * xt, xt, index)
    assert torch.allclose(reverse.mean.square() + reverse.variance, xt, rtol=0, atol=1e-12) == kept


def test_fixed_small_returns_a_point_mass():
    pipe, seen = exact_pipeline(0.3, 0.0, variance_type="fixed_small"), {}
    pipe(100, seed(), callback_on_step_end=lambda _, __, t, tensors: seen.update({t: tensors["latents"]}))
    torch.testing.assert_close(seen[0], torch.full_like(seen[0], 0.3))
    assert float(seen[10].var()) == pytest.approx(1 - 0.998105204786, rel=0.04)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_first_timestep_gets_noise_in_every_dtype(dtype):
    noisy = PAPER.add_noise(torch.zeros(1, 4, dtype=dtype), torch.ones(1, 4, dtype=dtype), torch.tensor([0]))
    torch.testing.assert_close(noisy, torch.full((1, 4), 0.01, dtype=dtype))


@pytest.mark.parametrize(
    "variance", ["fixed_large", "fixed_small", "fixed_large_log", "learned_log", "learned_range", "learned"]
)
@pytest.mark.parametrize("index", [0, 1, 999])
def test_every_variance_gives_finite_steps(variance, index):
    output = torch.randn(2, 6 if "learned" in variance else 3, 4, 4)
    assert DDPMPaperScheduler(variance_type=variance).step(output, index, torch.randn(2, 3, 4, 4))[0].isfinite().all()


@given(st.integers(1, 1000), st.sampled_from(GRIDS), st.sampled_from(["linear", "cosine"]))
def test_every_grid_starts_at_the_top_and_has_its_count(steps, grid, schedule):
    visited = timestep_grid(DDPMPaperScheduler(beta_schedule=schedule).process, steps, grid)
    assert (len(visited), visited[-1]) == (steps, 1000)
    assert visited[0] >= 1 and list(visited) == sorted(set(visited))


def test_grids_have_their_shapes():
    assert timestep_grid(PAPER.process, 4, "uniform") == (1, 334, 667, 1000)
    assert timestep_grid(PAPER.process, 4, "quadratic") == (1, 112, 445, 1000)
    strides = PAPER.process.snr[list(timestep_grid(PAPER.process, 5, "logsnr"))].log().diff()
    assert strides.tolist() == pytest.approx([math.log(4.03599e-5 / 9999) / 4] * 4, rel=0.01)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: DDPMPaperScheduler(variance_type="large"),
        lambda: DDPMPaperScheduler(prediction_type="noise"),
        lambda: DDPMPaperScheduler(beta_schedule="cubic"),
        lambda: DDPMPaperScheduler(beta_end=1.5),
        lambda: DDPMPaperScheduler(10, trained_betas=[0.1, 0.2]),
        lambda: DDPMPaperScheduler().set_timesteps(0),
        lambda: DDPMPaperScheduler().set_timesteps(1001),
        lambda: DDPMPaperScheduler().set_timesteps(timesteps=[1, 5]),
        lambda: PAPER.marginal(torch.zeros(1, 1), -1),
        lambda: PAPER.marginal(torch.zeros(1, 1), 1000),
    ],
)
def test_mistakes_are_refused(mistake):
    with pytest.raises(ValueError):
        mistake()
