import math

import pytest
import torch
from helpers import quiet, seed

from ddpm_hf import DDPMPaperPipeline, DDPMPaperScheduler, Denoiser, train
from ddpm_hf.conditioning import UNCONDITIONAL
from ddpm_hf.config.settings import DataSettings
from ddpm_hf.data import load_images
from ddpm_hf.images import to_unit
from ddpm_hf.losses import Batch, named_loss

T = torch.tensor([1, 2, 500, 1000])


def losses_of(name, process, output, x0, xt, t, **options):
    return named_loss(name, **options)(Denoiser(lambda *_: output, process), Batch(x0, t, None, xt, UNCONDITIONAL))


def example(**schedule):
    scheduler = DDPMPaperScheduler(**schedule)
    x0 = torch.randint(256, (4, 6)).double() / 127.5 - 1
    noise, output = torch.randn(2, 4, 6, dtype=torch.float64)
    return scheduler, x0, noise, scheduler.add_noise(x0, noise, T - 1), output


@pytest.mark.parametrize("prediction", ["epsilon", "sample", "v_prediction", "mean"])
def test_simple_is_the_squared_error_of_the_target(prediction):
    scheduler, x0, noise, xt, output = example(prediction_type=prediction)
    alpha_bar = scheduler.process.alpha_bar[T, None]
    velocity = alpha_bar.sqrt() * noise - (1 - alpha_bar).sqrt() * x0
    target = {"epsilon": noise, "sample": x0, "v_prediction": velocity, "mean": scheduler.posterior(x0, xt, T - 1).mean}
    found = losses_of("simple", scheduler.process, output, x0, xt, T)
    torch.testing.assert_close(found, (output - target[prediction]).square().mean(1))


def test_weights_of_the_epsilon_error():
    scheduler, x0, noise, xt, output = example()
    error = (output - noise).square().mean(1)
    weighted = losses_of("weighted", scheduler.process, output, x0, xt, T) / error
    assert weighted.tolist() == pytest.approx([0.916987, 0.272692084278, 0.00550343192562, 0.0102044934686], rel=1e-6)
    capped = losses_of("min_snr", scheduler.process, output, x0, xt, T, snr_gamma=3) / error
    assert capped.tolist() == pytest.approx([3 / 9999, 3 * (1 / 0.999780092072 - 1), 1, 1], rel=1e-6)


def test_the_bound_is_the_weighted_loss_plus_a_constant():
    scheduler, x0, _, xt, output = example(variance_type="fixed_small")
    bound, weighted = (losses_of(name, scheduler.process, output, x0, xt, T) for name in ("bound", "weighted"))
    torch.testing.assert_close(bound[1:] * math.log(2), weighted[1:])


def test_in_the_hybrid_loss_the_bound_trains_only_the_variance():
    scheduler, x0, noise, xt, output = example(variance_type="learned_range")
    both = torch.cat([output, output], 1).requires_grad_()
    losses_of("hybrid", scheduler.process, both, x0, xt, T).sum().backward()
    torch.testing.assert_close(both.grad[:, :6], 2 * (output - noise) / 6)
    assert both.grad.isfinite().all() and both.grad[1:, 6:].all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prediction", "loss", "variance"),
    [
        ("epsilon", "simple", "fixed_large"),
        ("epsilon", "weighted", "fixed_large"),
        ("epsilon", "bound", "fixed_large"),
        ("epsilon", "bound", "learned_log"),
        ("epsilon", "min_snr", "fixed_small"),
        ("epsilon", "hybrid", "learned_range"),
        ("mean", "simple", "fixed_large"),
        ("mean", "bound", "fixed_large"),
        ("mean", "bound", "learned_log"),
        ("sample", "simple", "fixed_small"),
        ("v_prediction", "min_snr", "fixed_small"),
    ],
)
def test_each_objective_learns_saves_samples_and_scores(tmp_path, prediction, loss, variance):
    objective = {"prediction_type": prediction, "loss": loss, "variance_type": variance}
    train(output_dir=tmp_path, resolution=8, max_steps=40, batch_size=16, warmup_steps=5, eval_every=0, **objective)
    pipe = quiet(DDPMPaperPipeline.from_pretrained(tmp_path))
    images = load_images(DataSettings(resolution=8), limit=250)
    x0, t = to_unit(images[:]), torch.arange(1, 1000, 4)
    xt = pipe.process.marginal(x0, t).sample(torch.randn_like(x0))
    output = pipe.unet(xt, t - 1).sample
    after, before = (losses_of(loss, pipe.process, out, x0, xt, t).mean() for out in (output, output * 0))
    assert after < 0.8 * before
    assert pipe(2, seed(), 10, "pt").images.isfinite().all()
    assert 0 < pipe.bits_per_dim(images.select(slice(2))).mean < math.inf
