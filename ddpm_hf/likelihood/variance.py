"""Fitting σ_t² to a trained model, the idea of Analytic-DPM (Bao et al. 2022)."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, islice

import numpy as np
import torch
from torch import Tensor

from ddpm_hf.errors import UserError
from ddpm_hf.gaussian import Gaussian
from ddpm_hf.images import to_unit
from ddpm_hf.likelihood.probes import Examples, Probe, Scorer
from ddpm_hf.process import FIXED_VARIANCES, Process

KNOTS = 23
# Each knot is measured on up to this many images.
IMAGES_PER_KNOT = 64
MAX_IMAGES = 512


def fit_variance(scorer: Scorer, examples: Examples) -> Tensor:
    """The σ_1² … σ_T² that minimise the bound on the first `MAX_IMAGES` examples.

    A KL term is least at σ_t² = β̃_t + E(μ̃_t − μ_θ)². The error is smooth in t, so a few knots measure it.
    """
    process = scorer.denoiser.process
    images = list(islice(examples, MAX_IMAGES))
    if not images:
        raise UserError("There are no images to fit the variance to.")
    knots = np.unique(np.geomspace(1, len(process), KNOTS).round()).astype(int).tolist()
    count = min(len(images), IMAGES_PER_KNOT)

    def probes() -> Iterator[Probe]:
        turns = cycle(enumerate(images))
        for t in knots:
            for image, (pixels, condition) in islice(turns, count):
                yield Probe(image, to_unit(pixels), condition, t, 1 / count)

    errors = dict.fromkeys(knots, 0.0)
    # The discretised decoder has no such formula, so try a range of variances on it.
    candidates = torch.logspace(-8, 0, 81, dtype=torch.float64)
    scores = torch.zeros_like(candidates)
    for answers in scorer.run(probes()):
        for probe, mean, error in zip(answers.probes, answers.prediction.x0, answers.squared_error(), strict=True):
            errors[probe.t] += probe.weight * float(error)
            if probe.t == 1:
                decoders = (Gaussian(mean.cpu(), variance) for variance in candidates.float())
                scores += torch.stack([decoder.discretized_log_prob(probe.x0).mean() for decoder in decoders])
    measured = [math.log(max(error, 1e-12)) for error in errors.values()]
    smooth = np.exp(np.interp(np.log(np.arange(1, len(process) + 1)), np.log(knots), measured))
    fitted = process.posterior_variance[1:] + process.posterior_x0[1:].square() * torch.from_numpy(smooth)
    fitted[0] = candidates[scores.argmax()]
    return fitted


def with_variance(process: Process, name: str | None, fitted: list[float] | None = None) -> Process:
    """`process` with the named σ² in the place of its own."""
    if name in (None, process.variance_type):
        return process
    if name in FIXED_VARIANCES:
        return replace(process, given_variance=replace(process, variance_type=name).reverse_variance[1:])
    if name != "fitted":
        raise UserError(f"Unknown variance {name!r}. Use fixed_large, fixed_small or fitted.")
    if not fitted:
        raise UserError("No variance is fitted to this model. Run `ddpm-hf fit-variance` or pipe.fit_variance.")
    return replace(process, given_variance=torch.tensor(fitted, dtype=torch.float64))
