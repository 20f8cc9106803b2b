"""Nothing private is published unchecked."""

import io
import json
import shutil
import sys

import datasets
import numpy as np
import pytest
import torch
from accelerate.utils import LoggerType
from helpers import TRAIN, quiet, random_images, write_images
from peft import LoraConfig, get_peft_model
from PIL import Image

import ddpm_hf
from ddpm_hf import DDPMPaperPipeline
from ddpm_hf.runtime.seeds import image_generators


def card(hub, repo="org/model"):
    return hub.files(repo)["README.md"].decode()


def tiles(hub):
    grid = np.asarray(Image.open(io.BytesIO(hub.files("org/model")["samples.png"])), int)
    return np.stack([grid[y : y + 8, x : x + 8] for y in range(2, len(grid) - 2, 10) for x in range(2, 80, 10)])


def samples(model, indices):
    pipe = quiet(DDPMPaperPipeline.from_pretrained(model))
    return np.stack(pipe(generator=image_generators(0, indices), num_inference_steps=20).images)


@pytest.fixture
def run_on(cli, model, tmp_path):
    """A run on the given images whose weights, and so whose samples, are those of `model`."""

    def train(images, *flags):
        np.save(tmp_path / "data.npy", images)
        options = ["--init-from", model, "--learning-rate", 1e-12, "--max-steps", 1, "--eval-every", 0, *flags]
        cli("train", "--dataset", tmp_path / "data.npy", "--output-dir", tmp_path / "run", *options)
        return tmp_path / "run"

    return train


@pytest.fixture
def memorised(run_on, model):
    """Its samples 0, 2, 4, 6 and 8 are training images."""
    return run_on(np.concatenate([samples(model, range(0, 10, 2)), random_images(60)]))


@pytest.fixture
def evaluate(cli, extractor):
    return lambda *arguments: json.loads(cli("evaluate", *arguments, "--extractor", extractor, "--json"))


def test_a_memorised_model_goes_public_only_when_allowed(cli, cli_error, hub, memorised):
    assert "--allow-memorised" in cli_error("push", memorised, "org/model", "--public")
    assert "memorised" in cli_error("push", memorised, "org/model", "--public", "--allow-unchecked")
    assert not hub.repos
    cli("push", memorised, "org/model", "--public", "--allow-memorised")
    assert "This model has memorised its training images" in card(hub)
    assert "samples.png" not in hub.files("org/model")


@pytest.mark.slow
def test_a_repository_that_is_already_public_counts(hub, memorised):
    hub.create("org/model", private=False)
    with pytest.raises(ValueError, match="add allow_memorised=True"):
        DDPMPaperPipeline.from_pretrained(memorised).push_to_hub("org/model")
    assert not hub.files("org/model")


@pytest.mark.slow
def test_training_does_not_publish_a_memorised_model(hub, run_on, model):
    with pytest.raises(SystemExit):
        run_on(np.concatenate([samples(model, [0]), random_images(30)]), "--push-to-hub", "org/model", "--public")
    assert not hub.files("org/model")


@pytest.mark.slow
def test_the_verdict_outlasts_the_data_and_goes_with_the_weights(cli, cli_error, hub, memorised, tmp_path):
    cli("push", memorised, "org/model")
    assert "has memorised" in card(hub)
    (tmp_path / "data.npy").unlink()
    for name, content in hub.files("org/model").items():
        (tmp_path / "downloaded" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "downloaded" / name).write_bytes(content)
    for copy in (memorised, tmp_path / "downloaded"):
        assert "--allow-memorised" in cli_error("push", copy, "org/other", "--public")


@pytest.mark.slow
def test_deleting_the_flagged_samples_clears_nothing(cli, evaluate, hub, memorised, tmp_path):
    cli("sample", memorised, "--num-images", 30, "--output-dir", tmp_path / "s")
    for index in range(0, 10, 2):
        (tmp_path / "s" / f"{index:06d}.png").unlink()
    assert evaluate(tmp_path / "s", "--dataset", tmp_path / "data.npy")["memorised"] is None
    cli("push", memorised, "org/model")
    assert "samples.png" not in hub.files("org/model") and "KID" not in card(hub)


@pytest.mark.slow
def test_a_later_pass_does_not_undo_a_finding(cli_error, evaluate, hub, memorised, dataset):
    assert evaluate(memorised, "--num-images", 12)["memorised"]
    assert "verdict stands" in "".join(evaluate(memorised, "--num-images", 20, "--seed", 1)["notes"])
    other = evaluate(memorised, "--num-images", 12, "--dataset", dataset)
    assert other["memorised"] is None and "not the model's training data" in other["methods"]["kid"]
    assert "memorised" in cli_error("push", memorised, "org/model", "--public")


@pytest.mark.slow
def test_the_grid_holds_the_samples_that_passed(cli, hub, run_on, model):
    drawn = samples(model, range(20))
    rough_copy = (0.55 * drawn[1:2] + 0.45 * random_images(1, number=5)).astype(np.uint8)
    cli("push", run_on(np.concatenate([rough_copy, random_images(60)])), "org/model", "--precision", "fp32")
    shown = np.abs(tiles(hub)[:, None] - drawn).mean((2, 3, 4))
    assert shown.min(1).max() < 1 and shown.argmin(1)[0] == 0 and 1 not in shown.argmin(1)
    assert "Each was compared with the 61 training images" in card(hub) and "no sign of that" in card(hub)


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["gone", "changed", "other", "few", "no record"])
def test_without_a_check_there_is_no_grid(cli, cli_error, hub, run_on, model, dataset, tmp_path, caplog, trouble):
    run = run_on(random_images(5 if trouble == "few" else 30))
    if trouble == "gone":
        (tmp_path / "data.npy").unlink()
    if trouble == "changed":
        np.save(tmp_path / "data.npy", random_images(29))
    other = ["--dataset", dataset] if trouble == "other" else []
    command = ["push", model if trouble == "no record" else run, "org/model", "--public", *other]
    assert "--allow-unchecked" in cli_error(*command) and not hub.repos
    cli(*command, "--allow-unchecked")
    assert "samples.png" not in hub.files("org/model") and "shows no samples, because" in caplog.text
    assert "No samples are shown" in card(hub) and "was not checked" in card(hub)
    assert str(tmp_path) not in card(hub)


@pytest.mark.slow
def test_a_grid_that_can_no_longer_be_vouched_for_is_deleted(cli, hub, run, tmp_path):
    cli("push", run, "org/model")
    assert "samples.png" in hub.files("org/model")
    shutil.move(tmp_path / "data", tmp_path / "moved")
    cli("push", run, "org/model")
    assert "samples.png" not in hub.files("org/model")
    cli("push", run, "org/model", "--dataset", tmp_path / "moved")
    assert "samples.png" in hub.files("org/model")


@pytest.mark.slow
def test_data_given_in_python_is_checked_too(hub, tmp_path):
    images = datasets.Dataset.from_dict({"image": [Image.fromarray(image) for image in random_images(30)]})
    ddpm_hf.train(images, output_dir=tmp_path, max_steps=1, eval_every=0).push_to_hub("org/model")
    assert "Each was compared with the 30 training images" in card(hub)
    DDPMPaperPipeline.from_pretrained(tmp_path).push_to_hub("org/other", dataset=images)
    assert "samples.png" in hub.files("org/other")


@pytest.mark.slow
def test_a_tracker_gets_no_paths_and_one_run_in_a_named_project(cli, tmp_path, monkeypatch):
    calls = []

    class Wandb:
        def __getattr__(self, name):
            return self if name == "config" else lambda *args, **kwargs: (calls.append((name, args, kwargs)), self)[1]

    monkeypatch.setitem(sys.modules, "wandb", Wandb())
    monkeypatch.setattr("accelerate.tracking._available_trackers", [LoggerType.WANDB])
    write_images(tmp_path / "patients", ["a.png", "b.png"])
    write_images(tmp_path / "inputs", ["a.png", "b.png"])
    for steps in (1, 2):
        options = ["--dataset", tmp_path / "patients", "--output-dir", tmp_path / "first", "--resume"]
        options += ["--input-dataset", tmp_path / "inputs"]
        cli(*TRAIN, *options, "--report-to", "wandb", "--max-steps", steps)
    first, second = (kwargs for name, _, kwargs in calls if name == "init")
    assert first == second == first | {"project": "ddpm_hf", "name": "first", "resume": "allow"} and first["id"]
    assert "learning_rate" in repr(calls) and str(tmp_path) not in repr(calls)


@pytest.mark.slow
def test_adding_a_picture_does_not_switch_the_check_off(cli_error, evaluate, hub, memorised, tmp_path):
    np.save(tmp_path / "data.npy", np.concatenate([np.load(tmp_path / "data.npy"), random_images(1, number=9)]))
    copy = shutil.copytree(memorised, tmp_path / "copy")
    assert "--allow-memorised" in cli_error("push", memorised, "org/model", "--public")
    assert evaluate(copy, "--dataset", tmp_path / "data.npy", "--num-images", 12)["memorised"]


@pytest.mark.slow
@pytest.mark.parametrize("route", ["loaded earlier", "saved over", "rounded", "adapted", "trained on"])
def test_a_finding_is_not_lost_on_the_way(cli, evaluate, hub, memorised, tmp_path, route):
    pipe = DDPMPaperPipeline.from_pretrained(memorised)
    assert evaluate(memorised, "--num-images", 12)["memorised"]
    if route == "saved over":
        pipe.save_pretrained(memorised)
    if route == "trained on":
        cli("train", "--output-dir", memorised, "--resume", "--max-steps", 2)
    if route != "loaded earlier":
        pipe = DDPMPaperPipeline.from_pretrained(memorised, dtype=torch.bfloat16 if route == "rounded" else None)
    if route == "adapted":
        pipe.unet = get_peft_model(pipe.unet, LoraConfig(target_modules=["to_q"]))
    (tmp_path / "data.npy").unlink()
    with pytest.raises(ValueError, match="memorised"):
        pipe.push_to_hub("org/model", private=False)


@pytest.mark.slow
def test_a_push_from_python_records_its_finding(hub, memorised):
    DDPMPaperPipeline.from_pretrained(memorised).push_to_hub("org/model")
    assert DDPMPaperPipeline.from_pretrained(memorised).record.memorised


def test_samples_know_their_data_once_the_run_is_gone(cli, evaluate, memorised, dataset, tmp_path):
    cli("sample", memorised, "--num-images", 12, "--output-dir", tmp_path / "s")
    shutil.rmtree(memorised)
    assert evaluate(tmp_path / "s")["memorised"] and evaluate(tmp_path / "s", "--dataset", dataset)["memorised"] is None
