"""A step's images, timesteps and noise. They depend on the seed and the step alone, which makes resuming exact."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from ddpm_hf.conditioning import UNCONDITIONAL, Classes, Condition
from ddpm_hf.config.settings import TrainSettings
from ddpm_hf.data import ImageSet
from ddpm_hf.data.symmetries import random_views
from ddpm_hf.errors import UserError
from ddpm_hf.images import to_unit
from ddpm_hf.losses import Batch
from ddpm_hf.process import Process
from ddpm_hf.runtime.seeds import derive_generator
from ddpm_hf.runtime.team import Team
from ddpm_hf.runtime.transfer import to_device

# Sampling starts at the highest noise levels, which a normal distribution alone would leave untrained.
UNIFORM_SHARE = 0.05


class Batches:
    def __init__(self, images: ImageSet, process: Process, settings: TrainSettings, team: Team) -> None:
        self.images = images
        self.process = process
        self.settings = settings
        self.device = team.device
        self.symmetries = {*settings.augment, *(["hflip"] if settings.flip else [])}
        self.shares = _cumulative_shares(process, settings)
        self.parts = _share_of_batch(settings, team)

    def draw(self, step: int) -> list[Batch]:
        """This process's part of the step's batch, for each pass. All is drawn, so the division changes nothing."""
        size = self.settings.batch_size
        seed = self.settings.seed
        generator = derive_generator(seed, "batch", step)
        indices = batch_indices(seed, step, size, len(self.images))
        time_draw, view_draw, hide_draw = torch.rand(3, size, generator=generator, dtype=torch.float64)
        t = self._timesteps(time_draw, generator)
        condition = self._condition(indices, hide_draw)
        places = torch.rand(size, 2, generator=derive_generator(seed, "crop", step), dtype=torch.float64)
        noise_generator = derive_generator(seed, "noise", step, device=self.device)
        noise = torch.randn(size, *self.images.shape, generator=noise_generator, device=self.device)

        def batch(part: slice) -> Batch:
            def views_of(images: ImageSet) -> Tensor:
                pixels = images.for_training(indices[part].numpy(), places[part].numpy())
                return to_unit(to_device(random_views(pixels, self.symmetries, view_draw[part]), self.device))

            given = condition[part].to(self.device)
            if self.images.inputs is not None:
                given |= Condition.of_input(views_of(self.images.inputs))
            times = to_device(t[part], self.device)
            return Batch.noised(self.process, views_of(self.images), times, noise[part], given)

        return [batch(part) for part in self.parts]

    def _timesteps(self, position: Tensor, generator: torch.Generator) -> Tensor:
        if self.settings.stratify:
            position = (torch.randperm(len(position), generator=generator) + position) / len(position)
        length = len(self.process)
        index = (position * length).long() if self.shares is None else torch.searchsorted(self.shares, position)
        return index.clamp(max=length - 1) + 1

    def _condition(self, indices: Tensor, hide_draw: Tensor) -> Condition:
        if not self.images.class_names:
            return UNCONDITIONAL
        labels = torch.from_numpy(self.images.labels)[indices]
        is_hidden = (hide_draw < self.settings.label_dropout) | (labels < 0)
        return Condition(class_labels=labels.masked_fill(is_hidden, Classes(self.images.class_names).no_class))


def _cumulative_shares(process: Process, settings: TrainSettings) -> Tensor | None:
    """For each t, the share of the draws that are at most t. None is uniform."""
    if settings.log_snr_mean is None or settings.log_snr_std is None:
        return None
    log_snr = process.snr[1:].log()
    midway = (log_snr[:-1] + log_snr[1:]) / 2
    # A level past either end of the schedule goes to that end.
    normal = pad(torch.special.ndtr((settings.log_snr_mean - midway) / settings.log_snr_std), (0, 1), value=1.0)
    uniform = torch.arange(1, len(process) + 1, dtype=torch.float64) / len(process)
    return normal.lerp(uniform, UNIFORM_SHARE)


def batch_indices(seed: int, step: int, batch_size: int, size: int) -> Tensor:
    """The step's stretch of an endless run of shuffled epochs."""
    start = step * batch_size
    end = start + batch_size
    epochs = range(start // size, (end - 1) // size + 1)
    return torch.cat([_order(seed, e, size)[max(start - e * size, 0) : end - e * size] for e in epochs])


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, size: int) -> Tensor:
    return torch.randperm(size, generator=derive_generator(seed, "epoch", epoch))


def _share_of_batch(settings: TrainSettings, team: Team) -> list[slice]:
    passes = team.size * settings.gradient_accumulation_steps
    if settings.batch_size < passes:
        raise UserError(f"--batch-size counts all processes and accumulation steps, so it must be at least {passes}.")
    parts = torch.arange(settings.batch_size).tensor_split(passes)
    return [slice(int(part[0]), int(part[-1]) + 1) for part in parts[team.index :: team.size]]
