"""Half precision with loss scaling. A CPU emulates it, and rounds its tensors as a GPU would."""

import pytest
import torch
from helpers import TRAIN, assert_same_weights, first_gradient, python, ranks, seed, stock_unet
from safetensors.torch import load_file

import ddpm_hf
from ddpm_hf import losses
from ddpm_hf.training import scaling

pytestmark = pytest.mark.slow

QUICK = {"batch_size": 2, "num_train_timesteps": 30, "eval_every": 0, "precision": "fp16"}


def stored_scale(run):
    state = load_file(max((run / "checkpoints").iterdir()))
    return float(state["scale/value"]), int(state["scale/steady_steps"])


def test_scaling_keeps_gradients_that_fp16_would_lose(device, dataset, tmp_path, monkeypatch):
    def faint(denoiser, batch):
        return losses.epsilon_error(denoiser, batch) / 1000

    def gradient(name, precision):
        options = QUICK | {"precision": precision, "optimizer": "adam", "max_steps": 1, "device": device.type}
        ddpm_hf.train(dataset, network=stock_unet(), loss=faint, output_dir=tmp_path / name, **options)
        return torch.cat([part.flatten() for part in first_gradient(tmp_path / name).values()])

    exact, scaled = gradient("exact", "fp32"), gradient("scaled", "fp16")
    monkeypatch.setattr(scaling, "FIRST_SCALE", 1.0)
    unscaled = gradient("unscaled", "fp16")
    assert (scaled - exact).norm() < 0.01 * exact.norm() < (unscaled - exact).norm()


def test_a_step_that_overflows_leaves_no_trace(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(scaling, "FIRST_SCALE", 2.0**30)
    ddpm_hf.train(dataset, output_dir=tmp_path / "high", max_steps=1, dropout=0.1, **QUICK)
    scale, _ = stored_scale(tmp_path / "high")
    monkeypatch.setattr(scaling, "FIRST_SCALE", scale)
    ddpm_hf.train(dataset, output_dir=tmp_path / "right", max_steps=1, dropout=0.1, **QUICK)
    assert 2**10 < scale < 2**30
    assert_same_weights(tmp_path / "high", tmp_path / "right")


def test_a_run_resumes_exactly_with_its_scale(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(scaling, "FIRST_SCALE", 4.0)
    monkeypatch.setattr(scaling, "STEADY_STEPS", 2)
    for name, steps in (("whole", 5), ("parts", 3), ("parts", 5)):
        ddpm_hf.train(dataset, output_dir=tmp_path / name, max_steps=steps, resume=True, **QUICK)
    assert stored_scale(tmp_path / "parts") == stored_scale(tmp_path / "whole") == (16, 1)
    assert_same_weights(tmp_path / "parts", tmp_path / "whole")


def test_a_run_moves_between_precisions(dataset, tmp_path):
    for steps, precision in enumerate(["fp32", "fp16", "fp32"], 1):
        pipe = ddpm_hf.train(
            dataset, output_dir=tmp_path, max_steps=steps, resume=True, **QUICK | {"precision": precision}
        )
        assert precision in pipe.record.training["runtime"]


def test_a_loss_that_is_not_finite_at_any_scale_stops_the_run(dataset, tmp_path):
    def broken(denoiser, batch):
        return losses.epsilon_error(denoiser, batch) * torch.inf

    with pytest.raises(FloatingPointError, match="step 1"):
        ddpm_hf.train(dataset, loss=broken, output_dir=tmp_path, max_steps=2, **QUICK)


def test_processes_retry_together(dataset, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from ddpm_hf.cli import main\nfrom ddpm_hf.training import scaling\nscaling.FIRST_SCALE = 2.0**24\nmain()\n"
    )
    python(*ranks(2), script, *TRAIN, "--dataset", dataset, "--precision", "fp16", "--output-dir", tmp_path / "run")
    assert 1 < stored_scale(tmp_path / "run")[0] < 2**24


def test_the_papers_network_neither_overflows_nor_drifts(google):
    pipe = type(google).from_pipe(google)
    xt = torch.randn(1, 3, 32, 32, generator=seed())
    exact = pipe.denoiser().for_inference()
    pipe.enable_fast_inference("fp16")
    for t in (1000, 1):
        ours, theirs = (
            pipe.process.noise_of(call(xt, t).x0, xt, t) for call in (pipe.denoiser().for_inference(), exact)
        )
        assert 0 < (ours - theirs).norm() < 0.005 * theirs.norm()
