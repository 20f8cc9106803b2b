import errno
import json
import re
import shutil
import signal
import time

import datasets
import diffusers
import numpy as np
import pytest
import torch
import yaml
from helpers import TRAIN, assert_same_weights, first_gradient, random_images, saved_weights, seed, write_images
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ddpm_hf
from ddpm_hf import DDPMPaperPipeline
from ddpm_hf.config.settings import TrainSettings
from ddpm_hf.data import load_training_data
from ddpm_hf.runtime.team import Team
from ddpm_hf.storage import checkpoints
from ddpm_hf.storage.writer import writing
from ddpm_hf.training import loop
from ddpm_hf.training.averaging import ema_decay
from ddpm_hf.training.batches import Batches, batch_indices
from ddpm_hf.training.monitor import Monitor
from ddpm_hf.training.optimizers import orthogonalize
from ddpm_hf.training.trainer import Trainer, learning_rate

QUICK = {"max_steps": 3, "batch_size": 4, "warmup_steps": 2, "eval_every": 0, "log_every": 1}


@pytest.fixture
def train(dataset, tmp_path):
    def run(name="run", **settings):
        ddpm_hf.train(**{"dataset": dataset, "output_dir": tmp_path / name} | QUICK | settings)
        return tmp_path / name

    return run


@pytest.fixture(scope="module")
def baseline(dataset, tmp_path_factory):
    folder = tmp_path_factory.mktemp("baseline")
    ddpm_hf.train(dataset, output_dir=folder, **QUICK)
    return folder


def log(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def steps_saved(folder):
    return [int(path.stem[5:]) for path in checkpoints.list_checkpoints(folder)]


def before_step(monkeypatch, step, action):
    advance = Trainer.advance
    monkeypatch.setattr(Trainer, "advance", lambda self: (self.step + 1 == step and action(self), advance(self))[1])


@pytest.mark.parametrize(
    ("preset", "expected"),
    [("cifar10", (2e-4, 128, "fixed_large", 800_000)), ("celebahq", (2e-5, 64, "fixed_small", 500_000))],
)
def test_the_papers_recipes(preset, expected):
    s = TrainSettings(preset=preset)
    assert (s.learning_rate, s.batch_size, s.variance_type, s.max_steps) == expected
    assert (s.optimizer, s.max_grad_norm, s.flip, s.stratify) == ("adam", 1.0, True, False)
    assert (s.prediction_type, s.noise_levels, s.autoguidance_scale, s.augment) == ("epsilon", "uniform", 1, [])
    assert [learning_rate(s, step) / s.learning_rate for step in (1, 2500, 5000, 10**6)] == pytest.approx(
        [2e-4, 0.5, 1, 1]
    )
    assert (
        ema_decay(s.ema_decay, 10**6) == 0.9999
        and np.prod([ema_decay(s.ema_decay, step) for step in range(1, 50)]) < 1e-9
    )


@given(st.integers(1, 30), st.integers(1, 30))
def test_each_epoch_sees_each_image_once(size, batch_size):
    order = torch.cat([batch_indices(0, step, batch_size, size) for step in range(size)])
    assert (order.view(batch_size, size).sort().values == torch.arange(size)).all()


def test_orthogonalize_is_five_newton_schulz_steps_on_each_singular_value():
    u, _, vh = torch.linalg.svd(torch.randn(1, 32, 96), full_matrices=False)
    values = torch.logspace(0, -6, 32)
    expected = values / values.norm()
    for _ in range(5):
        expected = 3.4445 * expected - 4.775 * expected**3 + 2.0315 * expected**5
    torch.testing.assert_close(orthogonalize([u * values @ vh])[0], u * expected @ vh, atol=1e-3, rtol=0)


def test_orthogonalize_approximates_the_polar_factor_of_each_matrix():
    stacks = [torch.randn(shape) for shape in [(3, 8, 40), (1, 6, 30), (2, 40, 8), (4, 8, 50)]]
    for matrices, found in zip(stacks, orthogonalize(stacks), strict=True):
        u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
        assert torch.linalg.matrix_norm(found - u @ vh, 2).max() < 0.35


@pytest.mark.slow
def test_the_pipeline_holds_the_moving_average(train):
    folder = train(checkpoint_every=1)
    before, after = (load_file(path) for path in checkpoints.list_checkpoints(folder))
    for name, weight in saved_weights(folder).items():
        torch.testing.assert_close(weight, 0.25 * before[f"ema/{name}"] + 0.75 * after[f"network/{name}"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "option",
    [
        {"seed": 1},
        {"batch_size": 5},
        {"optimizer": "adam"},
        {"learning_rate": 1e-3},
        {"warmup_steps": 0},
        {"max_grad_norm": 1e-9},
        {"ema_decay": 0.0},
        {"dropout": 0.3},
        {"flip": True},
        {"augment": "vflip"},
        {"augment": ["turns"]},
        {"decay_after": 1},
        {"weight_decay": 0.5},
        {"noise_levels": "uniform"},
        {"log_snr_mean": 0.0},
        {"log_snr_std": 1.0},
        {"stratify": False},
        {"num_train_timesteps": 200},
        {"beta_schedule": "cosine"},
        {"beta_start": 1e-3},
        {"beta_end": 0.03},
        {"prediction_type": "sample"},
        {"loss": "min_snr"},
        {"precision": "bf16"},
        {"resolution": "8x12"},
    ],
    ids=str,
)
def test_each_option_has_an_effect(train, option):
    reference = {"precision": "fp32"}
    changed, plain = (
        saved_weights(train(name, **s))["conv_out.weight"] for name, s in (("a", reference | option), ("b", reference))
    )
    assert not torch.equal(changed, plain)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("base", "option"), [({"loss": "min_snr"}, {"snr_gamma": 0.01}), ({"conditional": True}, {"label_dropout": 0.9})]
)
def test_each_dependent_option_has_an_effect(train, base, option):
    changed, plain = (
        saved_weights(train(name, **s))["conv_out.weight"] for name, s in (("a", base | option), ("b", base))
    )
    assert not torch.equal(changed, plain)


@pytest.mark.slow
@pytest.mark.parametrize("option", [{"gradient_accumulation_steps": 3}, {"gradient_checkpointing": True}], ids=str)
def test_saving_memory_gives_the_same_gradient(train, model, option):
    same = {"precision": "fp32", "init_from": model, "max_steps": 1, "max_grad_norm": 1e9}
    torch.testing.assert_close(first_gradient(train("a", **same, **option)), first_gradient(train("b", **same)))


def test_the_gradient_is_that_of_the_batchs_mean_loss(train, model, pipe, dataset):
    folder = train(precision="fp32", init_from=model, max_steps=1, max_grad_norm=1e9, gradient_accumulation_steps=3)
    images, settings = (
        load_training_data(TrainSettings(dataset=dataset)).train,
        TrainSettings(config=folder / "settings.yaml"),
    )
    settings = settings.with_config_file().model_copy(update={"gradient_accumulation_steps": 1})
    (batch,) = Batches(images, pipe.process, settings, Team(torch.device("cpu"))).draw(0)
    xt = diffusers.DDPMScheduler.from_config(pipe.scheduler.config).add_noise(batch.x0, batch.noise, batch.t - 1)
    torch.nn.functional.mse_loss(pipe.unet(xt, batch.t - 1).sample, batch.noise).backward()
    expected = {name: weight.grad for name, weight in pipe.unet.named_parameters()}
    torch.testing.assert_close(first_gradient(folder), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"variance_type": "learned_range"}, "never train"),
        ({"loss": "hybrid"}, "trains a variance"),
        ({"snr_gamma": 2}, "no effect"),
        ({"num_train_timesteps": 200, "beta_start": 1e-4, "beta_end": 0.02}, "36%"),
        ({"num_train_timesteps": 20}, "between 0 and 1"),
        ({"resolution": 10}, "8x8 or 12x12"),
        ({"gradient_accumulation_steps": 5}, "at least 5"),
        ({"report_to": "nonesuch"}, "not installed"),
        ({"preset": "finetune"}, "init_from"),
        ({"augment": "turns", "resolution": "8x12"}, "square"),
        ({"augment": "rotate"}, "'hflip', 'vflip' or 'turns'"),
        ({"patience": 2}, "eval_every above 0"),
        ({"noise_levels": "uniform", "log_snr_std": 2}, "no effect"),
    ],
)
def test_what_is_meaningless_is_refused(train, settings, message):
    with pytest.raises(ValueError, match=message):
        train(**settings)


@pytest.mark.slow
def test_a_grey_rectangular_dataset_from_python(tmp_path):
    images = datasets.Dataset.from_dict({"scan": [Image.fromarray(image) for image in random_images(6, (8, 12))]})
    state = torch.get_rng_state()
    pipe = ddpm_hf.train(images, output_dir=tmp_path, num_train_timesteps=50, **QUICK)
    assert torch.equal(torch.get_rng_state(), state)
    image = pipe().images[0]
    assert (image.mode, image.size, pipe.scheduler.config.beta_end) == ("L", (12, 8), pytest.approx(0.4))


@pytest.mark.slow
def test_logs_previews_and_tensorboard(train):
    folder = train(eval_every=2, report_to="tensorboard", conditional=True, prediction_type="epsilon")
    scored = [entry for entry in log(folder) if "held_out_loss" in entry]
    assert [entry["step"] for entry in scored] == [2, 3]
    assert 1 > scored[0]["held_out_loss"] > scored[1]["held_out_loss"] > 0.5 and scored[0]["held_out_bits_per_dim"] > 8
    assert scored[0]["data_mean"] == pytest.approx([127.5] * 3, abs=3) and len(scored[0]["sample_std"]) == 3
    assert len(list(folder.glob("previews/*.png"))) == 2 and (folder / "loss.png").exists()
    events = EventAccumulator(str(folder / "logs")).Reload().Scalars("loss")
    assert [e.value for e in events] == pytest.approx([entry["loss"] for entry in log(folder) if "loss" in entry])
    assert_same_weights(folder, train("unwatched", conditional=True, prediction_type="epsilon"))


@pytest.mark.slow
def test_saved_settings_repeat_the_run(cli, baseline, tmp_path):
    cli("train", "--config", baseline / "settings.yaml", "--output-dir", tmp_path)
    assert_same_weights(tmp_path, baseline)


def test_a_config_file_as_windows_saves_it(tmp_path):
    (tmp_path / "c.yaml").write_text("learning-rate: 1e-3\r\nresolution: 48x80\r\nseed: 1\r\n", "utf-16")
    settings = TrainSettings(config=tmp_path / "c.yaml", seed=2).with_config_file()
    assert (settings.learning_rate, settings.resolution, settings.seed) == (1e-3, "48x80", 2)


@pytest.mark.parametrize(
    "settings", [{"dropout": 0.2, "flip": True, "threads": 2}, {"optimizer": "adam", "conditional": True}], ids=str
)
def test_resuming_is_exact_and_can_extend(train, settings):
    train("parts", max_steps=2, resume=True, **settings)
    parts, whole = train("parts", max_steps=5, resume=True), train("whole", max_steps=5, **settings)
    assert_same_weights(parts, whole)
    assert [entry["loss"] for entry in log(parts)] == [entry["loss"] for entry in log(whole)]


@pytest.mark.slow
def test_running_ahead_of_the_losses_changes_nothing(train, monkeypatch):
    settings = {"max_steps": 7, "checkpoint_every": 3, "keep_checkpoints": 3, "device": "cpu"}
    plain = train("plain", **settings)
    monkeypatch.setitem(loop.UNREAD_STEPS, "cpu", 5)
    ahead = train("ahead", **settings)
    assert_same_weights(ahead, plain)
    assert [entry["loss"] for entry in log(ahead)] == [entry["loss"] for entry in log(plain)]
    assert steps_saved(ahead) == [3, 6, 7]
    before_step(monkeypatch, 4, lambda trainer: trainer.network.conv_in.bias.data.fill_(torch.nan))
    with pytest.raises(FloatingPointError, match=r"at step 4.*step 3 is kept"):
        train("spoiled", **settings)


def test_resuming_keeps_the_precision(train):
    train(max_steps=1, precision="bf16")
    assert yaml.safe_load((train(resume=True, max_steps=2) / "settings.yaml").read_text())["precision"] == "bf16"


def test_a_run_is_never_overwritten_or_spoiled(train, baseline, tmp_path):
    folder = shutil.copytree(baseline, tmp_path / "run")
    write_images(tmp_path / "other", ["a.png"])
    for settings, message in [
        ({}, "resume=True"),
        ({"resume": True, "seed": 3, "batch_size": 2}, "batch_size: 4 before, and 2 now; seed: 0 before"),
        ({"resume": True, "dataset": tmp_path / "other"}, "are not the run's"),
    ]:
        with pytest.raises(ValueError, match=message):
            train(**settings)
    with writing(folder), pytest.raises(ValueError, match="Another job"):
        train(resume=True)
    shutil.rmtree(folder / "checkpoints")
    with pytest.raises(ValueError, match="already holds a model"):
        train(resume=True)
    assert_same_weights(folder, baseline)


@pytest.mark.slow
@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[:-9] + b"x" + data[-8:]])
def test_a_damaged_checkpoint_is_passed_over(train, baseline, caplog, damage):
    older, newer = checkpoints.list_checkpoints(train(checkpoint_every=1))
    newer.write_bytes(damage(newer.read_bytes()))
    assert_same_weights(train(resume=True), baseline)
    assert "damaged" in caplog.text
    for path in (older, newer):
        path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match="Every checkpoint"):
        train(resume=True)


def test_a_checkpoint_from_a_newer_release_is_named(train, baseline, tmp_path):
    (path,) = checkpoints.list_checkpoints(shutil.copytree(baseline, tmp_path / "run"))
    with safe_open(path, "pt") as file:
        assert file.metadata()["format_version"] == "3"
    save_file({"x": torch.zeros(1)}, path, {"format_version": "4"})
    with pytest.raises(ValueError, match="newer ddpm_hf"):
        train(resume=True)


def test_a_pipeline_that_lags_its_checkpoint_is_brought_up(train, baseline, tmp_path):
    shutil.copytree(baseline / "checkpoints", train(max_steps=1) / "checkpoints", dirs_exist_ok=True)
    assert_same_weights(train(resume=True), baseline)


def test_a_run_inside_its_dataset_resumes(train, tmp_path):
    write_images(tmp_path, ["a.png", "b.png"])
    train(dataset=tmp_path, max_steps=1)
    assert steps_saved(train(dataset=tmp_path, resume=True)) == [1, 3]


def test_a_failed_preview_costs_no_training(train, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "previews").touch()
    with pytest.raises(OSError, match="step 2 is kept"):
        train(eval_every=2)


def test_numbered_classes_answer_to_their_numbers(train, tmp_path):
    write_images(tmp_path / "data", ["1/a.png", "2/a.png", "10/a.png"])
    pipe = DDPMPaperPipeline.from_pretrained(train(dataset=tmp_path / "data", conditional=True))
    assert pipe.class_names == ["1", "2", "10"]
    assert pipe.classes.encode([1, "2", 10], 3).inputs["class_labels"].tolist() == [0, 1, 2]


def test_a_preset_flag_brings_its_recipe_and_size(baseline, tmp_path):
    assert TrainSettings(config=baseline / "settings.yaml", preset="lsun").with_config_file().learning_rate == 2e-5
    write_images(tmp_path, ["a.png"], (300, 300))
    assert load_training_data(TrainSettings(dataset=tmp_path, preset="celebahq")).train.shape == (1, 256, 256)


def fill_disk(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.slow
@pytest.mark.parametrize("failure", ["disk", "memory", "nan"])
def test_a_failure_keeps_the_last_good_state(train, baseline, tmp_path, monkeypatch, failure):
    good = train("good", max_steps=2)
    with monkeypatch.context() as patch:
        action, error, message = {
            "disk": (lambda _: patch.setattr(diffusers.ModelMixin, "save_pretrained", fill_disk), OSError, "No space"),
            "memory": (lambda _: torch.empty(2**60, dtype=torch.uint8), MemoryError, "Out of memory"),
            "nan": (
                lambda trainer: trainer.network.conv_in.bias.data.fill_(torch.nan),
                FloatingPointError,
                "not finite",
            ),
        }[failure]
        before_step(patch, 3, action)
        with pytest.raises(error, match=f"{message}.*step 2 is kept"):
            train(checkpoint_every=1, keep_checkpoints=1)
    assert steps_saved(tmp_path / "run") == [2]
    assert_same_weights(tmp_path / "run", good)
    assert_same_weights(train(resume=True), baseline)


@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_and_exits(train, tmp_path, monkeypatch, number, error):
    handler = signal.getsignal(number)
    before_step(monkeypatch, 2, lambda _: signal.raise_signal(number))
    with pytest.raises(error):
        train()
    assert steps_saved(tmp_path / "run") == [2] and signal.getsignal(number) == handler


def test_a_second_ctrl_c_stops_at_once(train, tmp_path, monkeypatch):
    before_step(monkeypatch, 2, lambda _: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        train(checkpoint_every=1)
    assert steps_saved(tmp_path / "run") == [1]


def test_a_signal_does_not_wait_for_the_unread_steps(train, tmp_path, monkeypatch):
    monkeypatch.setitem(loop.UNREAD_STEPS, "cpu", 10)
    before_step(monkeypatch, 2, lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        train(max_steps=20)
    assert steps_saved(tmp_path / "run") == [2]


@pytest.mark.slow
def test_a_time_limit_holds_the_preview_and_the_scores_too(train, monkeypatch, caplog):
    """On a clock that a step moves by 10 seconds, and an evaluation by 100."""
    now, evaluate, advance = [0.0], Monitor.evaluate, Trainer.advance

    def taking(seconds, method):
        return lambda *arguments: (now.append(now[-1] + seconds), method(*arguments))[1]

    monkeypatch.setattr(time, "monotonic", lambda: now[-1])
    monkeypatch.setattr(Trainer, "advance", taking(10, advance))
    monkeypatch.setattr(Monitor, "evaluate", taking(100, evaluate))
    folder = train(max_minutes=10, max_steps=10_000, batch_size=64, eval_every=15)
    step = steps_saved(folder)[-1]
    assert 400 < now[-1] <= 600 and (folder / "previews" / f"step-{step:09d}.png").exists()
    assert log(folder)[-1]["step"] == step and "held_out_bits_per_dim" in log(folder)[-1]
    assert "step 1/10000" in caplog.text and re.search(r"09:4\d left of the time limit", caplog.text)


@pytest.mark.slow
def test_a_run_of_small_batches_uses_its_time(train, monkeypatch, tmp_path):
    """On a clock that each call of the network moves by ten seconds, however few images it is given."""
    np.save(tmp_path / "many.npy", random_images(1100))
    now, forward = [0.0], diffusers.UNet2DModel.forward
    monkeypatch.setattr(time, "monotonic", lambda: now[-1])
    monkeypatch.setattr(diffusers.UNet2DModel, "forward", lambda *given: (now.append(now[-1] + 10), forward(*given))[1])
    folder = train(max_minutes=30, max_steps=10_000, batch_size=1, eval_every=10_000, dataset=tmp_path / "many.npy")
    assert steps_saved(folder)[-1] > 80 and now[-1] <= 1800


@pytest.mark.slow
def test_a_search_for_copies_does_not_crowd_the_training_out(train, monkeypatch, caplog):
    """On a clock that the network moves by a second for each image. The search would take 21 minutes."""
    now, forward = [0.0], diffusers.UNet2DModel.forward

    def timed(network, x, *rest):
        now[0] += len(x)
        return forward(network, x, *rest)

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(diffusers.UNet2DModel, "forward", timed)
    folder = train(max_minutes=25, max_steps=10_000, batch_size=16, eval_every=10_000, autoguidance_scale=1)
    assert steps_saved(folder)[-1] > 20 and now[0] <= 1500
    assert "may copy its training images" in caplog.text


@pytest.mark.slow
def test_a_run_that_has_its_steps_says_so(train, caplog):
    train()
    train(resume=True, max_steps=2)
    assert "already at step 3" in caplog.text


@pytest.mark.slow
def test_time_limits_and_timed_checkpoints(train, monkeypatch):
    assert steps_saved(train("limited", max_minutes=1e-6)) == [1]
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    assert steps_saved(train(keep_checkpoints=3)) == [1, 2, 3]


def test_fine_tuning_starts_from_the_model_and_keeps_its_schedule(train, pipe, tmp_path):
    pipe.fit_variance(random_images(1))
    pipe.save_pretrained(tmp_path / "base")
    write_images(tmp_path / "data", ["a/1.png", "b/2.png"], (20, 30))
    options = {"init_from": tmp_path / "base", "dataset": tmp_path / "data", "learning_rate": 1e-9, "conditional": True}
    tuned = DDPMPaperPipeline.from_pretrained(train(**options))
    assert torch.equal(tuned.process.betas, pipe.process.betas) and "_fitted_variance" not in tuned.scheduler.config
    found = tuned(1, seed(), 3, "pt", class_labels="b").images
    torch.testing.assert_close(found, pipe(1, seed(), 3, "pt").images, atol=1e-3, rtol=0)
    with pytest.raises(ValueError, match="fixes num_train_timesteps at 40"):
        train("other", num_train_timesteps=1000, **options)
    shutil.rmtree(tmp_path / "base")
    assert steps_saved(train(resume=True, max_steps=4, **options)) == [3, 4]


@pytest.mark.slow
def test_fine_tuning_the_papers_checkpoint_has_its_dropout(train):
    folder = train(init_from="google/ddpm-cifar10-32", max_steps=1, batch_size=1)
    assert json.loads((folder / "unet" / "config.json").read_text())["dropout"] == 0.1


def test_a_script_that_imports_a_notebooks_kernel_still_gets_lines_of_progress(train, caplog):
    import ipykernel  # noqa: F401

    train()
    assert "step 1/" in caplog.text


@pytest.mark.slow
def test_tensorboard_discards_steps_logged_after_the_last_checkpoint(cli, dataset, tmp_path):
    command = [*TRAIN, "--dataset", dataset, "--output-dir", tmp_path, "--report-to", "tensorboard", "--resume"]
    cli(*command, "--log-every", 1, "--checkpoint-every", 2, "--max-steps", 4)
    (tmp_path / "checkpoints" / "step-000000004.safetensors").unlink()
    cli(*command, "--max-steps", 5)
    events = EventAccumulator(str(tmp_path / "logs")).Reload().Scalars("loss")
    assert [event.step for event in events] == [1, 2, 3, 4, 5]
