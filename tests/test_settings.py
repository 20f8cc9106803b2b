"""Every setting means what was typed, and has its effect or is refused."""

import pytest
import torch
import yaml
from helpers import TRAIN, random_images, seed, small_pipeline, stock_unet
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ddpm_hf import DDPMPaperPipeline, DDPMPaperScheduler, evaluate
from ddpm_hf.config.settings import TrainSettings
from ddpm_hf.losses import sample_losses


def from_yaml(folder, text):
    (folder / "c.yaml").write_text(text)
    return TrainSettings(config=folder / "c.yaml").with_config_file()


@pytest.mark.parametrize("text", ["1.10", "001", "2024_01", "2024-01-05", "no", "1e3", "12:30", "0x1F"])
def test_a_name_in_a_config_file_is_what_was_typed(tmp_path, text):
    found = from_yaml(tmp_path, f"output_dir: {text}\ndataset: {text}\n")
    assert found.output_dir == found.dataset == text


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 10**6), st.integers(0, 3))
def test_a_number_in_a_config_file_is_decimal(tmp_path, number, zeros):
    assert from_yaml(tmp_path, f"seed: {'0' * zeros}{number}").seed == number


def test_other_values_in_a_config_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    found = from_yaml(tmp_path, "output_dir: ~/runs\nflip: yes\nresolution: [8, 16]\ndropout: null\nmax_steps: 10_000")
    assert (found.output_dir, found.flip, found.resolution) == (f"{tmp_path}/runs", True, "8x16")
    assert (found.dropout, found.max_steps) == (None, 10_000)


@pytest.mark.parametrize(("text", "message"), [("dataset:", "line 1: dataset is empty"), ("seed: 1\nseed: 2", "twice")])
def test_an_unclear_config_file_is_refused(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        from_yaml(tmp_path, text)


@pytest.mark.parametrize(
    "arguments",
    [
        ["likelihood", "MODEL", "--exact", "--evaluations", 4],
        ["likelihood", "MODEL", "--label-column", "labels"],
        ["evaluate", "DATA", "--steps", 4],
        ["evaluate", "DATA", "--precision", "int8"],
        ["evaluate", "MODEL", "--resolution", 16],
        ["evaluate", "MODEL", "--compile", "graphs"],
        ["figure", "bound", "--model", "MODEL", "--precision", "int8"],
        ["figure", "progressive", "--model", "MODEL"],
    ],
    ids=lambda arguments: " ".join(map(str, arguments)),
)
def test_a_flag_that_would_do_nothing_is_refused(
    cli_error, model, dataset, extractor, tmp_path, monkeypatch, arguments
):
    monkeypatch.chdir(tmp_path)
    quick = ["--extractor", extractor, "--num-images", 11] if arguments[0] == "evaluate" else []
    typed = [{"MODEL": model, "DATA": dataset}.get(word, word) for word in arguments]
    message = cli_error(*typed, "--dataset", dataset, *quick)
    assert "Leave" in message or "without them" in message


def test_evaluate_gives_a_pipeline_the_precision_that_is_asked_for(dataset, extractor):
    pipe = small_pipeline(stock_unet(block_out_channels=(8, 64)))
    before, options = pipe(1, seed(), 2, "pt").images, {"num_images": 11, "steps": 2, "extractor": extractor}
    coarse, plain = (evaluate(pipe, dataset, **options, **more).report for more in ({"precision": "int8"}, {}))
    assert (coarse["network_precision"], plain["network_precision"]) == ("int8", "fp32")
    assert coarse["kid"] != plain["kid"] and torch.equal(pipe(1, seed(), 2, "pt").images, before)


@pytest.mark.parametrize(
    ("variable", "value", "setting", "expected"),
    [("MIXED_PRECISION", "bf16", "precision", "bf16"), ("GRADIENT_ACCUMULATION_STEPS", "2", None, 2)],
)
def test_the_launchers_config_fills_in(cli, dataset, tmp_path, monkeypatch, variable, value, setting, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    monkeypatch.setenv(f"ACCELERATE_{variable}", value)
    cli(*TRAIN, "--dataset", dataset, "--output-dir", tmp_path)
    assert yaml.safe_load((tmp_path / "settings.yaml").read_text())[setting or variable.lower()] == expected


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("USE_DEEPSPEED", "true", "DeepSpeed is not supported"),
        ("USE_FSDP", "true", "FSDP is not supported"),
        ("MIXED_PRECISION", "fp8", "--mixed_precision no or bf16 or fp16"),
        ("DYNAMO_BACKEND", "TVM", "--dynamo_backend no or inductor"),
    ],
)
def test_a_launch_that_cannot_be_met_is_refused(cli_error, dataset, tmp_path, monkeypatch, variable, value, message):
    monkeypatch.setenv(f"ACCELERATE_{variable}", value)
    assert message in cli_error(*TRAIN, "--dataset", dataset, "--output-dir", tmp_path)


def test_an_unknown_loss_is_refused():
    x = torch.zeros(1, 2)
    with pytest.raises(ValueError, match="huber"):
        sample_losses(small_pipeline().denoiser(), x, "huber")


def test_fractional_timesteps_are_refused(pipe):
    x, scheduler = torch.ones(2, 3), pipe.scheduler
    assert torch.equal(
        scheduler.add_noise(x, x, torch.tensor([3.0, 9.0])), scheduler.add_noise(x, x, torch.tensor([3, 9]))
    )
    for mistake in (
        lambda: scheduler.add_noise(x, x, torch.tensor([0.2, 0.9])),
        lambda: scheduler.step(x, 3.5, x),
        lambda: pipe(timesteps=[20.5, 3]),
        lambda: pipe(num_inference_steps=2.5),
        lambda: pipe.forward_process(random_images(1)[0], [0.5]),
    ):
        with pytest.raises(ValueError, match="whole number"):
            mistake()


def test_a_tensor_of_classes_holds_indices():
    unet = stock_unet(num_class_embeds=4)
    unet.register_to_config(_class_names=["1", "2", "3"])
    pipe, images = small_pipeline(unet), random_images(3)
    by_index, by_name = torch.arange(3), ["1", "2", "3"]
    assert torch.equal(*(pipe(3, seed(), 2, "pt", class_labels=labels).images for labels in (by_index, by_name)))
    bounds = [pipe.bits_per_dim(images, seed(), class_labels=labels).total for labels in (by_index, by_name)]
    assert torch.equal(*bounds)
    with pytest.raises(ValueError, match="tensor of indices"):
        pipe(class_labels=[0, 1, 2])


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"beta_end": 0.3}, {"prediction_type": "sample"}, {"clip_sample": False}], ids=str)
def test_another_process_voids_the_fit_and_the_scores(cli, run, tmp_path, change):
    cli("fit-variance", run, "--dataset", tmp_path / "data")
    cli("likelihood", run, "--dataset", tmp_path / "data", "--max-images", 1)
    pipe = DDPMPaperPipeline.from_pretrained(run)
    pipe.scheduler = DDPMPaperScheduler.from_config(pipe.scheduler.config, **change)
    assert pipe.record.training and not pipe.record.scores
    with pytest.raises(ValueError, match="fit-variance"):
        pipe.bits_per_dim(random_images(1), variance="fitted")
