"""Whole commands under the rules of other machines."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import yaml
from helpers import TRAIN, assert_same_weights, python, small_pipeline, write_images
from PIL import Image

from ddpm_hf import DDPMPaperPipeline


@pytest.mark.parametrize(
    ("kind", "mistake"),
    [
        ("cuda", lambda x: x + torch.ones(2)),
        ("cuda", lambda x: x.numpy()),
        ("cuda", lambda x: torch.ones(2)[x.long()]),
        ("cuda", lambda x: torch.randn(2, device=x.device, generator=torch.Generator())),
        ("mps", lambda x: x.double()),
        ("mps", lambda x: torch.ones(2, dtype=torch.float64).to(x.device)),
        ("mps", lambda x: torch.special.log_ndtr(x)),
    ],
)
def test_the_pretend_device_enforces_its_rules(pretend, kind, mistake):
    mistake(torch.ones(2))
    with pretend(kind), pytest.raises((RuntimeError, TypeError)):
        mistake(torch.ones(2, device=kind) * 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        ["--conditional", "--flip", "--dropout", 0.1],
        ["--optimizer", "adam", "--loss", "hybrid", "--variance-type", "learned_range"],
    ],
    ids=["muon", "adam"],
)
def test_training_previews_and_resumes(cli, gpu, dataset, tmp_path, caplog, options):
    command = [*TRAIN, "--dataset", dataset, "--output-dir", tmp_path, "--eval-every", 2, "--resume", *options]
    cli(*command)
    cli(*command, "--max-steps", 3, "--gradient-accumulation-steps", 2)
    scored = [
        entry for entry in map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines()) if "data_std" in entry
    ]
    assert [entry["step"] for entry in scored] == [2, 3] and 8 < scored[1]["held_out_bits_per_dim"] < 1e4
    assert "Running on cpu" not in caplog.text


@pytest.fixture
def commands(dataset, extractor, tmp_path):
    """By name. MODEL is a folder in the working directory."""
    small_pipeline(clip_sample=False).save_pretrained(tmp_path / "unclipped")
    write_images(tmp_path, ["a.png", "b.png"])
    (tmp_path / "a.ddpm").write_bytes(small_pipeline().compress(tmp_path / "a.png", 20))
    Image.fromarray(np.eye(8, dtype=bool)).save(tmp_path / "mask.png")
    data, picture = ["--dataset", dataset], ["--image", tmp_path / "a.png"]
    figure, few = ["figure", "--model", "MODEL"], ["--steps", 3, "--precision", "fp32"]
    return {
        "sample": ["sample", "MODEL", *few, "--num-images", 3],
        "ancestral": ["sample", "MODEL", *few, "--sampler", "ancestral", "--format", "npz"],
        "inpaint": ["inpaint", "MODEL", *few, *picture, "--mask", tmp_path / "mask.png"],
        "denoise": ["denoise", "MODEL", "--precision", "fp32", *picture, "--sigma", 20],
        "upscale": ["upscale", "MODEL", *few, *picture, "--num-samples", 2],
        "colorize": ["colorize", "MODEL", *few, *picture],
        "anomaly-map": ["anomaly-map", "MODEL", "--precision", "fp32", *picture],
        "invert": ["invert", "MODEL", *few, *picture],
        "decompress": ["decompress", "MODEL", "--precision", "fp32", "--input", tmp_path / "a.ddpm", "--sharp"],
        "transmission": [*figure, "transmission", "--precision", "fp32", *picture],
        "likelihood": ["likelihood", "MODEL", *data, "--max-images", 2, "--json"],
        "evaluate": ["evaluate", "MODEL", *data, *few, "--num-images", 11, "--extractor", extractor, "--json"],
        "fit-variance": ["fit-variance", "MODEL", *data],
        "fit-sampler": ["fit-sampler", tmp_path / "unclipped", "--steps", 2, "--output-dir", "fitted"],
        "bound": [*figure, "rate-distortion", *picture],
        "forward": [*figure, "forward", *picture],
        "progressive": [*figure, "progressive", *few],
        "shared-latent": [*figure, "shared-latent", *few, *picture],
        "interpolate": [*figure, "interpolate", *few, *picture, "--other-image", tmp_path / "b.png"],
    }


def outcome(folder, printed):
    """The numbers in all that a command printed and drew."""
    pictures = [np.asarray(Image.open(path), float).ravel() / 255 for path in sorted(folder.rglob("*.png"))]
    report = json.loads(printed) if printed.startswith("{") else {}
    numbers = [report.get("bits_per_dim", 0), report.get("kid", 0)]
    numbers += [np.load(path).std() for path in sorted(folder.rglob("*.npy"))]
    for config in sorted(folder.rglob("scheduler_config.json")):
        fits = json.loads(config.read_text())
        numbers += fits.get("_fitted_variance", {}).get("variances", [])
        numbers += [fit["error"] for fit in fits.get("_fitted_sampler", {}).get("fits", [])]
    return np.concatenate([numbers, [picture.mean() for picture in pictures]])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("sample", "ancestral", "inpaint", "likelihood", "evaluate", "fit-variance", "fit-sampler"),
        *("denoise", "upscale", "colorize", "anomaly-map", "invert", "decompress", "transmission"),
        *("bound", "forward", "progressive", "shared-latent", "interpolate"),
    ],
)
def test_each_command_gives_what_it_gives_on_a_cpu(cli, gpu, commands, model, tmp_path, monkeypatch, name):
    outcomes = []
    for device in ("cpu", "auto"):
        monkeypatch.chdir(shutil.copytree(model, tmp_path / device / "MODEL").parent)
        outcomes.append(outcome(tmp_path / device, cli(*commands[name], "--device", device)))
    assert outcomes[0].any() and (gpu is None or gpu.operations > 10)
    np.testing.assert_allclose(*outcomes, rtol=0.02, atol=0.005)


@pytest.mark.slow
def test_pushing_checks_the_samples(cli, gpu, hub, run):
    cli("push", run, "org/model", "--variant", "fp16")
    assert "samples.png" in hub.files("org/model")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "capability", "precision"),
    [
        ("Tesla T4", (7, 5), "fp16"),
        ("NVIDIA GeForce RTX 2060", (7, 5), "fp16"),
        ("NVIDIA GeForce GTX 1650", (7, 5), "fp32"),
        ("Quadro T2000", (7, 5), "fp32"),
        ("Tesla P100", (6, 0), "fp32"),
    ],
)
def test_a_card_without_bf16_takes_fp16_if_it_has_tensor_cores(
    cli, pretend, dataset, tmp_path, caplog, name, capability, precision
):
    with pretend("cuda", bf16=False, name=name, capability=capability):
        cli(*TRAIN, "--dataset", dataset, "--output-dir", tmp_path, "--eval-every", 2)
        cli("sample", tmp_path, "--steps", 2, "--num-images", 1, "--output-dir", tmp_path / "samples")
    assert caplog.text.count(f"Running on {name}, {precision}") == 2


@pytest.mark.slow
def test_a_job_on_the_second_gpu_leaves_the_first_alone(cli, pretend, dataset, tmp_path):
    with pretend("cuda", count=2) as gpus:
        cli(*TRAIN, "--dataset", dataset, "--output-dir", tmp_path, "--eval-every", 2, "--device", "cuda:1")
        cli("sample", tmp_path, "--steps", 2, "--output-dir", tmp_path / "samples", "--device", "cuda:1")
        pipe = DDPMPaperPipeline.from_pretrained(tmp_path).to("cuda:1")
        pipe.enable_fast_inference()
        pipe(generator=torch.Generator(), num_inference_steps=2)
    assert (gpus.started, gpus.current) == ({1}, 0)


def test_the_launchers_cpu_flag_keeps_a_job_off_the_gpu(cli, pretend, model, tmp_path):
    with pretend("cuda") as gpu:
        os.environ["ACCELERATE_USE_CPU"] = "True"
        cli("sample", model, "--steps", 2, "--output-dir", tmp_path)
    assert not gpu.started


@pytest.mark.slow
def test_a_run_that_chose_bf16_drops_it_on_a_processor_without(cli, dataset, tmp_path, monkeypatch):
    found = []
    for steps, features in enumerate([{"avx512_bf16": True}, {"avx2": True}], 1):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda features=features: features)
        cli(*TRAIN, "--dataset", dataset, "--output-dir", tmp_path, "--resume", "--max-steps", steps)
        found.append(yaml.safe_load((tmp_path / "settings.yaml").read_text())["precision"])
    assert found == ["bf16", "fp32"]


def test_a_gpu_that_torch_has_no_kernels_for_is_reported(cli, cli_error, pretend, model, tmp_path, monkeypatch, caplog):
    def no_kernel(value, device):
        if device.type == "cuda":
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        return value

    command = ["sample", model, "--steps", 2, "--output-dir", tmp_path]
    with pretend("cuda") as gpu:
        monkeypatch.setattr(gpu, "mark", no_kernel)
        assert "Install a build of torch" in cli_error(*command, "--device", "cuda")
        cli(*command)
    assert "no kernel image" in caplog.text and "Running on cpu" in caplog.text


@pytest.mark.skipif(sys.platform == "win32" or torch.accelerator.is_available(), reason="needs a shell and no GPU")
def test_a_gpu_that_torch_cannot_see_is_reported(cli, model, tmp_path, monkeypatch, caplog):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Tesla T4 (UUID: GPU-0)'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    cli("sample", model, "--steps", 2, "--output-dir", tmp_path / "samples")
    assert "The GPU cannot be used" in caplog.text and "Tesla T4" in caplog.text


@pytest.mark.parametrize("command", [["train", "--help"], ["figure", "--help"]])
def test_help_goes_through_a_pipe_on_windows(command):
    assert "--seed" in python("-m", "ddpm_hf", *command, env={"PYTHONIOENCODING": "cp1252:strict"}).stdout


@pytest.fixture
def windows(monkeypatch):
    """A file that this process has open or mapped can be neither replaced nor deleted."""
    if sys.platform != "linux":
        pytest.skip("mapped files are found through /proc")

    def guarded(function, position):
        def call(*arguments, **options):
            path = str(Path(arguments[position]).absolute())
            held = {file.path for file in psutil.Process().open_files()}
            if path in held or f" {path}\n" in Path("/proc/self/maps").read_text():
                raise PermissionError(13, "The file is being used by another process", path)
            return function(*arguments, **options)

        return call

    monkeypatch.setattr(os, "replace", guarded(os.replace, 1))
    monkeypatch.setattr(os, "unlink", guarded(os.unlink, 0))


@pytest.mark.slow
def test_an_archive_grows_on_windows(cli, windows, model, tmp_path):
    for count in (70, 72):
        cli("sample", model, "--steps", 1, "--num-images", count, "--format", "npz", "--output-dir", tmp_path)
    assert len(np.load(tmp_path / "samples.npz")["arr_0"]) == 72


@pytest.mark.slow
def test_a_run_that_is_loaded_can_be_resumed_on_windows(cli, windows, run):
    pipe = DDPMPaperPipeline.from_pretrained(run)
    cli("train", "--output-dir", run, "--resume", "--max-steps", 5, "--checkpoint-every", 1)
    assert DDPMPaperPipeline.from_pretrained(run).record.weights != pipe.record.weights


@pytest.mark.slow
def test_an_open_file_costs_a_run_no_training_on_windows(cli, cli_error, windows, run, tmp_path):
    resume = ["train", "--resume", "--max-steps", 5, "--checkpoint-every", 1, "--output-dir"]
    cli(*resume, shutil.copytree(run, tmp_path / "undisturbed"))
    with (run / "unet" / "diffusion_pytorch_model.safetensors").open("rb"), (run / "loss.png").open("rb"):
        message = cli_error(*resume, run)
    assert "Close any program" in message and "step 5 is kept" in message
    cli(*resume, run)
    assert_same_weights(run, tmp_path / "undisturbed")
