"""Models that are trained for real, on the embedded data."""

import numpy as np
import pytest
import torch
from helpers import quiet, seed

from ddpm_hf import train
from ddpm_hf.config.settings import DataSettings
from ddpm_hf.data import load_images


@pytest.mark.slow
def test_a_conditional_model_draws_the_class_that_is_asked_for(tmp_path):
    pipe = quiet(train(output_dir=tmp_path, conditional=True, resolution=12, max_steps=400, eval_every=0))
    real = load_images(DataSettings(resolution=12), labelled=True)
    asked = torch.arange(100) % 10
    drawn = pipe(
        generator=seed(), num_inference_steps=15, class_labels=asked, guidance_scale=3.0, output_type="pt"
    ).images
    known, drawn = (torch.nn.functional.normalize(images.flatten(1).float()) for images in (real[:], drawn))
    judged = real.labels[(drawn @ known.T).argmax(1)]
    assert np.mean(judged == asked.numpy()) > 0.6
