import json
import shutil

import diffusers
import numpy as np
import pytest
import torch
from helpers import WITHOUT_US, python, quiet, seed, small_pipeline, stock_unet
from safetensors.torch import load_file, save_file

from ddpm_hf import DDPMPaperPipeline, DDPMPaperScheduler, PaperUNet


@pytest.mark.slow
def test_a_stock_pipeline_at_its_own_defaults_gives_the_same_images():
    stock = quiet(diffusers.DDPMPipeline(stock_unet(), diffusers.DDPMScheduler()))
    ours = quiet(DDPMPaperPipeline.from_pipe(stock))
    assert (type(ours.unet), type(ours.scheduler)) == (PaperUNet, DDPMPaperScheduler)
    np.testing.assert_allclose(*(pipe(2, seed(), output_type="np").images for pipe in (ours, stock)), atol=2e-3)


def test_output_types_hold_the_same_image(pipe):
    pil, array, tensor = (pipe(2, seed(), 3, kind).images for kind in ("pil", "np", "pt"))
    assert np.array_equal(array, tensor.permute(0, 2, 3, 1).numpy())
    assert np.array_equal(np.stack(pil), np.stack(pipe.numpy_to_pil(array)))
    assert np.array_equal(pipe(2, seed(), 3, "np", False)[0], array)


def test_grey_rectangles():
    image = small_pipeline(stock_unet(in_channels=1, out_channels=1, sample_size=(8, 12)))(num_inference_steps=2)[0][0]
    assert (image.mode, image.size) == ("L", (12, 8))


def test_dropout_is_off_for_sampling_and_back_on_after():
    pipe = small_pipeline(stock_unet(dropout=0.5).train())
    assert torch.equal(*(pipe(1, seed(), 3, "pt").images for _ in range(2)))
    assert pipe.unet.training


@pytest.mark.slow
def test_plain_diffusers_loads_it_without_our_package(model, pipe, tmp_path):
    script = """
import torch
from diffusers import DiffusionPipeline
pipe = DiffusionPipeline.from_pretrained(sys.argv[1])
names = [type(part).__name__ for part in (pipe, pipe.unet, pipe.scheduler)]
assert names == ["DDPMPipeline", "UNet2DModel", "DDPMScheduler"]
torch.save(pipe(2, torch.Generator().manual_seed(0), 40, "pt").images, sys.argv[2])
"""
    python("-c", WITHOUT_US + script, model, tmp_path / "images.pt")
    torch.testing.assert_close(
        torch.load(tmp_path / "images.pt"), pipe(2, seed(), None, "pt").images, atol=1e-3, rtol=0
    )


def test_saving_again_leaves_no_local_path(model, tmp_path):
    DDPMPaperPipeline.from_pretrained(model).save_pretrained(tmp_path)
    assert not any(str(model) in path.read_text() for path in tmp_path.rglob("*.json"))


def test_a_folder_that_stock_saved_with_our_components_opens(pipe, tmp_path):
    diffusers.DDPMPipeline(pipe.unet, pipe.scheduler).save_pretrained(str(tmp_path))
    loaded = quiet(DDPMPaperPipeline.from_pretrained(tmp_path))
    torch.testing.assert_close(loaded(1, seed(), 3, "pt").images, pipe(1, seed(), 3, "pt").images, atol=1e-3, rtol=0)


@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_damaged_weights_are_an_error(model, tmp_path, damage):
    folder = shutil.copytree(model, tmp_path / "model")
    path = folder / "unet" / "diffusion_pytorch_model.safetensors"
    if damage == "missing":
        save_file({key: value.clone() for key, value in load_file(path).items() if key != "conv_out.bias"}, path)
    else:
        path.write_bytes(path.read_bytes()[:-100])
    for load in (lambda: DDPMPaperPipeline.from_pretrained(folder), lambda: PaperUNet.from_pretrained(path.parent)):
        with pytest.raises((ValueError, OSError)):
            load()


@pytest.mark.parametrize(
    ("unet", "schedule"),
    [
        ({}, {"prediction_type": "mean"}),
        ({"out_channels": 6}, {"variance_type": "learned_log"}),
        ({"in_channels": 1, "out_channels": 2}, {"variance_type": "learned_log"}),
    ],
)
def test_what_stock_cannot_sample_fails_there_and_loads_here(tmp_path, unet, schedule):
    small_pipeline(stock_unet(**unet), **schedule).save_pretrained(tmp_path)
    with pytest.raises((ValueError, RuntimeError)):
        quiet(diffusers.DiffusionPipeline.from_pretrained(tmp_path))(num_inference_steps=5)
    assert len(quiet(DDPMPaperPipeline.from_pretrained(tmp_path))().images) == 1


@pytest.mark.parametrize(("name", "saved"), [("DDIM", "DDIM"), ("UniPCMultistep", "DDPM"), ("EulerDiscrete", "DDPM")])
def test_a_scheduler_that_stock_would_miscall_is_not_saved(pipe, tmp_path, name, saved):
    pipe.scheduler = getattr(diffusers, f"{name}Scheduler").from_config(pipe.scheduler.config)
    pipe.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "model_index.json").read_text())["scheduler"] == ["diffusers", f"{saved}Scheduler"]
    assert DDPMPaperPipeline.from_pretrained(tmp_path).process.variance_type == "fixed_large"


@pytest.mark.slow
def test_the_papers_checkpoint_agrees_with_stock(google):
    stock = quiet(diffusers.DDPMPipeline.from_pretrained("google/ddpm-cifar10-32"))
    ours = PaperUNet().eval()
    ours.load_state_dict(stock.unet.state_dict())
    x, t = torch.randn(3, 3, 32, 32), torch.tensor([0, 500, 999])
    with torch.no_grad():
        for unet in (ours, google.unet):
            torch.testing.assert_close(unet(x, t).sample, stock.unet(x, t).sample, atol=1e-5, rtol=0)
    stock.scheduler = diffusers.DDPMScheduler.from_config(stock.scheduler.config, timestep_spacing="linspace")
    found = google(1, seed(), 30, "pt", sampler="ancestral").images
    torch.testing.assert_close(found, stock(1, seed(), 30, "pt").images, atol=1e-3, rtol=0)
