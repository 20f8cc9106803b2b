"""Our presets' recipe, and the defaults that follow the data."""

import logging
import math

import numpy as np
import pytest
import torch
import yaml
from helpers import TRAIN, random_images, seed, stock_unet
from hypothesis import given
from hypothesis import strategies as st

import ddpm_hf
from ddpm_hf import DDPMPaperPipeline, Process
from ddpm_hf.config.settings import TrainSettings
from ddpm_hf.data import load_training_data
from ddpm_hf.data.symmetries import random_views, views
from ddpm_hf.runtime.hardware import CPU
from ddpm_hf.runtime.team import Team
from ddpm_hf.training import advice
from ddpm_hf.training.batches import Batches
from ddpm_hf.training.optimizers import make_optimizers
from ddpm_hf.training.plan import resolve
from ddpm_hf.training.trainer import learning_rate


@pytest.fixture
def planned(tmp_path):
    def plan(count, side=8, **given):
        np.save(path := tmp_path / f"{count}-{side}.npy", random_images(count, (side, side, 3)))
        settings = TrainSettings(dataset=path, **given)
        data = load_training_data(settings)
        return resolve(settings, None, None, data, Team(CPU)), data

    return plan


def test_noise_levels_are_normal_in_log_snr_with_a_uniform_twentieth(planned):
    plan, data = planned(20, 8, batch_size=20_000, log_snr_mean=1.0, log_snr_std=2.0)
    (batch,) = Batches(data.train, Process(), plan.settings, Team(CPU)).draw(0)
    log_snr = Process().snr.log()
    for t in (1, 10, 100, 300, 600, 999):
        normal = 1 - torch.distributions.Normal(1.0, 2.0).cdf((log_snr[t] + log_snr[t + 1]) / 2)
        assert float((batch.t <= t).double().mean()) == pytest.approx(0.95 * float(normal) + 0.05 * t / 1000, abs=1e-3)


def test_twice_the_side_lowers_the_log_snr_by_log_4(planned):
    small, large = (planned(4, side)[0].settings.log_snr_mean for side in (32, 64))
    assert small - large == pytest.approx(math.log(4), abs=0.01)


@pytest.mark.parametrize("choice", [{"loss": "bound"}, {"prediction_type": "epsilon"}, {"preset": "cifar10"}], ids=str)
def test_another_objective_keeps_uniform_timesteps(planned, choice):
    settings = planned(4, **choice)[0].settings
    assert (settings.noise_levels, settings.log_snr_mean) == ("uniform", None)


def test_the_rate_halves_as_the_step_quadruples_whatever_the_last_step():
    for last in (500, 10**6):
        settings = TrainSettings(learning_rate=1, decay_after=100, max_steps=last)
        assert [learning_rate(settings, step) for step in (10, 100, 400, 1600)] == [0.5, 1, 0.5, 0.25]


@pytest.mark.parametrize("name", ["adam", "muon"])
def test_weight_decay_shrinks_only_the_hidden_matrices(name):
    network = stock_unet()
    before = {key: weight.clone() for key, weight in network.named_parameters()}
    for weight in network.parameters():
        weight.grad = torch.zeros_like(weight)
    for optimizer in make_optimizers(network, name, weight_decay=0.5):
        optimizer.param_groups[0]["lr"] = 0.2
        optimizer.step()
    for key, weight in network.named_parameters():
        is_hidden = weight.ndim > 1 and not key.startswith(("conv_in", "conv_out"))
        torch.testing.assert_close(weight, before[key] * (0.9 if is_hidden else 1))


@pytest.mark.parametrize(
    ("count", "expected"),
    [(50, ("tiny", 200, 50, 0)), (300, ("tiny", 4000, 225, 4)), (5400, ("small", 20_000, 500, 4))],
)
def test_the_defaults_follow_the_number_of_images(planned, count, expected):
    s = planned(count)[0].settings
    assert (s.preset, s.max_steps, s.eval_every, s.patience) == expected


def test_the_papers_presets_and_given_steps_follow_nothing(planned):
    plan, _ = planned(300, preset="cifar10")
    s = plan.settings
    assert (s.max_steps, s.eval_every, s.patience, s.keep_best, s.dropout) == (800_000, 1000, 0, False, None)
    assert plan.network["resnet_time_scale_shift"] == "default"
    s = planned(300, max_steps=9000)[0].settings
    assert (s.max_steps, s.patience) == (9000, 0)


@given(st.sets(st.sampled_from(["hflip", "vflip", "turns"])))
def test_the_views_are_the_group_that_the_symmetries_generate(symmetries):
    moves = {"hflip": np.fliplr, "vflip": np.flipud, "turns": np.rot90}
    group = {tuple(range(9))}
    for _ in range(4):
        group |= {tuple(moves[name](np.reshape(image, (3, 3))).flat) for image in group for name in symmetries}
    picture = torch.arange(9).view(1, 1, 3, 3)
    assert sorted(tuple(view.flatten().tolist()) for view in views(picture, symmetries)) == sorted(group)
    drawn = random_views(picture.repeat(80, 1, 1, 1), symmetries, (torch.arange(80) + 0.5) / 80)
    assert drawn.unique(dim=0, return_counts=True)[1].tolist() == [80 // len(group)] * len(group)


@pytest.mark.parametrize(("side", "kept"), [(12, 12), (16, 16), (15, 8), (20, 8)])
def test_fine_tuning_keeps_a_size_that_the_network_can_take(model, tmp_path, side, kept):
    np.save(tmp_path / "data.npy", random_images(4, (side, side, 3)))
    quick = {"max_steps": 1, "batch_size": 2, "eval_every": 0}
    ddpm_hf.train(tmp_path / "data.npy", init_from=model, output_dir=tmp_path / "run", **quick)
    assert DDPMPaperPipeline.from_pretrained(tmp_path / "run")(1, seed(), 2).images[0].size == (kept, kept)


@pytest.mark.slow
def test_a_run_says_what_would_do_better(cli, dataset, tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "ddpm_hf")
    cli(*TRAIN, "--dataset", dataset, "--output-dir", tmp_path / "quick", "--augment", "turns,hflip")
    assert "--init-from google/ddpm-cifar10-32" in caplog.text and "days" not in caplog.text
    assert yaml.safe_load((tmp_path / "quick" / "settings.yaml").read_text())["augment"] == ["hflip", "turns"]
    monkeypatch.setattr(advice, "DAY_SECONDS", 3600)
    endless = {"max_steps": 10**8, "batch_size": 2, "callback": lambda pipe, step, loss: step == 2, "eval_every": 0}
    ddpm_hf.train(dataset, output_dir=tmp_path / "slow", preset="small", **endless)
    assert 'more days. It would be quicker with preset="tiny", or a GPU' in caplog.text
