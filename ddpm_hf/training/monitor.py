"""What a run shows of itself: progress, the log, previews and held-out scores."""

import builtins
import json
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from accelerate.tracking import GeneralTracker
from torch import Tensor
from tqdm.auto import tqdm

from ddpm_hf.conditioning import Condition
from ddpm_hf.config.settings import TrainSettings
from ddpm_hf.config.spelling import get_logger
from ddpm_hf.data import ImageSet, TrainingData
from ddpm_hf.figures.plots import loss_plot
from ddpm_hf.images import to_unit
from ddpm_hf.losses import Batch, epsilon_error
from ddpm_hf.pipeline import DDPMPaperPipeline
from ddpm_hf.restoration.translation import FAITHFUL_STEPS
from ddpm_hf.runtime.hardware import batch_size_for
from ddpm_hf.runtime.seeds import derive_generator
from ddpm_hf.storage.names import LOG, LOSS_PLOT, preview_name
from ddpm_hf.storage.writer import FileInUse, Writer
from ddpm_hf.training.previews import PREVIEW_STEPS, draw_preview, pair_scores
from ddpm_hf.training.trainer import learning_rate

logger = get_logger(__name__)
# tqdm's own estimate of the time left knows nothing of --max-minutes.
BAR = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}{postfix}]"
SCORE = "held_out_bits_per_dim"
PAIR_IMAGES = 32
LOSS_IMAGES = 256
BOUND_IMAGES = 24
BOUND_EVALUATIONS = 8


@torch.no_grad()
def held_out_loss(pipe: DDPMPaperPipeline, images: ImageSet) -> float:
    """L_simple, the mean of (ε − ε̂)², on evenly spread timesteps and fixed noise. It compares any two objectives."""
    denoiser = pipe.denoiser().eval()
    device = pipe.device
    generator = derive_generator(0, "held-out")
    # The loss is steep near t = 1, so it takes many timesteps, even where there are few images.
    count = max(len(images), _affordable(LOSS_IMAGES, images))
    order = torch.randperm(count, generator=generator) % len(images)
    times = ((torch.arange(count) + 0.5) / count * len(pipe.process)).long() + 1
    size = batch_size_for(images.shape, device)
    total = 0.0
    for indices, t in zip(order.split(size), times.to(device).split(size), strict=True):
        x0 = to_unit(images[indices.numpy()]).to(device)
        noise = torch.randn(x0.shape, generator=generator).to(x0)
        batch = Batch.noised(pipe.process, x0, t, noise, _condition(pipe, images.select(indices.numpy())))
        total += float(epsilon_error(denoiser, batch).sum())
    return total / count


def _condition(pipe: DDPMPaperPipeline, images: ImageSet) -> Condition:
    """With no class, and with any inputs."""
    condition = pipe.classes.encode(None, len(images))
    if images.inputs is not None:
        condition |= Condition.of_input(to_unit(images.inputs[:]))
    return condition.to(pipe.device)


def held_out_bound(pipe: DDPMPaperPipeline, images: ImageSet) -> float:
    """Bits/dim on fixed noise. Fewer images get more evaluations each."""
    count = _affordable(BOUND_IMAGES, images)
    scored = images.evenly_spaced(count)
    evaluations = BOUND_EVALUATIONS * count // len(scored)
    return pipe.bits_per_dim(scored, derive_generator(0, "bound"), num_evaluations=evaluations).mean


def _affordable(count: int, images: ImageSet) -> int:
    """`count` at 32×32 and fewer at larger sizes, so that other processes are not kept waiting."""
    return max(1, min(count, count * 32 * 32 // (images.shape[1] * images.shape[2])))


def _preview_count(images: ImageSet) -> int:
    return max(4, _affordable(16, images))


def _pair_count(images: ImageSet) -> int:
    return max(4, _affordable(PAIR_IMAGES, images))


def image_seconds(pipe: DDPMPaperPipeline, train: ImageSet) -> float:
    """For one image to go through the network, from the time of one batch."""
    count = _preview_count(train)
    denoise = pipe.denoiser().for_inference()
    x = torch.zeros(count, *train.shape, device=pipe.device)
    condition = _condition(pipe, train.select([0] * count))
    denoise(x, 1, condition).x0.cpu()  # The first call also sets up the kernels.
    began = time.monotonic()
    denoise(x, 1, condition).x0.cpu()
    return (time.monotonic() - began) / count


def count_passes(data: TrainingData, networks: int) -> int:
    """The images that go through a network in `Monitor.evaluate`, where sampling takes so many `networks`."""
    train = data.train
    scored = _affordable(LOSS_IMAGES, train) + BOUND_EVALUATIONS * _affordable(BOUND_IMAGES, train)
    if train.pairing:
        scored += 2 * FAITHFUL_STEPS * _pair_count(train)
    return networks * PREVIEW_STEPS * _preview_count(train) + (scored if data.held_out else 0)


def _read_log(path: Path) -> list[dict[str, Any]]:
    lines = path.read_text("utf-8", errors="replace").splitlines() if path.exists() else []
    entries = [entry for entry in map(_parse_entry, lines) if entry]
    if len(entries) < len(lines):
        logger.warning("%d damaged line(s) of %s are left out.", len(lines) - len(entries), path)
    return entries


def _parse_entry(line: str) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
        numbers = [entry["step"], entry.get("loss", 0), entry.get("held_out_loss", 0), entry.get(SCORE, 0)]
    except ValueError, LookupError, TypeError:
        return None
    return entry if all(isinstance(number, int | float) for number in numbers) else None


def _colour(pixels: Tensor) -> dict[str, list[float]]:
    channels = pixels.transpose(0, 1).flatten(1).double()
    return {"mean": channels.mean(1).round(decimals=1).tolist(), "std": channels.std(1).round(decimals=1).tolist()}


class Monitor:
    """Belongs to the main process."""

    def __init__(
        self, settings: TrainSettings, data: TrainingData, writer: Writer, trackers: list[GeneralTracker], step: int
    ) -> None:
        self.settings = settings
        self.data = data
        self.writer = writer
        self.trackers = trackers
        # What was logged after the checkpoint is about to happen again.
        self.entries = [entry for entry in _read_log(writer.folder / LOG) if entry["step"] <= step]
        with writer.stage() as stage:
            (stage / LOG).write_text("".join(json.dumps(entry) + "\n" for entry in self.entries), "utf-8")
        interactive = sys.stderr.isatty() or hasattr(builtins, "__IPYTHON__")
        self.bar = tqdm(total=settings.max_steps, initial=step, bar_format=BAR, disable=not interactive)
        self.losses: list[float] = []
        self.seconds = 0.0

    def after_step(self, step: int, loss: float, seconds: float, time_left: float, is_last: bool) -> None:
        """`time_left` is what the time limit allows."""
        self.losses.append(loss)
        self.seconds += seconds
        mean, pace = sum(self.losses) / len(self.losses), self.seconds / len(self.losses)
        speed = self.settings.batch_size / pace
        time_needed = (self.settings.max_steps - step) * pace
        left = tqdm.format_interval(max(0, min(time_needed, time_left)))
        until = " of the time limit" if time_left < time_needed else ""
        status = f"loss {mean:.4f}, {speed:.4g} images/s, {left} left{until}"
        self.bar.set_postfix_str(status, refresh=False)
        self.bar.update()
        if step % self.settings.log_every == 0 or is_last:
            rate = learning_rate(self.settings, step)
            self._log(step, {"loss": mean, "learning_rate": rate, "images_per_second": round(speed, 1)})
            self.losses, self.seconds = [], 0.0
            if self.bar.disable:
                logger.info("step %d/%d: %s", step, self.settings.max_steps, status)

    @property
    def scores(self) -> dict[int, float]:
        """The held-out bits/dim, by step."""
        return {entry["step"]: entry[SCORE] for entry in self.entries if SCORE in entry}

    def evaluate(self, step: int, pipe: DDPMPaperPipeline) -> None:
        """Preview and score the EMA weights, from the same noise each time."""
        train, held_out = self.data
        samples, grid = draw_preview(pipe, held_out or train, _preview_count(train), self.settings.seed)
        with self.writer.stage() as stage:
            path = stage / preview_name(step)
            path.parent.mkdir()
            grid.save(path)
        ours, theirs = _colour(samples), _colour(train.evenly_spaced(_affordable(1024, train) + 16)[:])
        entry: dict[str, Any] = {f"sample_{key}": value for key, value in ours.items()}
        entry |= {f"data_{key}": value for key, value in theirs.items()}
        message = f"channel means {ours['mean']} (data {theirs['mean']}), spreads {ours['std']} (data {theirs['std']})"
        if held_out is not None:
            entry["held_out_loss"] = held_out_loss(pipe, held_out.evenly_spaced(_affordable(LOSS_IMAGES, train)))
            entry[SCORE] = held_out_bound(pipe, held_out)
            message = f"held-out L_simple {entry['held_out_loss']:.4f}, {entry[SCORE]:.2f} bits/dim; {message}"
        if held_out is not None and held_out.pairing:
            entry |= pair_scores(pipe, held_out.evenly_spaced(_pair_count(train)))
            message = f"PSNR {entry['held_out_psnr']:.2f} dB, SSIM {entry['held_out_ssim']:.3f}, {message}"
        self._log(step, entry)
        with self.bar.external_write_mode():
            logger.info("step %d: %s", step, message)

    def plot(self) -> None:
        if any("loss" in entry for entry in self.entries):
            with suppress(FileInUse), self.writer.stage() as stage:  # Someone may well be looking at it.
                loss_plot(self.entries).savefig(stage / LOSS_PLOT, dpi=100)

    def curve(self, most: int = 500) -> list[dict[str, Any]]:
        """The losses, thinned for a model card."""
        curve = []
        for key in ("loss", "held_out_loss", "held_out_psnr", "held_out_ssim"):
            points = [{"step": entry["step"], key: entry[key]} for entry in self.entries if key in entry]
            curve += points[:: len(points) // most + 1]
        return curve

    def _log(self, step: int, values: dict[str, Any]) -> None:
        self.entries.append({"step": step} | values)
        self.writer.append(LOG, json.dumps(self.entries[-1]) + "\n")
        for tracker in self.trackers:
            tracker.log({key: value for key, value in values.items() if isinstance(value, float)}, step=step)
