"""One split, from its source to decoded images with their classes."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from datasets import Dataset
from PIL import Image

from ddpm_hf.config.settings import DATA_RULES, SourceSettings
from ddpm_hf.data import cache, version1, version2
from ddpm_hf.data.class_labels import MISSING_INDEX, remove_missing_labels
from ddpm_hf.data.decoding import Decoding, read_pixels
from ddpm_hf.data.imageset import ImageSet
from ddpm_hf.data.levels import asked_window, choose_shared_window, describe_window, find_unscalable_images
from ddpm_hf.data.source import Source, Splits
from ddpm_hf.data.survey import Survey
from ddpm_hf.data.window import Window
from ddpm_hf.errors import UserError, listing
from ddpm_hf.images import Shape


def read_split(
    settings: SourceSettings,
    splits: Splits,
    name: str,
    companions: Iterable[str],
    shape: Shape | None = None,
    labelled: bool = False,
    limit: int | None = None,
    resampling: int = Image.Resampling.LANCZOS,
) -> ImageSet:
    """The first `limit` pictures, each whole if they are for patches. `companions` share this split's window."""
    source = replace(splits[name], size=min(splits[name].size, limit or splits[name].size))
    if not source.size:
        raise UserError(f"The {name} split has no images.")
    survey, notes = Survey(source), list(source.notes)
    class_names, labels = _labels(source, settings, notes) if labelled else ([], np.full(source.size, -1, np.int64))
    shape = shape or survey.shape(settings, notes)
    related_names = sorted(split for split in {name, *companions} if split in splits)
    is_current = settings.data_rules == DATA_RULES
    keeps_alpha = survey.has_alpha_channel(shape[0])
    if shape[0] in (2, 4) and not keeps_alpha:  # This split may happen to be opaque.
        keeps_alpha = any(
            Survey(splits[split]).has_alpha_channel(shape[0]) for split in related_names if splits[split].size
        )
    color_channels = shape[0] - keeps_alpha
    window = _window(settings, splits, related_names, color_channels) if survey.is_deep else None
    decoding = Decoding(shape, window, settings.background, settings.crop == "random", keeps_alpha, resampling)
    notes += survey.notes(decoding)
    unscalable: dict[int, str] = {}
    if window:
        notes += describe_window(survey, window, color_channels)
    if window and is_current:
        is_given = asked_window(settings) is not None
        unscalable = find_unscalable_images(survey, window, color_channels, source.list_keys(), is_given)
    largest = int(survey.sizes.prod(1).max(initial=1)) if decoding.whole else None
    if settings.data_rules == 1:
        former = cache.decode(source, version1.read_pixels, decoding._replace(keeps_alpha=False))
        table = cache.decode(source, version1.read_rightly, decoding)
    else:
        former = table = cache.decode(source, read_pixels if is_current else version2.read_pixels, decoding, largest)
    rows, unreadable = _readable_rows(former, unscalable, name, settings.skip_unreadable, notes)
    images = ImageSet(
        table=table,
        rows=rows,
        shape=decoding.shape,
        split=name,
        labels=labels[rows],
        class_names=class_names,
        notes=notes,
        resized=survey.count_resized(decoding) > 0,
        unreadable=unreadable,
        origin={"name": source.name, "hub_id": source.hub_id, "revision": source.revision},
        window=window,
        former_table=None if former is table else former,
        has_alpha=keeps_alpha,
        stack_ids=None if source.stack_ids is None else np.array(source.stack_ids),
    )
    if misread := int((images.hashes != images.as_formerly_read().hashes).sum()):
        notes.append(f"Version 0.1.0 misread {misread} image(s) of the {name} split. They now have the right pixels.")
    return images


def _labels(source: Source, settings: SourceSettings, notes: list[str]) -> tuple[list[str], np.ndarray]:
    names, classes = source.labels()
    if settings.data_rules == DATA_RULES:
        names, classes = remove_missing_labels((names, classes))
    elif settings.data_rules == 2:
        names = [name for name in names if name != MISSING_INDEX]
    index: dict[str | None, int] = {name: i for i, name in enumerate(names)}
    labels = np.array([index.get(name, -1) for name in classes[: source.size]], np.int64)
    if not names:
        raise UserError("No image has a label. Choose another --label-column, or leave --conditional out.")
    if unlabelled := int((labels < 0).sum()):
        notes.append(f"{unlabelled} image(s) have no label, and count as being of no class.")
    return names, labels


def _window(settings: SourceSettings, splits: Splits, names: list[str], channel_count: int) -> Window:
    asked = asked_window(settings)
    if asked and (settings.window or settings.data_rules == 1):
        return asked
    if settings.data_rules == 1:
        bits = (cache.measure(source, version1.bits_used).max() for source in splits.values() if source.size)
        return Window.of_bits(int(max(8, *bits)))
    return choose_shared_window(settings, [Survey(splits[name]) for name in names if splits[name].size], channel_count)


def _readable_rows(
    table: Dataset, unscalable: dict[int, str], split: str, may_skip: bool, notes: list[str]
) -> tuple[np.ndarray, list[str]]:
    failed = table.data.column("error").is_valid().to_numpy() | np.isin(np.arange(len(table)), list(unscalable))
    problems = table.data.table.select(["name", "error"]).filter(failed).to_pylist()
    rows = zip(np.flatnonzero(failed).tolist(), problems, strict=True)
    unreadable = [f"{problem['name']} ({problem['error'] or unscalable[row]})" for row, problem in rows]
    if unreadable:
        report = f"{len(unreadable)} image(s) in the {split} split cannot be read: {listing(unreadable)}."
        if not may_skip or failed.all():
            raise UserError(f"{report}\nMend or remove them{'' if failed.all() else ', or pass --skip-unreadable'}.")
        notes.append(f"Skipped: {report}")
    return np.flatnonzero(~failed), unreadable
