"""Our pipelines inside diffusers' conventions, and diffusers' pipelines inside ours."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import diffusers
import numpy as np
import pytest
import torch
from helpers import exact_pipeline, python, quiet, seed, small_pipeline, stock_unet
from safetensors.torch import load_file

import ddpm_hf
from ddpm_hf import DDPMPaperPipeline, DDPMPaperScheduler, PaperUNet, UserError


def create_guided_pipeline(guide_bias):
    pipe = small_pipeline()
    guide = PaperUNet.from_stock(stock_unet())
    torch.nn.init.constant_(guide.conv_out.bias, guide_bias)
    pipe.set_guide(guide, 2.0)
    return pipe


@pytest.mark.parametrize("step_count", [10, 20, 50])
def test_diffusers_ddim_samples_a_saved_scheduler_like_our_ddim(tmp_path, step_count):
    pipe = exact_pipeline(0.2, 0.1)
    pipe.scheduler.save_pretrained(tmp_path)
    scheduler = diffusers.DDIMScheduler.from_pretrained(tmp_path)
    ddim_pipe = quiet(diffusers.DDIMPipeline(pipe.unet, scheduler))
    images = ddim_pipe(16, seed(), num_inference_steps=step_count, output_type="np").images
    trailing_grid = list(range(999, 0, -1000 // step_count))
    expected = pipe(16, seed(), None, "np", sampler="ddim", timesteps=trailing_grid).images
    np.testing.assert_allclose(images, expected, atol=2e-3)


@pytest.mark.parametrize("spacing", ["linspace", "leading", "trailing"])
def test_timestep_spacing_survives_saving(tmp_path, spacing):
    DDPMPaperScheduler(timestep_spacing=spacing).save_pretrained(tmp_path)
    assert DDPMPaperScheduler.from_pretrained(tmp_path).config.timestep_spacing == spacing


@pytest.mark.parametrize("safe_serialization", [False, True])
def test_saving_in_the_other_serialization_replaces_the_weights(pipe, tmp_path, safe_serialization):
    pipe.save_pretrained(tmp_path, safe_serialization=not safe_serialization)
    torch.nn.init.ones_(pipe.unet.conv_out.bias)
    pipe.save_pretrained(tmp_path, safe_serialization=safe_serialization)
    assert len(list(tmp_path.glob("unet/diffusion_pytorch_model.*"))) == 1
    assert DDPMPaperPipeline.from_pretrained(tmp_path).unet.conv_out.bias.tolist() == [1, 1, 1]


def test_pipeline_built_from_components_keeps_the_guide():
    pipe = create_guided_pipeline(0.5)
    assert DDPMPaperPipeline(**pipe.components).guide is pipe.guide
    assert DDPMPaperPipeline(pipe.unet, pipe.scheduler).guide is pipe.guide


@pytest.mark.slow
def test_custom_pipeline_loads_the_guide_of_the_requested_revision(hub, tmp_path):
    create_guided_pipeline(0.25).push_to_hub("org/model")
    first_revision, _ = hub.resolve("org/model")
    create_guided_pipeline(0.5).push_to_hub("org/model")
    script = f"""
from diffusers import DiffusionPipeline
options = dict(custom_pipeline="org/model", trust_remote_code=True, revision="{first_revision}")
pipe = DiffusionPipeline.from_pretrained("org/model", cache_dir=r"{tmp_path / "cache"}", **options)
print(pipe.guide.conv_out.bias[0].item())
"""
    assert float(python("-c", script, env=hub.env).stdout) == 0.25


def test_diffusers_pipeline_is_built_from_ours(pipe):
    converted = quiet(diffusers.DDPMPipeline.from_pipe(pipe))
    assert converted.unet.conv_in.weight is pipe.unet.conv_in.weight
    np.testing.assert_allclose(converted(2, seed(), 40, "np").images, pipe(2, seed(), 40, "np").images, atol=1e-4)


def test_callback_selects_tensors_reads_the_step_count_and_interrupts(pipe):
    calls = []

    def interrupt_after_three_steps(pipeline, step, timestep, tensors):
        calls.append((pipeline.num_timesteps, list(tensors)))
        pipeline._interrupt = step == 2

    options = {"callback_on_step_end": interrupt_after_three_steps, "num_inference_steps": 10}
    for _ in range(2):
        pipe(callback_on_step_end_tensor_inputs=["latents"], **options)
    assert calls == [(10, ["latents"])] * 6
    with pytest.raises(UserError, match="prompt_embeds"):
        pipe(callback_on_step_end_tensor_inputs=["prompt_embeds"], **options)


def test_nested_call_does_not_disturb_a_diffusers_scheduler(pipe):
    def sample_again(*_):
        pipe(num_inference_steps=2)

    pipe.scheduler = diffusers.DPMSolverMultistepScheduler.from_config(pipe.scheduler.config)
    expected = pipe(1, seed(), 6, "np").images
    assert np.array_equal(pipe(1, seed(), 6, "np", callback_on_step_end=sample_again).images, expected)


@pytest.mark.slow
def test_overlapping_calls_restore_the_logging_state(dataset, tmp_path):
    first_started, second_started, first_finished = (threading.Event() for _ in range(3))
    logger = logging.getLogger("ddpm_hf")
    expected = logging.getLogRecordFactory(), logger.level

    def train_until(name, started, may_finish):
        def wait_in_callback(*_):
            started.set()
            assert may_finish.wait(60)

        ddpm_hf.train(dataset, output_dir=tmp_path / name, max_steps=1, eval_every=0, callback=wait_in_callback)

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(train_until, "first", first_started, second_started)
        assert first_started.wait(60)
        second = pool.submit(train_until, "second", second_started, first_finished)
        first.result()
        first_finished.set()
        second.result()
    assert (logging.getLogRecordFactory(), logger.level) == expected


def create_text_conditioned_unet():
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    return diffusers.UNet2DConditionModel(8, block_out_channels=[8], norm_num_groups=4, attention_head_dim=2, **blocks)


def create_four_level_unet():
    blocks = {"down_block_types": ["DownBlock2D"] * 4, "up_block_types": ["UpBlock2D"] * 4}
    return stock_unet(sample_size=28, block_out_channels=[8] * 4, **blocks)


@pytest.mark.parametrize(
    ("create_unet", "expected_message"),
    [
        (create_text_conditioned_unet, "requires encoder_hidden_states"),
        (create_four_level_unet, "multiples of 8"),
        (lambda: stock_unet(class_embed_type="identity"), "class embedding vectors"),
    ],
)
def test_network_that_cannot_be_sampled_is_rejected_with_the_cause(cli_error, tmp_path, create_unet, expected_message):
    diffusers.DDPMPipeline(create_unet(), diffusers.DDPMScheduler()).save_pretrained(tmp_path / "model")
    assert expected_message in cli_error("sample", tmp_path / "model", "--output-dir", tmp_path / "samples")


def test_sinusoidal_class_embedding_takes_indices():
    pipe = small_pipeline(stock_unet(class_embed_type="timestep"))
    x = torch.randn(1, 3, 8, 8)
    expected = pipe.process.predict(pipe.unet(x, 4, torch.tensor([7])).sample, x, 5, clip=False).x0
    torch.testing.assert_close(pipe.denoiser()(x, 5, pipe.classes.encode(7, 1)).x0, expected)
    with pytest.raises(UserError, match="without a class"):
        pipe(num_inference_steps=2)


def test_class_named_none_is_a_class(cli, tmp_path):
    pipe = small_pipeline(stock_unet(num_class_embeds=3))
    pipe.unet.register_to_config(_class_names=["None", "Scratch"])
    pipe.save_pretrained(tmp_path / "model")
    for label in ("None", "0"):
        cli("sample", tmp_path / "model", "--steps", 2, "--class-label", label, "--output-dir", tmp_path / label)
    assert (tmp_path / "None" / "grid.png").read_bytes() == (tmp_path / "0" / "grid.png").read_bytes()


def create_transformer():
    size = {"sample_size": 8, "in_channels": 3, "num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 8}
    return diffusers.DiTTransformer2DModel(num_embeds_ada_norm=2, **size)


@pytest.mark.parametrize("conditional", [False, True])
def test_transformer_trains_with_muon_on_hidden_weights_only(dataset, tmp_path, conditional):
    options = {"max_steps": 1, "eval_every": 0, "conditional": conditional}
    pipe = quiet(ddpm_hf.train(dataset, network=create_transformer(), output_dir=tmp_path, **options))
    state = load_file(tmp_path / "checkpoints" / "step-000000001.safetensors")
    muon_names = [name for name in state if name.endswith("/velocity")]
    assert any("attn1.to_q" in name for name in muon_names)
    assert not [name for name in muon_names for part in ("embedding_table", "pos_embed", "proj_out_2") if part in name]
    loaded = quiet(DDPMPaperPipeline.from_pretrained(tmp_path, network=create_transformer()))
    torch.testing.assert_close(loaded(1, seed(), 2, "pt").images, pipe(1, seed(), 2, "pt").images, atol=0.05, rtol=0)


@pytest.mark.parametrize(("max_steps", "expected"), [(100, "never"), (10**9, "always")])
def test_long_transformer_run_is_compiled_on_a_gpu(dataset, tmp_path, pretend, monkeypatch, max_steps, expected):
    monkeypatch.setattr("ddpm_hf.fast.engine.can_compile", lambda device: False)
    options = {"max_steps": max_steps, "eval_every": 0, "callback": lambda *_: True}
    with pretend("cuda"):
        ddpm_hf.train(dataset, network=create_transformer(), output_dir=tmp_path, **options)
    assert f"compile: {expected}" in (tmp_path / "settings.yaml").read_text()
