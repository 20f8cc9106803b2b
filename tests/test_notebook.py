"""A call leaves its caller's process, and its caller's network, as it found them."""

import copy

import diffusers
import pytest
import torch
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState
from diffusers.configuration_utils import register_to_config
from diffusers.models.unets.unet_2d import UNet2DOutput
from helpers import SMALL, quiet, random_images, seed, small_pipeline, stock_unet
from peft import LoraConfig, get_peft_model, inject_adapter_in_model

import ddpm_hf
from ddpm_hf import DDPMPaperPipeline, PaperUNet

WIDE = {"block_out_channels": (64, 64), "sample_size": 16}
QUICK = {"max_steps": 2, "batch_size": 2, "eval_every": 0}


@pytest.fixture
def no_accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.slow
@pytest.mark.parametrize("trackers", [None, "tensorboard"])
def test_the_callers_accelerator_can_come_before_or_after(no_accelerator, dataset, tmp_path, trackers):
    ddpm_hf.train(dataset, output_dir=tmp_path / "a", report_to=trackers, **QUICK)
    assert not PartialState._shared_state
    accelerator = Accelerator(mixed_precision="bf16")
    ddpm_hf.train(dataset, output_dir=tmp_path / "b", report_to=trackers, **QUICK)
    assert accelerator.mixed_precision == "bf16" and accelerator.num_processes == 1


def test_threads_and_random_numbers_are_left_alone(dataset, extractor, tmp_path):
    threads, state = torch.get_num_threads(), torch.get_rng_state()
    pipe = ddpm_hf.train(dataset, output_dir=tmp_path, threads=threads + 1, **QUICK)
    seen = []
    pipe.unet.register_forward_hook(lambda *_: seen.append(torch.get_num_threads()))
    ddpm_hf.evaluate(pipe, dataset, threads=threads + 2, num_images=11, steps=1, extractor=extractor)
    assert (torch.get_num_threads(), set(seen)) == (threads, {threads + 2})
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [lambda: torch.autocast("cpu"), torch.no_grad, torch.inference_mode])
def test_training_is_the_same_in_any_of_the_callers_modes(dataset, tmp_path, mode):
    plain = ddpm_hf.train(dataset, output_dir=tmp_path / "a", precision="fp32", **QUICK)
    with mode():
        inside = ddpm_hf.train(dataset, output_dir=tmp_path / "b", precision="fp32", **QUICK)
    torch.testing.assert_close(inside.unet.state_dict(), plain.unet.state_dict(), rtol=0, atol=0)


def test_the_bound_is_float32_inside_autocast(pipe):
    expected = pipe.bits_per_dim(random_images(2), seed()).total
    with torch.autocast("cpu"):
        assert torch.equal(pipe.bits_per_dim(random_images(2), seed()).total, expected)
        assert torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize(("kind", "backend"), [("cuda", torch.backends.cuda), ("cpu", torch.backends.mkldnn)])
def test_the_bound_is_float32_where_the_caller_rounds_products(pipe, pretend, kind, backend):
    seen = set()
    pipe.unet.register_forward_hook(lambda *_: seen.add(backend.matmul.fp32_precision))
    torch.set_float32_matmul_precision("medium")
    try:
        with pretend("cuda"):
            pipe.to(kind).bits_per_dim(random_images(1), num_evaluations=2)
        assert seen == {"ieee"} and torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_the_fast_path_leaves_the_network_as_it_was(precision):
    def describe(unet):
        layers = [(type(layer), layer.training) for layer in unet.modules()]
        return layers, [(weight.data_ptr(), weight.stride()) for weight in unet.parameters()]

    unet = stock_unet(**WIDE).train()
    unet.mid_block.eval()
    before, pipe = describe(unet), small_pipeline(unet)
    pipe.enable_fast_inference(precision)
    pipe(4, num_inference_steps=1)
    assert describe(unet) == before


def with_lora(unet, add):
    return add(unet, LoraConfig(r=2, target_modules=["conv1", "to_q"], init_lora_weights=False))


@pytest.mark.parametrize("add", [get_peft_model, lambda unet, config: inject_adapter_in_model(config, unet)])
def test_adapters_work_on_the_fast_path_and_are_saved_merged(tmp_path, add):
    pipe = small_pipeline(stock_unet(**WIDE))
    pipe.enable_fast_inference("fp32")
    plain = pipe(4, seed(), 2, "pt", sampler="ddim").images
    pipe.unet = with_lora(pipe.unet, add)
    adapted = pipe(4, seed(), 2, "pt", sampler="ddim").images
    weights = copy.deepcopy(pipe.unet.state_dict())
    pipe.save_pretrained(tmp_path)
    torch.testing.assert_close(pipe.unet.state_dict(), weights, rtol=0, atol=0)
    loaded = quiet(DDPMPaperPipeline.from_pipe(diffusers.DiffusionPipeline.from_pretrained(tmp_path)))
    error = (loaded(4, seed(), 2, "pt", sampler="ddim").images - adapted).abs().mean()
    assert error < 0.01 * (plain - adapted).abs().mean()


class Halved(PaperUNet):
    def forward(self, sample, timestep, class_labels=None):
        return UNet2DOutput(super().forward(sample, timestep).sample / 2)


def with_another_activation():
    unet = PaperUNet(**SMALL)
    unet.conv_act = torch.nn.ReLU()
    return unet


@pytest.mark.parametrize("make", [lambda: Halved(**SMALL), with_another_activation])
def test_a_network_that_would_load_as_another_is_not_saved(tmp_path, make):
    with pytest.raises(ValueError, match="plain UNet2DModel"):
        small_pipeline(make()).save_pretrained(tmp_path)
    assert not (tmp_path / "model_index.json").exists()


class Minimal(diffusers.ModelMixin, diffusers.ConfigMixin):
    @register_to_config
    def __init__(self, sample_size=8, in_channels=3):
        super().__init__()
        self.layer = torch.nn.Conv2d(in_channels, in_channels, 1)

    def forward(self, x, t):
        return UNet2DOutput(self.layer(x) * torch.as_tensor(t).expand(len(x)).view(-1, 1, 1, 1) / 40)


def test_any_network_that_stock_samples_works():
    pipe = small_pipeline(Minimal())
    stock = quiet(diffusers.DDPMPipeline(pipe.unet, diffusers.DDPMScheduler.from_config(pipe.scheduler.config)))
    expected = stock(2, seed(), 40, "pt").images
    pipe.enable_fast_inference("fp32")
    torch.testing.assert_close(pipe(2, seed(), None, "pt").images, expected, atol=1e-3, rtol=0)
    assert pipe.bits_per_dim(random_images(2)).total.isfinite().all()


def test_a_zero_snr_model_that_predicts_noise_samples_as_in_stock():
    scheduler = diffusers.DDPMScheduler(40, 1e-3, 0.4, rescale_betas_zero_snr=True)
    stock = quiet(diffusers.DDPMPipeline(stock_unet(), scheduler))
    ours = quiet(DDPMPaperPipeline.from_pipe(stock))
    torch.testing.assert_close(*(pipe(2, seed(), 40, "pt").images for pipe in (ours, stock)), atol=0.01, rtol=0)
    assert ours(2, seed(), 5, "pt").images.isfinite().all()


def test_a_latent_model_is_refused(cli_error, tmp_path):
    decoder = diffusers.VQModel(block_out_channels=(8,), norm_num_groups=4)
    latent = diffusers.LDMPipeline(decoder, stock_unet(), diffusers.DDIMScheduler())
    latent.save_pretrained(tmp_path / "ldm")
    assert "needs its vqvae" in cli_error("sample", tmp_path / "ldm", "--output-dir", tmp_path / "samples")
    with pytest.raises(ValueError, match="vqvae"):
        DDPMPaperPipeline.from_pipe(latent)
