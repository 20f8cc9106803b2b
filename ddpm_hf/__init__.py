"""Denoising Diffusion Probabilistic Models (Ho et al. 2020) for Hugging Face diffusers."""

# Importing torch takes seconds, and `ddpm-hf --help` should not wait for it.
lazy from ddpm_hf.conditioning import Condition
lazy from ddpm_hf.denoiser import Denoiser
lazy from ddpm_hf.errors import UserError
lazy from ddpm_hf.evaluation import evaluate
lazy from ddpm_hf.likelihood import bits_per_dim
lazy from ddpm_hf.losses import sample_losses
lazy from ddpm_hf.pipeline import DDPMPaperPipeline
lazy from ddpm_hf.process import Prediction, Process
lazy from ddpm_hf.sampling import sample
lazy from ddpm_hf.scheduler import DDPMPaperScheduler
lazy from ddpm_hf.training import train
lazy from ddpm_hf.unet import PaperUNet

__version__ = "0.2.0.dev0"
__all__ = [
    "Condition",
    "DDPMPaperPipeline",
    "DDPMPaperScheduler",
    "Denoiser",
    "PaperUNet",
    "Prediction",
    "Process",
    "UserError",
    "bits_per_dim",
    "evaluate",
    "sample",
    "sample_losses",
    "train",
]
