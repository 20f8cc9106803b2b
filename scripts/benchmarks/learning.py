"""How good the pictures are for a given amount of training."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from diffusers import DDIMScheduler, DDPMPipeline, DDPMScheduler
from torch import Tensor

import ddpm_hf
from benchmarks.harness import kept, ratios, table
from benchmarks.stock import RUN_STEPS, StockTrainer, Tuning
from benchmarks.training import step_times
from ddpm_hf import DDPMPaperPipeline, fast
from ddpm_hf.config.presets import RECIPES
from ddpm_hf.config.settings import DataSettings
from ddpm_hf.data import ImageSet, load_images, load_training_data
from ddpm_hf.evaluation import metrics
from ddpm_hf.evaluation.features import BATCH, Extractor
from ddpm_hf.fast.twin import training_twin
from ddpm_hf.images import to_bytes
from ddpm_hf.runtime.precision import autocast, choose_precision
from ddpm_hf.runtime.seeds import derive_generator, image_generators

# The learning rates of which tuned stock takes the best.
RATES = {"tiny": (1e-3, 2e-3, 4e-3), "small": (5e-4, 1e-3, 2e-3)}
BATCH_SIZE = 32
SAMPLES, REFERENCE = 256, 600
STEPS = 20
# As many evaluations as 20 guided steps take.
STOCK_STEPS = 40
STOCK_SCHEDULERS = (DDPMScheduler, DDIMScheduler)
IMAGES_SEEN = (16_000, 64_000)
RACE_STEPS = (200, 300, 400, 500, 600, 800, 1000, 1500, 2000, 4000)


class Judge:
    """Compares samples with the first test images."""

    def __init__(self, options: Namespace) -> None:
        self.extractor = Extractor("facebook/dinov2-small", options.device)
        self.real: ImageSet = load_images(DataSettings(dataset=options.dataset), limit=REFERENCE)
        self.features = self.extractor.features(self.real)

    def scores(self, pixels: Tensor) -> list[float]:
        """KID, precision and recall."""
        drawn = torch.cat([self.extractor(batch) for batch in pixels.split(BATCH)])
        real = self.features
        return [metrics.squared_mmd(drawn, real), metrics.coverage(drawn, real), metrics.coverage(real, drawn)]

    def row(self, pixels: Tensor) -> list[str]:
        kid, precision, recall = self.scores(pixels)
        return [f"{kid:.1f}", f"{precision:.2f}", f"{recall:.2f}", colour(pixels)]


def colour(pixels: Tensor) -> str:
    """The spread between images of their brightness and of their tint, and the spread within an image's channel."""
    means = pixels.float().mean((2, 3))
    brightness = means.mean(1, keepdim=True)
    figures = (brightness.std(), (means - brightness).var(0).mean().sqrt(), pixels.float().std((2, 3)).mean())
    return ", ".join(f"{figure:.0f}" for figure in figures)


def pictures(options: Namespace) -> None:
    """The pictures after as many images as 500 and 2,000 steps of batch 32 see, against test images."""
    judge = Judge(options)
    for preset in options.presets or ["tiny"]:
        rows = [["Test images", "", "", "", colour(judge.real[:]), ""]]
        lengths = [images // RECIPES[preset]["batch_size"] for images in IMAGES_SEEN]
        for steps, pipe in _stages(preset, options, lengths):
            bound = pipe.bits_per_dim(judge.real, derive_generator(0), num_evaluations=4)
            rows.append([f"{steps:,} steps", *judge.row(_draw(pipe)), f"{bound.mean:.2f}"])
            rows.append([f"{steps:,} steps, unguided", *judge.row(_draw(pipe, 1.0)), ""])
        table([f"`{preset}`", "KID", "Precision", "Recall", "Colour", "Bits/dim"], rows)


def learning(options: Namespace) -> None:
    """Time to the KID that stock reaches in 1,000 steps of batch 32, with its best rate and sampler."""
    options = Namespace(**vars(options) | {"batch_size": BATCH_SIZE})
    judge = Judge(options)
    for preset in options.presets or ["tiny"]:
        found = {rate: stock_kids(preset, options, judge, rate) for rate in RATES[preset]}
        rows = [[f"Stock, rate {rate:g}", f"{RUN_STEPS}", f"{kids.min():.1f}"] for rate, kids in found.items()]
        steps, kid = _steps_to(min(float(kids.min()) for kids in found.values()), preset, options, judge)
        table([f"`{preset}`", "Steps", "KID"], [*rows, ["ddpm_hf", f"{steps}", f"{kid:.1f}"]])
        results = {
            name: result._replace(seconds=result.seconds * (RUN_STEPS if name.startswith("Stock") else steps))
            for name, result in step_times(preset, options, RECIPES[preset]["batch_size"]).items()
        }
        ratios(results, "Seconds")


def stock_kids(preset: str, options: Namespace, judge: Judge, rate: float) -> Tensor:
    """One for each of stock's samplers."""
    name = f"kid-{judge.real.digest[:8]}-{preset}-{rate:g}"
    return kept(options.keep, name, partial(_train_stock, preset, options, judge, rate))


def _train_stock(preset: str, options: Namespace, judge: Judge, rate: float) -> Tensor:
    images = load_training_data(DataSettings(dataset=options.dataset)).train
    precision = choose_precision(options.device)
    trainer = StockTrainer(preset, images, options, Tuning(precision), rate)
    unet = trainer.unet
    fast.Engine(options.device).lay_out(unet)  # This run is not timed, so it may as well be quick.
    trainer.unet = training_twin(unet.train())
    for _ in range(RUN_STEPS):
        trainer.advance()
    trainer.average.copy_to(trainer.weights)
    kids = []
    for kind in STOCK_SCHEDULERS:
        pipe = DDPMPipeline(unet.eval(), kind(timestep_spacing="trailing"))
        pipe.set_progress_bar_config(disable=True)
        with autocast(options.device, precision):
            batches = [pipe(BATCH_SIZE, generators, STOCK_STEPS, "np").images for generators in _generators()]
        pixels = to_bytes(torch.cat([torch.from_numpy(batch) for batch in batches]).permute(0, 3, 1, 2) * 2 - 1)
        kids.append(judge.scores(pixels)[0])
    return torch.tensor(kids)


def _steps_to(target: float, preset: str, options: Namespace, judge: Judge) -> tuple[int, float]:
    for steps, pipe in _stages(preset, options, RACE_STEPS):
        if (kid := judge.scores(_draw(pipe))[0]) <= target:
            return steps, kid
    raise RuntimeError(f"{preset} has a KID of {kid:.1f} after {steps} steps, and not {target:.1f}.")


def _stages(preset: str, options: Namespace, lengths: Sequence[int]) -> Iterator[tuple[int, DDPMPaperPipeline]]:
    """One run with the preset's defaults, extended to each length in turn."""
    with TemporaryDirectory() as scratch:
        for steps in lengths:
            run = {"output_dir": Path(scratch), "resume": True, "device": str(options.device), "log_every": 500}
            pipe = ddpm_hf.train(options.dataset, preset=preset, max_steps=steps, **run)  # type: ignore[arg-type]
            pipe.set_progress_bar_config(disable=True)
            if options.keep:
                pipe.save_pretrained(options.keep / f"{preset}-{steps}")
            yield steps, pipe


def _draw(pipe: DDPMPaperPipeline, scale: float | None = None) -> Tensor:
    batches = [pipe(None, generators, STEPS, "pt", autoguidance_scale=scale)[0] for generators in _generators()]
    return to_bytes(torch.cat(batches) * 2 - 1).cpu()


def _generators() -> Iterator[list[torch.Generator]]:
    return (image_generators(0, range(start, start + BATCH_SIZE)) for start in range(0, SAMPLES, BATCH_SIZE))
