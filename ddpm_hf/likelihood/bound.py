"""The variational bound (eq. 5), summed in full or estimated from a few of its terms."""

import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ddpm_hf import display
from ddpm_hf.conditioning import UNCONDITIONAL, Condition
from ddpm_hf.config.choices import BOUND_EVALUATIONS
from ddpm_hf.denoiser import Denoiser
from ddpm_hf.errors import UserError
from ddpm_hf.images import to_unit
from ddpm_hf.likelihood.estimator import draw_terms, expected_visits, variance_terms
from ddpm_hf.likelihood.probes import Examples, Probe, Scorer
from ddpm_hf.runtime.seeds import derive_generator


@dataclass(frozen=True)
class Bound:
    """An upper bound on each image's negative log-likelihood, in bits/dim. A notebook shows it as a table.

    Examples:
        >>> bound = pipe.bits_per_dim(images)
        >>> bound.mean, bound.standard_error, bound.total
    """

    prior: Tensor
    """L_T for each image."""
    diffusion: Tensor
    """The sum of the KL terms."""
    decoder: Tensor
    """L_0."""
    variance: str
    """Which σ² was used: the model's `variance_type`, or "fitted"."""
    evaluations: int
    """Network evaluations for each image."""
    terms: Tensor | None = None
    """From the full sum only: (images, T), with L_{t−1} in column t − 1."""
    squared_errors: Tensor | None = None
    """From the full sum only: the mean of (x_0 − x̂_0)² at each t, on the [−1, 1] scale."""

    @property
    def total(self) -> Tensor:
        """The bound of each image, which is the sum of the three parts."""
        return self.prior + self.diffusion + self.decoder

    @property
    def mean(self) -> float:
        """Over the images."""
        return float(self.total.mean())

    @property
    def standard_error(self) -> float:
        """Of the mean, over images and noise. It is NaN for a single image."""
        return float(self.total.std()) / math.sqrt(len(self.total)) if len(self.total) > 1 else math.nan

    def __repr__(self) -> str:
        size = f"{len(self.total)} image(s), {self.evaluations} evaluations each"
        return f"Bound({self.mean:.3f} ± {self.standard_error:.3f} bits/dim; {size}; variance {self.variance})"

    def _repr_html_(self) -> str:
        error = f" ± {self.standard_error:.3f}" if len(self.total) > 1 else ""
        parts = {"Prior, L_T": self.prior, "KL terms": self.diffusion, "Decoder, L_0": self.decoder}
        rows = {"Bits/dim": f"{self.mean:.3f}{error}"} | {name: f"{part.mean():.3f}" for name, part in parts.items()}
        method = f"{len(self.total)} image(s), {self.evaluations} evaluations each, variance {self.variance}"
        return display.table([*rows.items(), ("Method", method)])


def join_shares(shares: list[Bound]) -> Bound:
    """One bound from those of processes that took the images in turn."""
    places = torch.cat([torch.arange(len(share.prior)) * len(shares) + i for i, share in enumerate(shares)])
    columns = [name for name, value in vars(shares[0]).items() if isinstance(value, Tensor)]
    joined: dict[str, Any] = {
        name: torch.cat([getattr(share, name) for share in shares])[places.argsort()] for name in columns
    }
    return replace(shares[0], **joined)


def bits_per_dim(
    denoiser: Denoiser,
    data: Tensor,
    generator: torch.Generator | None = None,
    *,
    condition: Condition = UNCONDITIONAL,
    exact: bool = False,
    num_evaluations: int = BOUND_EVALUATIONS,
    batch_size: int | None = None,
) -> Bound:
    """The variational bound (eq. 5) of 8-bit data of any shape.

    Args:
        denoiser: a float32 model of that data, with a byte k read as k / 127.5 − 1.
        data: uint8, of the shape (count, ...).
        generator: draws the noise and the terms to evaluate.
        condition: the network's other inputs, with a row for each sample.
        exact: sum all T terms, and keep each.
        num_evaluations: otherwise, the network evaluations for each sample. Any number is unbiased.
        batch_size: evaluations made at once. By default a number to suit the shape and the device.

    Returns:
        Each sample's bound, and its parts.

    Examples:
        >>> bits_per_dim(denoiser, torch.randint(256, (4, 2), dtype=torch.uint8)).mean
    """
    if data.dtype != torch.uint8:
        raise UserError(f"The bound is defined on the 8-bit grid, and the data is {data.dtype}. Pass uint8 values.")
    condition.check_rows(len(data))
    device = next((weight.device for weight in denoiser.parameters()), data.device)
    scorer = Scorer.of(denoiser, data.shape[1:], device, generator, batch_size)
    examples = ((sample, condition[i : i + 1]) for i, sample in enumerate(data.cpu()))
    evaluations = len(denoiser.process) if exact else num_evaluations
    return variational_bound(scorer, examples, evaluations, denoiser.process.variance_type)


def variational_bound(
    scorer: Scorer, examples: Examples, evaluations: int, variance: str, first: int = 0, stride: int = 1
) -> Bound:
    """L = L_T + Σ L_{t−1} + L_0 (eq. 5), for examples that are read as they are needed.

    Args:
        scorer: the model.
        examples: the bytes of each image, with its condition.
        evaluations: for each image. With T or more, the result is the full sum.
        variance: the name of the model's σ², for the report.
        first: the first example to score, where several processes take them in turn.
        stride: the number of those processes.
    """
    if evaluations < 1:
        raise UserError("There must be at least 1 evaluation for each image.")
    process = scorer.denoiser.process
    length = len(process)
    exact = evaluations >= length
    visits = torch.ones(length) if exact else expected_visits(process, evaluations)
    weights = visits.reciprocal().tolist()
    known = variance_terms(process).tolist()
    known_sum = math.fsum(known)
    prior, diffusion, decoder, terms, errors = (array("d") for _ in range(5))

    def probes() -> Iterator[Probe]:
        for image, (pixels, condition) in islice(enumerate(examples), first, None, stride):
            x0 = to_unit(pixels)
            prior.append(float(process.prior_term(x0[None].double())))
            diffusion.append(known_sum)
            decoder.append(0.0)
            generator = derive_generator(scorer.seed, image)
            times = range(1, length + 1) if exact else draw_terms(visits, generator).tolist()
            for t in times:
                yield Probe(image, x0, condition, t, weights[t - 1])

    for answers in scorer.run(probes()):
        batch = answers.batch
        values = process.step_term(batch.x0, answers.prediction, batch.xt, batch.t).tolist()
        for probe, value in zip(answers.probes, values, strict=True):
            sums = decoder if probe.t == 1 else diffusion
            sums[probe.image // stride] += probe.weight * (value - known[probe.t - 1])
        if exact:
            terms.extend(values)
            errors.extend(answers.squared_error().tolist())
    if not prior and first == 0:
        raise UserError("There are no images to score.")
    return Bound(
        _tensor(prior),
        _tensor(diffusion),
        _tensor(decoder),
        variance=variance,
        evaluations=min(evaluations, length),
        terms=_tensor(terms).view(-1, length) if exact else None,
        squared_errors=_tensor(errors).view(-1, length) if exact else None,
    )


def _tensor(values: array[float]) -> Tensor:
    return torch.from_numpy(np.array(values))
