"""Fits that version 1 stored in a scheduler's config. They were tied to less than the whole model."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ddpm_hf.process import Process
from ddpm_hf.storage.fits import SOLVERS_KEY, VARIANCE_KEY
from ddpm_hf.storage.identity import model_id, tensor_digest


def upgraded_fits(config: Mapping[str, Any], get_process: Callable[[], Process]) -> dict[str, Any]:
    """The config's old entries, tied to the process that they were saved with."""
    upgraded = {}
    variance = config.get(VARIANCE_KEY)
    if variance and "weights" in variance:
        model = model_id(variance["weights"], get_process().id)
        upgraded[VARIANCE_KEY] = {"model": model, "variances": variance["variances"]}
    if sampler := config.get(SOLVERS_KEY):
        process = get_process()
        weights, _, schedule = sampler["model"].partition("-")
        if schedule == tensor_digest({process.prediction_type: process.betas}, torch.float32)[:8]:
            upgraded[SOLVERS_KEY] = sampler | {"model": model_id(weights, process.id)}
    return upgraded
