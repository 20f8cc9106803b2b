"""Images by their index, each of which depends on the seed and that index alone."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ddpm_hf.config.choices import FAST_STEPS
from ddpm_hf.config.settings import SampleSettings
from ddpm_hf.errors import UserError
from ddpm_hf.images import to_bytes
from ddpm_hf.pipeline import DDPMPaperPipeline
from ddpm_hf.pipeline.opening import open_pipeline
from ddpm_hf.runtime.hardware import batch_size_for
from ddpm_hf.runtime.seeds import image_generators
from ddpm_hf.runtime.team import Team
from ddpm_hf.sampling import Chain
from ddpm_hf.sampling.chain import counting
from ddpm_hf.sampling.solvers import Fast
from ddpm_hf.sampling.tiling import count_windows, tiled
from ddpm_hf.storage.identity import weights_id


class Drawing:
    """A model with the settings to draw it with, and the guide that they name."""

    def __init__(
        self, pipe: DDPMPaperPipeline, settings: SampleSettings, team: Team, resolution: str | None = None
    ) -> None:
        self.pipe = pipe
        self.settings = settings
        self.team = team
        self.shape = pipe.larger_shape(*map(int, resolution.split("x"))) if resolution else pipe.image_shape
        self.guide = open_pipeline(settings.guide, team) if settings.guide else None
        if settings.sampler is None:
            self.settings = settings.model_copy(update=self._default_sampler())
        self.renoised = 0
        """How many images `fast` has drawn by its other algorithm."""

    def _default_sampler(self) -> dict[str, Any]:
        steps = self.settings.steps or FAST_STEPS
        fitted = {"sampler": "fitted", "steps": steps}
        if steps in self.pipe.fits.solvers and self.shape == self.pipe.image_shape:
            with suppress(UserError):  # The fit does not hold with this grid or guidance.
                arguments = self.settings.model_copy(update=fitted).pipeline_arguments()
                self.pipe.chain(1, **arguments, guide=self.guide).options.solver()
                return fitted
        return {"sampler": "fast"}

    def chain(self) -> Chain:
        chain = self.pipe.chain(1, **self.settings.pipeline_arguments(), guide=self.guide)
        return tiled(chain, self.pipe.image_shape, self.shape)

    def describe(self) -> dict[str, Any]:
        """The seed and the pipeline's arguments, with the defaults filled in."""
        chain = self.chain()
        used: dict[str, Any] = {
            "num_inference_steps": len(chain.options.solver().times),
            "autoguidance_scale": chain.autoguidance_scale,
        }
        if self.shape != self.pipe.image_shape:
            used["resolution"] = f"{self.shape[1]}x{self.shape[2]}"
        guide = self.guide.unet if self.guide else self.pipe.guide
        if guide and chain.autoguidance_scale != 1:
            used["guide"] = weights_id(guide)
        return {"seed": self.settings.seed} | self.settings.pipeline_arguments() | used

    def count_evaluations(self, count: int) -> int:
        """The images that go through a network to draw `count` samples."""
        chain = self.chain()
        scales = (self.settings.guidance_scale, chain.autoguidance_scale)
        passes = math.prod(1 if scale == 1 else 2 for scale in scales)
        windows = count_windows(self.pipe.image_shape, self.shape)
        return count * passes * windows * len(chain.options.solver().times)

    def batches(self, indices: Iterable[int], count: int) -> Iterator[tuple[list[int], np.ndarray]]:
        """The `count` images at the main process's `indices`, as indices and bytes, which every process gets."""
        team = self.team
        chain = self.chain()
        size = self.settings.batch_size or batch_size_for(self.shape, team.device)
        total = count * len(chain.options.solver().times)
        waiting = iter(indices)
        with tqdm(total=total, desc="Sampling", unit="evaluation", disable=None if team.is_main else True) as bar:
            while batch := team.on_main(lambda: list(islice(waiting, size * team.size))):
                mine = np.array_split(batch, team.size)[team.index].tolist()
                chain = replace(chain, progress=counting(partial(bar.update, len(batch))))
                pixels, renoised = zip(*team.gather(self._draw(chain, mine)), strict=True)
                self.renoised += sum(renoised)
                yield batch, np.concatenate(pixels)

    def _draw(self, chain: Chain, indices: list[int]) -> tuple[np.ndarray, int]:
        pipe = self.pipe
        if not indices:
            return np.empty((0, *self.shape), np.uint8), 0
        chain = replace(chain, condition=pipe.classes.encode(self.settings.class_label, len(indices)))
        generators = image_generators(self.settings.seed, indices)
        solver = chain.options.solver(generators)
        x = chain.walk(pipe.noise(len(indices), generators, shape=self.shape), solver)
        return to_bytes(x).cpu().numpy(), solver.renoised if isinstance(solver, Fast) else 0
