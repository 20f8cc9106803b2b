"""The best weights, stopping a run that gets worse, and checkpoints as models."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_same_weights, contents, quiet, random_images, saved_weights
from safetensors.torch import load_file

import ddpm_hf
from ddpm_hf import DDPMPaperPipeline, UserError
from ddpm_hf.runtime.seeds import image_generators
from ddpm_hf.storage.checkpoints import list_checkpoints
from ddpm_hf.storage.record import Verdict
from ddpm_hf.training import ending
from ddpm_hf.training.trainer import Trainer

pytestmark = pytest.mark.slow

# By step. The rise at 3 is too short to stop a run. 5 is near enough to the lowest to be best, and 6 is not.
SCORES = [None, 9, 8, 8.5, 7, 7.04, 7.06, 7.1, 7.2, 7.1, 7.3, 7.4, 7.5, 6]


@pytest.fixture
def train(dataset, model, tmp_path, monkeypatch):
    """Fine-tunes a small network, whose held-out score at each step is scripted."""

    def bits_per_dim(pipe, *_, **__):
        return SimpleNamespace(mean=SCORES[pipe.record.training["steps"]])

    monkeypatch.setattr(DDPMPaperPipeline, "bits_per_dim", bits_per_dim)
    monkeypatch.setattr(ending, "FEW_IMAGES", 0)
    monkeypatch.setattr("ddpm_hf.training.monitor.PREVIEW_STEPS", 1)
    monkeypatch.setattr("ddpm_hf.training.monitor.LOSS_IMAGES", 2)

    def run(name="run", **settings):
        common = {"init_from": model, "batch_size": 2, "eval_every": 1, "output_dir": tmp_path / name}
        return ddpm_hf.train(**{"dataset": dataset} | common | settings)

    return run


def step_of(folder):
    return DDPMPaperPipeline.from_pretrained(folder).record.training["steps"]


def test_a_run_that_keeps_getting_worse_stops_and_leaves_its_best(train, tmp_path, caplog):
    pipe = train()
    run = tmp_path / "run"
    assert list_checkpoints(run)[-1].name == "step-000000009.safetensors"
    assert "stopped early" in caplog.text and "7.04 at step 5, and has risen to 7.10" in caplog.text
    train("five", max_steps=5)
    for folder in (run, run / "best"):
        assert_same_weights(folder, tmp_path / "five")
        assert step_of(folder) == 5
    assert torch.equal(pipe.unet.conv_out.weight, saved_weights(run)["conv_out.weight"])


def test_a_stopped_run_stays_stopped_until_it_is_given_steps(train, cli, tmp_path):
    train()
    run = tmp_path / "run"
    cli("fit-variance", run)
    before = contents(run)
    assert train(resume=True).record.training["steps"] == 5
    assert {name for name, content in contents(run).items() if before.get(name) != content} <= {".ddpm_hf/written"}
    train(resume=True, max_steps=12)
    train("whole", max_steps=12)
    assert_same_weights(run, tmp_path / "whole")
    assert (step_of(run), step_of(run / "best")) == (12, 5)
    train(resume=True, max_steps=13)
    assert step_of(run / "best") == 13


@pytest.mark.parametrize("stop", [5, 8])
def test_an_interrupted_run_stops_where_a_whole_one_does(train, tmp_path, stop):
    train(callback=lambda pipe, step, loss: step == stop)
    assert step_of(tmp_path / "run") == 5
    train(resume=True)
    assert list_checkpoints(tmp_path / "run")[-1].name == "step-000000009.safetensors"
    assert step_of(tmp_path / "run") == 5


def test_the_extra_scores_of_interruptions_do_not_stop_a_run(train, tmp_path):
    train("whole", eval_every=2, patience=2, max_steps=12)
    for stop in (5, 7, 9, None):
        train(eval_every=2, patience=2, max_steps=12, resume=True, callback=lambda _, step, __, stop=stop: step == stop)
    assert list_checkpoints(tmp_path / "run")[-1].name == list_checkpoints(tmp_path / "whole")[-1].name
    assert_same_weights(tmp_path / "run", tmp_path / "whole")


def test_an_old_score_does_not_judge_later_weights(train, tmp_path):
    train(callback=lambda pipe, step, loss: step == 7)
    train(resume=True, eval_every=0, callback=lambda pipe, step, loss: step == 9)
    assert step_of(tmp_path / "run") == 9


def test_the_best_weights_outlast_a_run_that_diverges(train, tmp_path, monkeypatch):
    advance = Trainer.advance
    monkeypatch.setattr(Trainer, "advance", lambda self: advance(self) * (torch.nan if self.step == 7 else 1))
    with pytest.raises(FloatingPointError):
        train()
    assert step_of(tmp_path / "run" / "best") == 5
    with pytest.raises(UserError, match="holds the best weights"):
        train()


@pytest.mark.parametrize("judged", ["", "best", "checkpoints/step-000000008.safetensors"])
def test_copies_that_were_found_stay_found_in_the_whole_run(train, tmp_path, judged):
    train(callback=lambda pipe, step, loss: step == 8)
    run = tmp_path / "run"
    findings = DDPMPaperPipeline.from_pretrained(run / judged).record
    findings.verdict = Verdict(memorised=True, flagged=9, samples=9, method="planted", full=True)
    DDPMPaperPipeline.keep_findings(run / judged, findings)
    assert DDPMPaperPipeline.from_pretrained(run / judged).record.memorised
    if "checkpoints" not in judged:
        train(resume=True)
        assert all(DDPMPaperPipeline.from_pretrained(folder).record.memorised for folder in (run, run / "best"))


def test_given_steps_are_all_taken_and_the_run_says_where_its_best_is(train, tmp_path, caplog):
    train(max_steps=12)
    assert step_of(tmp_path / "run") == 12 and f"are in {tmp_path / 'run' / 'best'}" in caplog.text


def test_a_run_that_stopped_itself_is_published(train, hub, tmp_path):
    train(push_to_hub="org/model")
    weights = "unet/diffusion_pytorch_model.safetensors"
    assert hub.files("org/model")[weights] == (tmp_path / "run" / "best" / weights).read_bytes()


def test_the_users_own_best_folder_is_safe(train, pipe, tmp_path):
    pipe.save_pretrained(tmp_path / "run" / "best")
    with pytest.raises(UserError, match="did not write"):
        train()
    train(max_steps=1, keep_best=False)
    assert torch.equal(saved_weights(tmp_path / "run" / "best")["conv_out.weight"], pipe.unet.conv_out.weight)


def test_a_run_that_was_copied_without_its_hidden_folder_goes_on(train, tmp_path):
    train(max_steps=2)
    shutil.rmtree(tmp_path / "run" / ".ddpm_hf")
    train(resume=True, max_steps=5)
    assert step_of(tmp_path / "run" / "best") == 5


def test_a_checkpoint_serves_as_a_model(cli, cli_error, model, dataset, extractor, tmp_path):
    quick = {"init_from": model, "batch_size": 2, "eval_every": 0, "checkpoint_every": 1}
    ddpm_hf.train(dataset, output_dir=tmp_path / "run", max_steps=2, **quick)
    first = quiet(ddpm_hf.train(dataset, output_dir=tmp_path / "first", max_steps=1, precision="auto", **quick))
    path = list_checkpoints(tmp_path / "run")[0]
    loaded = DDPMPaperPipeline.from_pretrained(path)
    assert loaded.record.model == first.record.model
    assert torch.equal(loaded.unet.conv_out.weight, load_file(path)["ema/conv_out.weight"])
    cli("sample", path, "--steps", 2, "--num-images", 1, "--output-dir", tmp_path / "samples")
    assert "held-out" in cli("likelihood", shutil.copy(path, tmp_path / "kept.safetensors"))
    assert "KID" in cli("evaluate", path, "--num-images", 11, "--steps", 2, "--extractor", extractor)
    ddpm_hf.train(dataset, output_dir=tmp_path / "tuned", max_steps=1, **quick | {"init_from": path})
    weights = tmp_path / "run" / "unet" / "diffusion_pytorch_model.safetensors"
    for other in (weights, tmp_path / "none.safetensors"):
        assert "not a whole checkpoint" in cli_error("sample", other, "--output-dir", tmp_path / "none")


@pytest.mark.parametrize("is_turned", [False, True])
def test_a_run_on_few_images_finds_its_copies_at_the_end(cli_error, hub, model, tmp_path, caplog, is_turned):
    drawn = np.stack(quiet(DDPMPaperPipeline.from_pretrained(model))(None, image_generators(0, range(8)), 20).images)
    np.save(tmp_path / "data.npy", np.concatenate([np.rot90(drawn, is_turned, (1, 2)), random_images(30)]))
    still = {"init_from": model, "max_steps": 1, "learning_rate": 1e-12, "precision": "fp32"}
    ddpm_hf.train(tmp_path / "data.npy", output_dir=tmp_path / "run", augment=["turns"] * is_turned, **still)
    assert "copies its training images: 8 of 64" in caplog.text
    assert json.loads((tmp_path / "run" / "record.json").read_text())["verdict"]["memorised"]
    checkpoint = list_checkpoints(tmp_path / "run")[0]
    assert "--allow-memorised" in cli_error("push", checkpoint, "org/model", "--public")


def test_a_model_that_is_fine_tuned_from_one_that_memorised_is_not_cleared(model, dataset, tmp_path):
    drawn = np.stack(quiet(DDPMPaperPipeline.from_pretrained(model))(None, image_generators(0, range(8)), 20).images)
    np.save(tmp_path / "data.npy", drawn)
    still = {"max_steps": 1, "learning_rate": 1e-12, "precision": "fp32"}
    ddpm_hf.train(tmp_path / "data.npy", output_dir=tmp_path / "base", init_from=model, **still)
    ddpm_hf.train(dataset, output_dir=tmp_path / "tuned", init_from=tmp_path / "base", **still)
    assert DDPMPaperPipeline.from_pretrained(tmp_path / "tuned").record.memorised
