"""`train` with a network, a loss or a callback of the user's own."""

import copy
import json
import shutil
from functools import partial

import diffusers
import numpy as np
import pytest
import torch
from diffusers.configuration_utils import register_to_config
from helpers import (
    ROOT,
    WITHOUT_US,
    assert_same_weights,
    first_gradient,
    python,
    quiet,
    ranks,
    saved_weights,
    seed,
    small_pipeline,
    stock_unet,
)
from peft import LoraConfig, get_peft_model, inject_adapter_in_model
from safetensors.torch import load_file
from torch import nn

import ddpm_hf
from ddpm_hf import DDPMPaperPipeline, UserError, losses
from ddpm_hf.hub import write_card

QUICK = {"max_steps": 4, "batch_size": 4, "eval_every": 0, "warmup_steps": 0, "precision": "fp32"}


@pytest.fixture
def train(dataset, tmp_path):
    return lambda name="run", **settings: quiet(ddpm_hf.train(dataset, output_dir=tmp_path / name, **QUICK | settings))


def absolute_error(denoiser, batch):
    return (denoiser(batch.xt, batch.t, batch.condition).x0 - batch.x0).abs().mean((1, 2, 3))


def test_the_gradient_is_that_of_the_given_loss(train, model, pipe, tmp_path):
    batches = []

    def noted(denoiser, batch):
        batches.append(batch)
        return absolute_error(denoiser, batch)

    train(loss=noted, init_from=model, max_steps=1, max_grad_norm=1e9)
    ((x0, t, noise, xt, _),) = batches
    stock = diffusers.DDPMScheduler.from_config(pipe.scheduler.config)
    torch.testing.assert_close(xt, stock.add_noise(x0, noise, t - 1))
    alpha_bar = stock.alphas_cumprod[t - 1].view(-1, 1, 1, 1)
    estimate = (xt - (1 - alpha_bar).sqrt() * pipe.unet(xt, t - 1).sample) / alpha_bar.sqrt()
    nn.functional.l1_loss(estimate, x0).backward()
    expected = {name: weight.grad for name, weight in pipe.unet.named_parameters()}
    torch.testing.assert_close(first_gradient(tmp_path / "run"), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_a_run_resumes_only_with_its_own_loss_and_its_card_names_it(train, cli_error, tmp_path):
    train("whole", loss=absolute_error)
    train(loss=absolute_error, max_steps=2)
    assert "loss absolute_error" in cli_error("train", "--output-dir", tmp_path / "run", "--resume", "--max-steps", 4)
    pipe = train(loss=absolute_error, resume=True)
    assert_same_weights(tmp_path / "run", tmp_path / "whole")
    write_card(pipe, pipe.record, tmp_path / "card", "org/name")
    assert "| loss | absolute_error (a function" in (tmp_path / "card" / "README.md").read_text()


def with_lora(unet, way, **options):
    config = LoraConfig(r=2, target_modules=["conv1", "conv2", "to_q"], **options)
    return get_peft_model(unet, config) if way == "wrapped" else inject_adapter_in_model(config, unet)


@pytest.fixture
def base(tmp_path):
    """Its schedule is not the default."""
    small_pipeline(prediction_type="v_prediction", beta_schedule="cosine").save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wrapped", "injected"])
def test_lora_trains_only_its_adapters_and_plain_diffusers_samples_it(train, base, tmp_path, way):
    network = with_lora(diffusers.DiffusionPipeline.from_pretrained(base).unet, way)
    given = copy.deepcopy(network.state_dict())
    pipe = train(network=network, learning_rate=0.05, eval_every=4)
    torch.testing.assert_close(network.state_dict(), given, rtol=0, atol=0)

    before, after = saved_weights(base), saved_weights(tmp_path / "run")
    assert before.keys() == after.keys()
    changes = {name: after[name] - before[name] for name in before if not torch.equal(after[name], before[name])}
    assert changes.keys() == {name for name in before if name.endswith((".conv1.weight", ".conv2.weight", "q.weight"))}
    assert all(torch.linalg.matrix_rank(change.flatten(1), atol=1e-6) <= 2 for change in changes.values())
    state = load_file(tmp_path / "run" / "checkpoints" / "step-000000004.safetensors")
    assert all("lora_" in name for name in state if name.startswith("optimizer/"))

    def drawn(pipe):
        return quiet(pipe)(2, seed(), 40, "pt").images

    stock, untrained = (diffusers.DiffusionPipeline.from_pretrained(folder) for folder in (tmp_path / "run", base))
    assert type(stock.unet) is diffusers.UNet2DModel and stock.scheduler.config.prediction_type == "v_prediction"
    assert (drawn(stock) - drawn(pipe)).abs().mean() < 0.01 * (drawn(untrained) - drawn(pipe)).abs().mean()
    assert DDPMPaperPipeline.from_pretrained(tmp_path / "run").record.training["fine_tuned"]


@pytest.mark.slow
def test_a_lora_run_samples_without_this_package(train, base, tmp_path):
    train(network=with_lora(DDPMPaperPipeline.from_pretrained(base).unet, "wrapped"))
    code = (
        f"import diffusers; print(diffusers.DiffusionPipeline.from_pretrained({str(tmp_path / 'run')!r})(1, None, 40))"
    )
    assert "size=8x8" in python("-c", WITHOUT_US + "sys.modules['peft'] = None\n" + code).stdout


@pytest.mark.slow
def test_a_lora_run_resumes_exactly_and_keeps_its_scores(train, base, cli, tmp_path):
    def network(number):
        unet = DDPMPaperPipeline.from_pretrained(base).unet
        torch.manual_seed(number)
        return with_lora(unet, "wrapped")

    train("whole", network=network(0))
    train(network=network(0), max_steps=2)
    with pytest.raises(UserError, match="network PeftModel"):
        train(resume=True)
    with pytest.raises(UserError, match="network PeftModel"):
        train(network=with_lora(DDPMPaperPipeline.from_pretrained(base).unet, "wrapped", lora_alpha=64), resume=True)
    train(network=network(1), resume=True)
    assert_same_weights(tmp_path / "run", tmp_path / "whole")
    cli("likelihood", tmp_path / "run", "--evaluations", 1)
    train(network=network(2), resume=True)
    assert "likelihood" in DDPMPaperPipeline.from_pretrained(tmp_path / "run").record.scores


class Plain(nn.Module):
    """Has running statistics, dropout, a weight that is never used, and no use for channels-last."""

    def __init__(self, width=8):
        super().__init__()
        self.inner = nn.Sequential(nn.Conv2d(3, width, 3, padding=1), nn.BatchNorm2d(width), nn.Dropout(0.1))
        self.time, self.outer, self.unused = nn.Linear(1, width), nn.Conv2d(width, 3, 1), nn.Linear(2, 2)

    def forward(self, x, index, class_labels=None):
        hidden = self.inner(x) + self.time(index[:, None] / 1000)[..., None, None]
        return self.outer(hidden.view(len(x), -1).view(hidden.shape))


@pytest.mark.slow
@pytest.mark.parametrize("conditional", [False, True])
def test_a_plain_module_trains_resumes_and_loads(train, cli_error, tmp_path, conditional):
    network, seen = Plain(), []
    same = {"network": network, "conditional": conditional, "learning_rate": 0.03, "max_steps": 40}
    same["prediction_type"] = "epsilon"
    pipe = train("whole", **same, callback=lambda pipe, step, loss: seen.append(loss), eval_every=40)
    assert sum(seen[-10:]) < 0.5 * sum(seen[:10])
    assert pipe.unet.module.inner[1].num_batches_tracked == 40 and network.inner[1].num_batches_tracked == 0
    train(**same | {"max_steps": 15})
    train(**same, resume=True)
    loaded = quiet(DDPMPaperPipeline.from_pretrained(tmp_path / "run", network=Plain()))
    assert torch.equal(loaded(2, seed(), 5, "pt").images, pipe(2, seed(), 5, "pt").images)
    assert loaded.class_names == (["cat", "dog"] if conditional else []) and loaded.record.training["steps"] == 40
    assert "network=" in cli_error("sample", tmp_path / "run", "--output-dir", tmp_path / "samples")
    with pytest.raises(UserError, match="not like"):
        DDPMPaperPipeline.from_pretrained(tmp_path / "run", network=Plain(4))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_own_parts_train_on_a_gpu(train, base, pretend, kind):
    lora = with_lora(DDPMPaperPipeline.from_pretrained(base).unet, "wrapped")
    with pretend(kind):
        for name, network in {"lora": lora, "plain": Plain()}.items():
            assert train(name, network=network, loss=absolute_error, eval_every=4).device.type == kind


@pytest.mark.slow
def test_a_callback_sees_each_step_and_can_stop_the_run(train, tmp_path):
    seen = {}

    def callback(pipe, step, loss):
        seen[step] = loss
        pipe(num_inference_steps=1)
        return np.int64(step) == 3 or "anything else is no request to stop"

    train(callback=callback, log_every=1, dropout=0.1)
    log = [json.loads(line) for line in (tmp_path / "run" / "log.jsonl").read_text().splitlines()]
    assert seen == {entry["step"]: entry["loss"] for entry in log} and list(seen) == [1, 2, 3]
    train(resume=True)
    train("whole", dropout=0.1)
    assert_same_weights(tmp_path / "run", tmp_path / "whole")


def test_a_callback_that_fails_costs_no_training(train, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(callback=lambda pipe, step, loss: 1 / (step - 2))
    assert (tmp_path / "run" / "checkpoints" / "step-000000002.safetensors").exists()


@pytest.mark.slow
def test_two_processes_agree_on_a_callbacks_stop(dataset, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, ddpm_hf\nfrom test_custom import Plain, QUICK, absolute_error\n"
        "ddpm_hf.train(sys.argv[1], output_dir=sys.argv[2], network=Plain(), loss=absolute_error,\n"
        "    callback=lambda pipe, step, loss: step == 3, **QUICK)\n"
    )
    python(*ranks(2), script, dataset, tmp_path / "run", env={"PYTHONPATH": str(ROOT / "tests")})
    assert DDPMPaperPipeline.from_pretrained(tmp_path / "run", network=Plain()).record.training["steps"] == 3


class Around(nn.Module):
    def __init__(self, unet):
        super().__init__()
        self.unet = unet

    def forward(self, x, index):
        return self.unet(x, index).sample.view(len(x), -1).view(x.shape)


def stock_network(base):
    return diffusers.UNet2DModel.from_pretrained(base, subfolder="unet")


ROUTES = {
    "ours": lambda base, train: DDPMPaperPipeline.from_pretrained(base).unet,
    "the network alone": lambda base, train: stock_network(base),
    "trained here": lambda base, train: train("first", init_from=base).unet,
    "inside a module": lambda base, train: Around(stock_network(base)),
    "plain, trained here": lambda base, train: train("first", network=Plain(), init_from=base).unet.module,
    "DoRA": lambda base, train: with_lora(stock_network(base), "wrapped", use_dora=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
def test_a_network_keeps_the_schedule_that_it_learned(train, base, route):
    pipe = train(network=ROUTES[route](base, train), eval_every=4)
    assert pipe.process.id == DDPMPaperPipeline.from_pretrained(base).process.id
    assert pipe.record.training["fine_tuned"] and pipe.record.training["settings"]["preset"] == "finetune"
    assert pipe.record.training["settings"]["learning_rate"] == (1e-3 if route == "DoRA" else 1e-4)


def test_a_schedule_that_cannot_be_found_is_asked_for(train, base):
    loaded = stock_network(base)
    fresh = diffusers.UNet2DModel.from_config(loaded.config)
    with pytest.raises(UserError, match="init_from"):
        train(network=fresh)
    assert not train(network=fresh, prediction_type="epsilon").record.training["fine_tuned"]
    shutil.rmtree(base)
    with pytest.raises(UserError, match="init_from"):
        train("other", network=loaded)


def test_a_fit_to_a_model_with_adapters_is_saved_with_it(train, base, tmp_path):
    pipe = train(network=with_lora(stock_network(base), "wrapped"))
    variances = pipe.fit_variance(np.zeros((1, 8, 8, 3), np.uint8))
    pipe.save_pretrained(tmp_path / "again")
    assert DDPMPaperPipeline.from_pretrained(tmp_path / "again").fits.variances == variances.tolist()


class Mixin(diffusers.ModelMixin, diffusers.ConfigMixin):
    config_name = "config.json"

    @register_to_config
    def __init__(self, sample_size=8, in_channels=3):
        super().__init__()
        self.plain = Plain()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, index):
        self.calls = self.calls + self.training
        return self.plain(x, index)


def test_a_model_mixin_is_trained_as_any_module_and_a_frozen_norm_stays_frozen(train, tmp_path):
    network = Mixin()
    network.plain.inner[1].requires_grad_(False)
    train(network=network, eval_every=2)
    loaded = DDPMPaperPipeline.from_pretrained(tmp_path / "run", network=Mixin()).unet.module
    assert loaded.calls == 4 and not loaded.plain.inner[1].running_mean.any()


def test_a_loss_that_fails_costs_no_training_and_its_numbers_cannot_change(train, tmp_path):
    calls = iter(range(2))

    def failing(denoiser, batch, gamma):
        return losses.min_snr(denoiser, batch, gamma) + 1 / (1 - next(calls))

    with pytest.raises(ZeroDivisionError):
        train(loss=partial(failing, gamma=1))
    assert (tmp_path / "run" / "checkpoints" / "step-000000001.safetensors").exists()
    with pytest.raises(UserError, match=r"failing\(gamma=1\)"):
        train(loss=partial(failing, gamma=5), resume=True)


def tied():
    network = Plain()
    network.again = network.outer
    return network


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (lambda: {"loss": lambda *given: absolute_error(*given).mean()}, "for each image"),
        (lambda: {"network": stock_unet().requires_grad_(False)}, "requires gradients"),
        (lambda: {"network": small_pipeline()}, "pipe.unet"),
        (lambda: {"network": stock_unet(), "dropout": 0.1}, "no effect"),
        (lambda: {"network": stock_unet(), "conditional": True}, "num_class_embeds=3"),
        (lambda: {"network": stock_unet(num_class_embeds=2)}, "num_class_embeds=3"),
        (lambda: {"network": stock_unet(), "channels": 1}, "3 channel"),
        (lambda: {"network": Plain(), "gradient_checkpointing": True}, "Plain has no"),
        (lambda: {"network": Plain(), "push_to_hub": "org/name"}, "Save it instead"),
        (lambda: {"network": tied()}, "two names"),
        (lambda: {"loss": nn.Linear(1, 1)}, "Freeze"),
        (lambda: {"loss": losses.simple, "variance_type": "learned_range"}, "never train"),
    ],
)
def test_what_cannot_work_is_refused_before_any_training(train, hub, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        train(**settings())
    assert not (tmp_path / "run" / "checkpoints").exists()


def test_config_of_a_run_with_custom_parts_needs_those_parts(cli_error, dataset, tmp_path, caplog):
    parts = {"network": Plain(), "loss": absolute_error}
    ddpm_hf.train(dataset, output_dir=tmp_path / "first", max_steps=1, eval_every=0, **parts)
    assert "changes these defaults: " in caplog.text and "noise_levels=uniform" in caplog.text
    config = tmp_path / "first" / "settings.yaml"
    assert "custom loss and network" in cli_error("train", "--config", config, "--output-dir", tmp_path / "second")
    ddpm_hf.train(config=config, output_dir=tmp_path / "second", **parts)
    assert_same_weights(tmp_path / "first", tmp_path / "second")
