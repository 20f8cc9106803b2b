"""Evaluating the network on (image, t) pairs, in full batches whichever images they come from."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from ddpm_hf.conditioning import Condition
from ddpm_hf.denoiser import Denoiser
from ddpm_hf.errors import positive_count
from ddpm_hf.losses import Batch
from ddpm_hf.process import Prediction, mean_per_sample
from ddpm_hf.runtime.hardware import batch_size_for
from ddpm_hf.runtime.precision import full_float32
from ddpm_hf.runtime.seeds import derive_generator, draw_seed

# The bytes of each image, with its condition as a batch of one.
Examples = Iterable[tuple[Tensor, Condition]]


class Probe(NamedTuple):
    """One image at one noise level."""

    image: int
    x0: Tensor
    condition: Condition
    t: int
    weight: float


class Answers(NamedTuple):
    probes: list[Probe]
    batch: Batch
    prediction: Prediction

    def squared_error(self) -> Tensor:
        """The mean of (x_0 − x̂_0)² for each probe."""
        return mean_per_sample((self.prediction.x0 - self.batch.x0).square())


@dataclass(frozen=True)
class Scorer:
    """A model that is ready to be probed."""

    denoiser: Denoiser
    device: torch.device
    batch_size: int
    seed: int
    advance: Callable[[int], object] | None = None
    """Is told of each batch of evaluations, for a progress bar."""

    @classmethod
    def of(
        cls,
        denoiser: Denoiser,
        shape: Sequence[int],
        device: torch.device,
        generator: torch.Generator | None,
        batch_size: int | None,
        advance: Callable[[int], object] | None = None,
    ) -> Scorer:
        """With no `batch_size`, one that suits samples of this `shape`."""
        size = batch_size_for(shape, device) if batch_size is None else positive_count(batch_size)
        return cls(denoiser, device, size, draw_seed(generator), advance)

    def run(self, probes: Iterable[Probe]) -> Iterator[Answers]:
        denoise = self.denoiser.for_inference()
        waiting = iter(probes)
        while chosen := list(islice(waiting, self.batch_size)):
            batch = self._batch(chosen)
            with full_float32(self.device):
                prediction = denoise(batch.xt, batch.t, batch.condition)
            if self.advance:
                self.advance(len(chosen))
            yield Answers(chosen, batch, self.denoiser.process.clipped(prediction))

    def _batch(self, probes: list[Probe]) -> Batch:
        x0 = torch.stack([probe.x0 for probe in probes]).to(self.device)
        t = torch.tensor([probe.t for probe in probes], device=self.device)
        noise = torch.stack([self._noise(probe) for probe in probes]).to(self.device)
        condition = Condition.cat([probe.condition for probe in probes]).to(self.device)
        return Batch.noised(self.denoiser.process, x0, t, noise, condition)

    def _noise(self, probe: Probe) -> Tensor:
        # Noise that depends on (image, t) alone lets an estimate be held against the full sum.
        return torch.randn(probe.x0.shape, generator=derive_generator(self.seed, probe.image, probe.t))
