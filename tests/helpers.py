import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from diffusers import UNet2DModel
from diffusers.models.unets.unet_2d import UNet2DOutput
from PIL import Image
from safetensors.torch import load_file

from ddpm_hf import DDPMPaperPipeline, DDPMPaperScheduler
from ddpm_hf.config.settings import DataSettings
from ddpm_hf.data import load_training_data

ROOT = Path(__file__).parents[1]
SMALL = {
    "sample_size": 8,
    "block_out_channels": (8, 16),
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
    "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    "layers_per_block": 1,
    "norm_num_groups": 4,
}
TRAIN = ["train", "--max-steps", 2, "--batch-size", 2, "--num-train-timesteps", 30, "--eval-every", 0]
WITHOUT_US = "import sys; sys.modules['ddpm_hf'] = None\n"


def seed(number=0):
    return torch.Generator().manual_seed(number)


def stock_unet(**config):
    """With stock's initialisation, so that no output layer is zero."""
    torch.manual_seed(0)
    return UNet2DModel(**SMALL | config).eval()


def quiet(pipe):
    pipe.set_progress_bar_config(disable=True)
    return pipe


def small_pipeline(unet=None, **schedule):
    scheduler = DDPMPaperScheduler(**{"num_train_timesteps": 40, "beta_start": 1e-3, "beta_end": 0.4} | schedule)
    return quiet(DDPMPaperPipeline(unet or stock_unet(), scheduler))


class ExactDenoiser(UNet2DModel):
    """E[ε | x_t] for data that is N(mean, std² I)."""

    def forward(self, sample, timestep, class_labels=None):
        alpha_bar = self.alpha_bar[timestep].reshape(-1, 1, 1, 1)
        noise = (
            (1 - alpha_bar).sqrt() * (sample - alpha_bar.sqrt() * self.mean) / (alpha_bar * self.std**2 + 1 - alpha_bar)
        )
        self.batches.append(len(sample))
        return UNet2DOutput(noise.float())


def exact_pipeline(mean, std, **schedule):
    scheduler = DDPMPaperScheduler(**{"clip_sample": False} | schedule)
    unet = ExactDenoiser(**SMALL).eval()
    unet.alpha_bar, unet.mean, unet.std, unet.batches = torch.cumprod(1 - scheduler.process.betas, 0), mean, std, []
    return quiet(DDPMPaperPipeline(unet, scheduler))


def final_state(pipe, *arguments, **options):
    """x_0 before it is clamped into an image."""
    states = []
    pipe(*arguments, **options, callback_on_step_end=lambda *given: states.append(given[3]["latents"]))
    return states[-1]


def random_images(count, shape=(8, 8, 3), number=0):
    return np.random.default_rng(number).integers(0, 256, (count, *shape), dtype=np.uint8)


def write_images(folder, names, shape=(8, 8, 3)):
    images = random_images(len(names), shape)
    for name, image in zip(names, images, strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / name, "PNG")
    return images


def load(path, labelled=False, **settings):
    return load_training_data(DataSettings(dataset=path, **settings), labelled=labelled)


def pixels(images):
    return images[:].permute(0, 2, 3, 1).numpy()


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def list_results(directory):
    return {name for name in contents(directory) if not name.startswith(".ddpm_hf/")}


def saved_weights(folder):
    return load_file(Path(folder) / "unet" / "diffusion_pytorch_model.safetensors")


def first_gradient(folder):
    """Of a run of one Adam step without clipping. The weights would not do: Adam ignores the gradient's scale."""
    state = load_file(Path(folder) / "checkpoints" / "step-000000001.safetensors")
    return {name.split("/")[1]: moment / 0.1 for name, moment in state.items() if name.endswith("/exp_avg")}


def assert_same_weights(first, second, atol=0.0):
    torch.testing.assert_close(saved_weights(first), saved_weights(second), rtol=0, atol=atol)


def python(*arguments, env=None, cwd=None, check=True):
    command = [sys.executable, *map(str, arguments)]
    env = os.environ | (env or {})
    done = subprocess.run(command, env=env, cwd=cwd, capture_output=True, errors="replace", timeout=900)
    assert not (check and done.returncode), done.stderr
    return done


def ranks(count):
    """The arguments to Python that start `count` gloo ranks on this machine."""
    return [
        "-m",
        "torch.distributed.run",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={count}",
    ]
