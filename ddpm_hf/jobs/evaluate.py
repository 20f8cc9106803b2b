"""Measure sample quality and memorisation."""

from ddpm_hf.config.commands import Evaluate
from ddpm_hf.evaluation import Quality, run_evaluation


def run(settings: Evaluate) -> Quality:
    return run_evaluation(settings.model_or_images, settings)
