"""A researcher's own network and data, with our losses, samplers and bound."""

import inspect
import math
from functools import partial

import diffusers
import pytest
import torch
from diffusers.configuration_utils import register_to_config
from diffusers.models.unets.unet_2d import UNet2DOutput
from helpers import quiet, random_images, seed, small_pipeline
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ddpm_hf
from ddpm_hf import Condition, Denoiser, Prediction, Process, UserError, bits_per_dim, sample, sample_losses
from ddpm_hf.config.settings import INPUT_SETTINGS, EvaluateSettings, TrainSettings
from ddpm_hf.sampling import Guidance, Solver, Step
from ddpm_hf.sampling.solvers import DDIM
from ddpm_hf.schedules import named_betas

shapes = st.lists(st.integers(1, 4), max_size=4)


class Exact(nn.Module):
    """E[ε | x_t] for data that is N(mean, std² I). A `shift` moves each sample's mean."""

    def __init__(self, process, mean, std):
        super().__init__()
        self.alpha_bar, self.mean, self.std = torch.cumprod(1 - process.betas, 0), mean, std

    def forward(self, x, index, shift=0.0):
        alpha_bar = self.alpha_bar[index].view(len(x), *[1] * (x.ndim - 1))
        variance = alpha_bar * self.std**2 + 1 - alpha_bar
        return ((1 - alpha_bar).sqrt() * (x - alpha_bar.sqrt() * (self.mean + shift)) / variance).to(x.dtype)


def exact(mean=0.2, std=0.4, **process):
    return Denoiser(Exact(Process(**process), mean, std), Process(**process))


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        widths = [nn.Linear(2 + 8, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU()]
        self.layers = nn.Sequential(*widths, nn.Linear(64, 2))

    def forward(self, x, index):
        angles = (index[:, None] / 1000).sqrt() * torch.arange(1, 5) * math.pi / 2
        return self.layers(torch.cat([x, angles.sin(), angles.cos()], 1))


@pytest.mark.slow
def test_an_mlp_learns_a_ring():
    denoiser = Denoiser(MLP(), Process(prediction_type="v_prediction"))
    optimizer = torch.optim.Adam(denoiser.parameters(), 1e-2)
    rate = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 1500)
    for _ in range(1500):
        angles = 2 * math.pi * torch.rand(256)
        sample_losses(denoiser, 2 * torch.stack([angles.cos(), angles.sin()], 1)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        rate.step()
    points = sample(denoiser, torch.randn(2000, 2), "fast")
    # The noise itself is 0.86 from the ring on average, and clipping to the range of images would give 0.8.
    assert (points.norm(dim=1) - 2).abs().mean() < 0.08
    assert torch.atan2(*points.T).histc(8, -math.pi, math.pi).min() > 0.7 * 2000 / 8


@given(shapes, st.sampled_from(["fast", "ddim"]), st.sampled_from([torch.float32, torch.float64]))
def test_any_shape_follows_the_flow_of_gaussian_data(shape, sampler, dtype):
    noise, signal = torch.randn(3, *shape, dtype=dtype), float(Process().signal[-1])
    found = sample(exact(), noise, sampler, {"fast": 30, "ddim": 200}[sampler])
    torch.testing.assert_close(found, 0.2 + 0.4 * (noise - signal * 0.2), atol=0.03, rtol=0)


def test_the_papers_chain_gives_each_sample_its_own_condition():
    shift = torch.tensor([-3.0, 3.0]).view(2, 1, 1)
    signals = sample(exact(), torch.randn(2, 1, 4000), condition=Condition(shift=shift), generator=seed())
    torch.testing.assert_close(signals.mean((1, 2)), torch.tensor([-2.8, 3.2]), atol=0.03, rtol=0)
    torch.testing.assert_close(signals.std((1, 2)), torch.tensor([0.4, 0.4]), atol=0.02, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1000,), (2, 500), (1, 10, 10, 10)])
def test_the_bound_of_any_shape_is_the_datas_entropy_for_its_exact_model(shape):
    data = (torch.randn(4, *shape) * 20 + 127.5).round().byte()
    truth = torch.distributions.Normal(127.5, 20)
    bits = -(truth.cdf(data + 0.5) - truth.cdf(data - 0.5)).log2().mean()
    process, std = Process(), 20 / 127.5
    best = process.posterior_variance + process.posterior_x0**2 / (std**-2 + process.snr)
    found = bits_per_dim(exact(0, std, given_variance=best[1:]), data, seed(), exact=True)
    assert found.mean == pytest.approx(float(bits), abs=0.04)


def test_the_bound_is_the_pipelines(pipe):
    images = random_images(3)
    data = torch.from_numpy(images).permute(0, 3, 1, 2)
    found = bits_per_dim(Denoiser(pipe.unet, pipe.process), data, seed())
    torch.testing.assert_close(found.total, pipe.bits_per_dim(images, seed()).total)


def test_the_loss_is_the_least_that_gaussian_data_allows():
    alpha_bar = Process().alpha_bar[1:]
    least = (alpha_bar * 0.16 / (alpha_bar * 0.16 + 1 - alpha_bar)).mean()
    losses = sample_losses(exact(), 0.2 + 0.4 * torch.randn(100_000, 5), generator=seed())
    assert losses.shape == (100_000,) and float(losses.mean()) == pytest.approx(float(least), rel=0.02)


def test_sampling_turns_dropout_off_and_back_on():
    denoiser, noise = Denoiser(MLP(), Process(prediction_type="v_prediction")), torch.randn(4, 2)
    expected = sample(denoiser, noise, steps=5)
    denoiser.network.layers.insert(1, dropout := nn.Dropout(0.5))
    found = sample(denoiser, noise, steps=5)
    assert torch.equal(found, expected) and dropout.training and not found.requires_grad


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: exact()(torch.zeros(2, 2), torch.tensor([0, 5])), "1 to 1000"),
        (lambda: exact()(torch.zeros(2, 2), 1001), "1 to 1000"),
        (lambda: Denoiser(lambda x, _: x[:, :1])(torch.zeros(2, 2), 5), r"\(2, 2\).*\(2, 1\)"),
        (lambda: sample_losses(exact(), torch.zeros(2, 2).byte()), "floats"),
        (lambda: bits_per_dim(exact(), torch.zeros(2, 2)), "uint8"),
        (lambda: sample(exact(), torch.zeros(2, 2), steps=2, condition=Condition(shift=torch.ones(1, 1))), "1 row"),
        (lambda: bits_per_dim(exact(), torch.zeros(2, 2).byte(), condition=Condition(shift=torch.ones(3))), "3 row"),
        (lambda: Process(torch.tensor([0.5, 2.0])), "between 0 and 1"),
        (lambda: Denoiser(MLP(), Process(grid=(500, 1000))), "whole process"),
        (lambda: exact()(torch.zeros(2, 2), torch.ones(2)), "integers"),
        (lambda: ddpm_hf.train(max_steps=0), "max_steps"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(UserError, match=message):
        call()


def test_a_fault_keeps_its_traceback(cli, model, monkeypatch, tmp_path):
    monkeypatch.setattr(Denoiser, "forward", lambda *_: int("a fault"))
    with pytest.raises(ValueError, match="a fault"):
        cli("sample", model, "--output-dir", tmp_path)


class Euler(Solver):
    def step(self, denoise, x, i):
        x0 = denoise(x, self.times[i]).x0
        noise = self.process.noise_of(x0, x, self.path[i])
        return Step(self.process.marginal(x0, self.path[i] - 1).sample(noise), x0)


def test_a_solver_of_ones_own():
    pipe = small_pipeline(clip_sample=False, prediction_type="v_prediction")
    expected = pipe(2, seed(), 6, "pt", sampler="ddim", timesteps="uniform").images
    torch.testing.assert_close(pipe(2, seed(), 6, "pt", sampler=Euler).images, expected)


def test_a_solver_takes_options_and_may_scale_the_noise():
    class Scaled(DDIM):
        noise_scale = 2.0

    noise = torch.randn(2, 3)
    expected = sample(exact(), 2 * noise, "ddim", eta=0.5, generator=seed())
    assert torch.equal(sample(exact(), noise, partial(Scaled, eta=0.5), generator=seed()), expected)


def test_guidance_may_take_gradients():
    class Pulled(Guidance):
        def forward(self, xt, t, condition):
            with torch.enable_grad():
                x0 = self.denoiser(xt := xt.detach().requires_grad_(), t, condition).x0
                return Prediction(x0 + 0.1 * torch.autograd.grad(x0.sum(), xt, retain_graph=True)[0])

    noise = torch.randn(4, 2)
    pulled = sample(Pulled(exact()), noise, "fast")
    assert not pulled.requires_grad and (pulled > sample(exact(), noise, "fast") + 0.1).all()


class Towards(Guidance):
    def __init__(self, denoiser, target):
        super().__init__(denoiser)
        self.target = target

    def forward(self, xt, t, condition):
        return self.denoiser(xt, t, condition)._replace(x0=torch.full_like(xt, self.target))


@pytest.mark.parametrize("sampler", ["ancestral", "fast", Euler, "UniPCMultistep", "EulerDiscrete"])
def test_guidance_of_ones_own_steers_every_solver(sampler):
    pipe = small_pipeline()
    if sampler in ("UniPCMultistep", "EulerDiscrete"):
        pipe.scheduler, sampler = getattr(diffusers, f"{sampler}Scheduler").from_config(pipe.scheduler.config), None
    images = pipe(2, seed(), 6, "pt", sampler=sampler, guidance=partial(Towards, target=0.5)).images
    torch.testing.assert_close(images, torch.full_like(images, 0.75), atol=1e-3, rtol=0)


@given(st.sampled_from(["epsilon", "sample", "v_prediction", "mean"]), st.integers(1, 100), st.booleans())
def test_a_prediction_turns_back_into_its_output(prediction_type, t, learned):
    process = Process(named_betas("cosine", 100), prediction_type, "learned_range" if learned else "fixed_large")
    xt, output = torch.randn(2, 3).double(), torch.randn(2, 6 if learned else 3).double()
    torch.testing.assert_close(process.network_output(process.predict(output, xt, t), xt, t), output)


class OneTimestep(diffusers.ModelMixin, diffusers.ConfigMixin):
    """Written for stock's loop alone: a batch of 8 timesteps would broadcast along the width. It needs NCHW too."""

    @register_to_config
    def __init__(self, sample_size=8, in_channels=3, batched=False):
        super().__init__()
        self.layer = nn.Conv2d(3, 3, 3, padding=1)

    def forward(self, x, t):
        hidden = self.layer(x).view(len(x), -1).view(x.shape)
        return UNet2DOutput(hidden * (t.view(-1, 1, 1, 1) if self.config.batched else t) / 40)


def test_a_network_that_knows_only_stocks_loop_samples_and_scores():
    pipe, batched = small_pipeline(OneTimestep()), small_pipeline(OneTimestep(batched=True))
    batched.unet.load_state_dict(pipe.unet.state_dict())
    pipe.enable_fast_inference("fp32")
    stock = quiet(diffusers.DDPMPipeline(pipe.unet, diffusers.DDPMScheduler.from_config(pipe.scheduler.config)))
    torch.testing.assert_close(pipe(8, seed(), 40, "pt").images, stock(8, seed(), 40, "pt").images, atol=1e-3, rtol=0)
    bounds = [each.bits_per_dim(random_images(2), seed(), batch_size=8).total for each in (pipe, batched)]
    torch.testing.assert_close(*bounds, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("function", "settings", "own"),
    [(ddpm_hf.train, TrainSettings, {"network", "callback"}), (ddpm_hf.evaluate, EvaluateSettings, {"subject"})],
)
def test_every_flag_is_a_parameter_with_its_help(function, settings, own):
    names = settings.model_fields.keys() - (
        INPUT_SETTINGS if function is ddpm_hf.evaluate else ()
    )  # It takes no pairs.
    assert set(inspect.signature(function).parameters) == names | own
    assert all(f" {name}: " in function.__doc__ for name in names)
    assert "None" not in {field.description or "None" for field in settings.model_fields.values()}
