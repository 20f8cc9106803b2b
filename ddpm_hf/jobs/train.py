"""Train a model."""

from ddpm_hf.training import run_training as run

__all__ = ["run"]
