"""The samples on a model card: the very images that were compared with the training data, or none."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from ddpm_hf.config.choices import FAST_STEPS
from ddpm_hf.config.settings import SourceSettings
from ddpm_hf.config.spelling import get_logger
from ddpm_hf.hub.model import Model, TrainingSource
from ddpm_hf.images import Shape, to_bytes, to_preview
from ddpm_hf.runtime.hardware import batch_size_for
from ddpm_hf.runtime.seeds import image_generators
from ddpm_hf.storage.record import Record, Verdict
from ddpm_hf.storage.stock import ALPHA_KEY

# Importing `datasets` takes a second that sampling should not pay.
lazy from ddpm_hf.data import ModelData, as_tables, copies
lazy from ddpm_hf.data.patches import Patches
lazy from ddpm_hf.data.remembered import DataUnavailable
lazy from ddpm_hf.hub.pair_check import find_pair_neighbors

logger = get_logger(__name__)
SEED = 0
MEMORISED = "the model reproduces its training images"


class CardSamples(NamedTuple):
    images: Sequence[Image.Image] = ()
    why_none: str = ""
    """For the card, so it names no path."""
    steps: int = 0
    compared_with: str = ""
    detail: str = ""
    """For the user alone."""


def checked_samples(pipe: Model, record: Record, dataset: TrainingSource = None) -> CardSamples:
    """`compared_samples`, for a card."""
    samples = compared_samples(pipe, record, dataset)
    if not samples.images:
        logger.warning("%s", f"The card shows no samples, because {samples.why_none}. {samples.detail}".strip())
    return samples


def compared_samples(pipe: Model, record: Record, dataset: TrainingSource = None) -> CardSamples:
    """Draw samples and compare them with the training images. The verdict is entered in `record`."""
    if record.memorised:
        return _none(MEMORISED)
    try:
        data, is_other, augment = ModelData.of(pipe, *_source(dataset)).reference(even_if_changed=True)
    except DataUnavailable as error:
        return _none("the training images were not at hand to compare them with", str(error))
    _, height, width = pipe.image_shape
    steps = min(FAST_STEPS, len(pipe.process))
    sample_count = count_compared(pipe.image_shape)
    train = data.train.distinct()
    if pipe.pairing:
        is_flipped = record.training and record.training["settings"].get("flip")
        symmetries = {*augment, *(["hflip"] if is_flipped else [])}
        neighbours = find_pair_neighbors(pipe, data, symmetries, sample_count, steps)
        samples = torch.empty(0)
    else:
        samples = _draw(pipe, sample_count, steps)
        neighbours = copies.pixel_neighbours([samples], train, augment)
    if neighbours is None:
        return _none("every pair was trained on in every orientation, so none is left to compare with")
    memorised = copies.is_memorised(len(train), neighbours)
    if is_other and not memorised:
        return _none("the images that they could be compared with are not those that the model was trained on")
    if memorised is None:
        return _none("there are too few training images to tell a copy from a new picture")
    kind = "patches" if isinstance(train, Patches) else "images"
    whose = f"training {kind}" if record.data and not is_other else f"{kind} that were given as the training data"
    compared_with = f"the {len(train):,} {whose}"
    guided = "" if pipe.autoguidance_scale == 1 or pipe.pairing else f", autoguidance {pipe.autoguidance_scale:g}"
    subject = f"{len(neighbours.scores)} {'translations of training inputs' if pipe.pairing else 'samples'}"
    method = f"{subject} (fast, {steps} steps, seed {SEED}{guided}) against {compared_with}; pixels"
    flagged = set(copies.flagged(neighbours))
    verdict = Verdict(
        memorised=memorised,
        flagged=len(flagged),
        samples=len(neighbours.scores),
        method=method,
        full=pipe.pairing is not None,  # `evaluate` does not take such a model, so no stronger check exists.
        provisional=is_other,
    )
    record.add_verdict(verdict)
    if memorised:  # Its other samples are mostly copies too, only rougher ones.
        return _none(MEMORISED)
    logger.info("No sign of memorising: %d flagged among %s.", len(flagged), method)
    if pipe.pairing:
        return _none("each would show what is in its input, and the inputs are not published")
    flagged |= _flagged_by_features(record, steps, pipe.autoguidance_scale)
    passed = [
        to_preview(sample, ALPHA_KEY in pipe.unet.config)
        for index, sample in enumerate(samples)
        if index not in flagged
    ]
    if not passed:
        return _none("all were too like training images")
    return CardSamples(passed[: 16 if max(height, width) <= 64 else 4], "", steps, compared_with)


def count_compared(shape: Shape) -> int:
    return min(64, max(8, 2**17 // (shape[1] * shape[2])))


def _source(dataset: TrainingSource) -> tuple[SourceSettings, Any]:
    if isinstance(dataset, SourceSettings):
        return dataset, None
    if isinstance(dataset, str | os.PathLike):
        return SourceSettings(dataset=os.fspath(dataset)), None
    return SourceSettings(), None if dataset is None else as_tables(dataset)


def _draw(pipe: Model, count: int, steps: int) -> Tensor:
    """The classes take turns, as a model is likeliest to copy when it is told one."""
    labels = pipe.classes.in_turn(count) or []
    generators = image_generators(SEED, range(count))
    size = batch_size_for(pipe.image_shape, pipe.device)
    batches = []
    for part in (slice(start, start + size) for start in range(0, count, size)):
        drawn = pipe(None, generators[part], steps, "pt", sampler="fast", class_labels=labels[part] or None)
        batches.append(drawn.images.cpu())
    return to_bytes(torch.cat(batches) * 2 - 1)


def _flagged_by_features(record: Record, steps: int, scale: float) -> set[int]:
    """`evaluate` draws these same samples by default, and sees copies that pixels miss."""
    report = record.scores.get("quality")
    same = {"seed": SEED, "sampler": "fast", "num_inference_steps": steps, "autoguidance_scale": scale}
    if report is None or not same.items() <= ({"autoguidance_scale": 1} | (report.get("sampling") or {})).items():
        return set()
    return set(report["near_copies"])


def _none(why: str, detail: str = "") -> CardSamples:
    return CardSamples(why_none=why, detail=detail)
