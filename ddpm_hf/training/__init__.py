"""Algorithm 1, as a job that survives being stopped."""

from ddpm_hf.training.api import train
from ddpm_hf.training.job import run_training

__all__ = ["run_training", "train"]
