"""Choosing the split and the held-out images, and saying what was chosen."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from ddpm_hf.config.settings import SIDE_BY_SIDE, SourceSettings
from ddpm_hf.data.class_labels import check_class_names
from ddpm_hf.data.given import Tables
from ddpm_hf.data.imageset import ImageSet
from ddpm_hf.data.layouts import HELD_OUT_SPLITS, SPLITS, named_for, split_of
from ddpm_hf.data.locating import open_splits
from ddpm_hf.data.pairs import read_examples
from ddpm_hf.data.patches import Patches
from ddpm_hf.data.source import Splits
from ddpm_hf.data.survey import MAX_NATIVE_SIDE, Survey
from ddpm_hf.data.window import Ranges
from ddpm_hf.errors import UserError, listing
from ddpm_hf.images import Shape, describe_channels
from ddpm_hf.pairing import Pairing

MIN_TO_HOLD_OUT = 100
# Of fewer large pictures, one is too much to spare.
MIN_PICTURES_TO_HOLD_OUT = 4
HELD_OUT_SHARE, MAX_HELD_OUT = 0.05, 512
CARVED = "held-out"


class TrainingData(NamedTuple):
    train: ImageSet
    held_out: ImageSet | None

    @property
    def whole_split(self) -> list[ImageSet]:
        """The training split, with any images that were held out of it."""
        return [self.train, self.held_out] if self.held_out and self.held_out.split == CARVED else [self.train]

    def describe(self) -> list[str]:
        train, held_out = self
        channels, height, width = train.shape
        classes = f", {len(train.class_names)} classes" if train.class_names else ""
        what = f"{len(train)} training images,"
        if isinstance(train, Patches):
            what = f"{train.num_pictures} training picture(s), as large as {len(train)} patches of"
        lines = [f"{what} {height}x{width}, {describe_channels(channels)}{classes}."]
        if pairing := train.pairing:
            made = f", made by {pairing.made_by}" if pairing.made_by else ""
            lines.append(f"Each has an input in {describe_channels(pairing.channels)}{made}.")
        if held_out is None:
            return [*lines, "None are held out: there are too few distinct images to spare any.", *train.notes]
        origin = "chosen by their content" if held_out.split == CARVED else f"the {held_out.split} split"
        count = (
            f"{held_out.num_pictures} more whole picture(s)"
            if isinstance(held_out, Patches)
            else f"{len(held_out)} more"
        )
        return [*lines, f"{count} are held out: {origin}.", *dict.fromkeys(train.notes + held_out.notes)]


def load_training_data(
    settings: SourceSettings,
    tables: Tables | None = None,
    *,
    shape: Shape | None = None,
    labelled: bool = False,
    pairing: Pairing | None = None,
    may_carve: bool = True,
) -> TrainingData:
    """The images to train on, and those to judge the training by. `shape` is by default the settings' or the data's."""
    splits = open_splits(settings, tables)
    name = _known(_training_split(settings, splits), splits)
    if split_of(name) == "test" and not settings.split:
        raise UserError(f"This data is named as test images. To train on them all the same, give --split {name}.")
    other = _held_out_split(splits, name, settings)
    train = read_examples(
        settings, splits, name, [other] if other else [], shape, labelled, tables=tables, known=pairing
    )
    if settings.data_rules > 2:
        check_class_names(train.class_names, train.labels)
    file = Path(settings.dataset or "")
    if name == "train" and file.is_file() and len(splits) == 1 and split_of(file.stem) == "test":
        train.notes.append(f"{file.name} is named as test data, and is taken here as the training images.")
    if other is None:
        data = _carve(train, settings) if may_carve else TrainingData(train, None)
    else:
        held_out = read_examples(settings, splits, other, [name], train.shape, tables=tables, known=train.pairing)
        data = _without_overlap(train, held_out)
    return TrainingData(_cut(data.train, settings), data.held_out and _cut(data.held_out, settings))


def load_images(
    settings: SourceSettings,
    tables: Tables | None = None,
    *,
    shape: Shape | None = None,
    labelled: bool = False,
    limit: int | None = None,
    pairing: Pairing | None = None,
) -> ImageSet:
    """The first `limit` images of one split: by default the test or validation split, or else all that there is."""
    splits = open_splits(settings, tables)
    if settings.split == CARVED and list(splits) == ["train"]:
        train = read_examples(settings, splits, "train", [], shape, labelled, tables=tables, known=pairing)
        images = _carve(train, settings).held_out
        if images is None:
            raise UserError("This data is too small to have held-out images. Leave --split out.")
    else:
        name = _known(settings.split or _default_split(splits), splits)
        companions = named_for(SPLITS, splits)[:2]
        images = read_examples(settings, splits, name, companions, shape, labelled, limit, tables=tables, known=pairing)
    return _cut(images, settings).select(slice(limit))


def training_size(settings: SourceSettings, tables: Tables | None = None) -> int:
    """How many pictures the split for training has, before any is decoded or held out."""
    splits = open_splits(settings, tables)
    source = splits.get(_training_split(settings, splits))
    return source.size if source else 0


def native_size(settings: SourceSettings, tables: Tables | None = None) -> tuple[int, int] | None:
    """The height and width of the images to train on, if all have the same."""
    splits = open_splits(settings, tables)
    source = splits.get(_training_split(settings, splits))
    size = Survey(source).size if source and source.size and settings.crop != "random" else None
    return (size[0], size[1] // 2) if size and settings.input_from in SIDE_BY_SIDE else size


def common_shape(settings: SourceSettings, tables: Tables | None = None, *, any_size: bool = False) -> Shape | None:
    """The shape of the images that `load_images` gives, if all have one size that would be kept."""
    splits = open_splits(settings, tables)
    source = splits[_default_split(splits)]
    survey = Survey(source) if source.size else None
    if survey is None or survey.size is None or (max(survey.size) > MAX_NATIVE_SIDE and not any_size):
        return None
    return survey.channels, *survey.size


def deep_range(settings: SourceSettings, tables: Tables | None = None) -> Ranges | None:
    """That of the deep and float images that `load_images` gives, if there are any."""
    splits = open_splits(settings, tables)
    source = splits[_default_split(splits)]
    survey = Survey(source) if source.size else None
    return survey.ranges.merge_images() if survey and survey.is_deep else None


def _training_split(settings: SourceSettings, splits: Splits) -> str:
    if settings.split or len(splits) == 1:
        return settings.split or next(iter(splits))
    named = named_for(["train"], splits)
    return named[0] if len(named) == 1 else "train"


def _held_out_split(splits: Splits, training: str, settings: SourceSettings) -> str | None:
    named = named_for(HELD_OUT_SPLITS, splits)
    others = (split for split in named if split != training and (settings.data_rules > 1 or split in HELD_OUT_SPLITS))
    return next((split for split in others if splits[split].size), None)


def _default_split(splits: Splits) -> str:
    return [*named_for(HELD_OUT_SPLITS[::-1], splits), *splits][0]


def _known(name: str, splits: Splits) -> str:
    if name not in splits:
        known = listing([*splits, CARVED] if list(splits) == ["train"] else list(splits))
        raise UserError(f"The data has no split {name!r}. Set --split to one of: {known}.")
    return name


def _cut(pictures: ImageSet, settings: SourceSettings) -> ImageSet:
    return Patches.covering(pictures) if settings.crop == "random" else pictures


def _without_overlap(train: ImageSet, held_out: ImageSet) -> TrainingData:
    """Splits that were made by hand often share images."""
    shared = np.isin(held_out.hashes, train.hashes)
    if shared.any():
        train.notes.append(f"{shared.sum()} image(s) of the {held_out.split} split are also training images.")
    return TrainingData(train, None if shared.all() else held_out.select(~shared))


def _carve(images: ImageSet, settings: SourceSettings) -> TrainingData:
    """Hold out the lowest hashes. Copies stay together, and renaming or adding files moves few images across."""
    hashes = images.as_formerly_read().hashes
    has_enough_images = len(np.unique(hashes)) >= MIN_TO_HOLD_OUT or settings.crop == "random"
    is_weighted = settings.crop == "random" or images.stack_ids is not None
    areas = images.sizes[images.rows].prod(1)
    if images.stack_ids is not None:  # Neighboring slices are nearly equal, so a stack stays on one side.
        _, stack_indices = np.unique(images.stack_ids[images.rows], return_inverse=True)
        stack_hashes = np.zeros(stack_indices.max() + 1, np.uint64)
        np.add.at(stack_hashes, stack_indices, hashes.astype(np.uint64))
        hashes, areas = stack_hashes[stack_indices], np.bincount(stack_indices, areas)[stack_indices]
    distinct, first_indices = np.unique(hashes, return_index=True)
    if not has_enough_images or len(distinct) < MIN_PICTURES_TO_HOLD_OUT:
        return TrainingData(images, None)
    # One large picture or stack may be most of the data.
    typical_area = np.median(areas if images.stack_ids is None else areas[first_indices])
    candidates = np.unique(hashes[areas <= typical_area]) if is_weighted else distinct
    held = np.isin(hashes, candidates[: min(max(int(len(distinct) * HELD_OUT_SHARE), 1), MAX_HELD_OUT)])
    return TrainingData(images.select(~held), images.select(held, CARVED))
