"""The data for a job on a model: that of its run, read as the run read it, unless the user names other data."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ddpm_hf.config.locations import IN_MEMORY, UNKNOWN, anchored
from ddpm_hf.config.settings import (
    DATA_RULES,
    INPUT_SETTINGS,
    SIDE_BY_SIDE,
    DataSettings,
    SourceSettings,
    TrainSettings,
)
from ddpm_hf.data.given import Tables
from ddpm_hf.data.imageset import ImageSet
from ddpm_hf.data.layouts import HELD_OUT_SPLITS, named_for
from ddpm_hf.data.levels import asked_window
from ddpm_hf.data.loading import CARVED, TrainingData, load_images, load_training_data, training_size
from ddpm_hf.data.locating import open_splits
from ddpm_hf.data.pictures import read_picture
from ddpm_hf.data.window import Ranges, Window, choose_input_window
from ddpm_hf.errors import UserError, one_line
from ddpm_hf.images import Shape
from ddpm_hf.pairing import Pairing
from ddpm_hf.storage.record import RecordedModel, RunData
from ddpm_hf.storage.stock import PATCHES_KEY, WINDOW_KEY

# How a picture becomes the model's pixels, which holds for any data. The other settings are about one dataset.
SCALING = ("window", "bit_depth", "background", "crop", "input_from")
OTHER_DATA = "These are not the images that the model was trained on, or they were read in another way."


class DataUnavailable(UserError):
    """The images that the model was trained on cannot be had."""


class Reference(NamedTuple):
    data: TrainingData
    is_other: bool
    """Whether these are known not to be the model's training images."""
    augment: Sequence[str] = ()
    """The symmetries that the run applied to its images."""


class Scored(NamedTuple):
    images: ImageSet
    caveat: str | None
    """Why a score of these images may not be one of unseen data."""


def remember(settings: TrainSettings, train: ImageSet, tables: Tables | None) -> RunData:
    source = settings.model_dump(include=set(SourceSettings.model_fields))
    source |= {
        "window": train.window and str(train.window),
        "bit_depth": None,
        "dataset_revision": train.origin["revision"],
    }
    return RunData(
        source=SourceSettings.model_validate(source),
        digest=train.content_digest,
        num_images=len(train),
        augment=list(settings.augment),
        tables=tables,
    )


class ModelData:
    """What the user asked for, over what the run remembers."""

    def __init__(
        self, run: RunData | None, shape: Shape | None, given: SourceSettings, tables: Tables | None = None
    ) -> None:
        """With no `shape`, it is the one that `given` asks for, or the data's."""
        self.run, self.shape, self.tables = run, shape, tables
        self.pairing: Pairing | None = None
        self.stored = run.source.given() if run else {}
        self.given = {name: value for name, value in given.given().items() if name in DataSettings.model_fields}
        if {"window", "bit_depth"} & self.given.keys():
            self.stored = {name: value for name, value in self.stored.items() if name not in ("window", "bit_depth")}
        self.is_named = tables is not None or "dataset" in self.given
        if run and not self.is_named:
            self.tables = run.tables
        place = IN_MEMORY if tables is not None else anchored(given.dataset)
        self.is_runs_place = run is not None and (not self.is_named or place == run.source.dataset)

    @classmethod
    def of(cls, pipe: RecordedModel, given: SourceSettings, tables: Tables | None = None) -> ModelData:
        data = cls(pipe.record.data, pipe.image_shape, given, tables)
        if (window := pipe.unet.config.get(WINDOW_KEY)) and "bit_depth" not in data.given:
            data.stored.setdefault("window", window)
        if pipe.unet.config.get(PATCHES_KEY):
            data.stored.setdefault("crop", "random")
        data.pairing = Pairing.of(pipe.unet.config)
        if data.pairing is None:
            given.refuse(INPUT_SETTINGS, "on a model that was not trained on pairs")
        elif data.pairing.made_by:
            given.refuse(INPUT_SETTINGS, "on a model whose inputs are made from the images")
            data.stored["input_from"] = data.pairing.made_by
        else:
            unused_settings = ["input_window"] if given.input_from in SIDE_BY_SIDE else ["input_from", "input_window"]
            given.refuse(unused_settings, "on a model that was given its inputs")
            if given.input_dataset or given.input_column:
                data.stored.pop("input_from", None)
        return data

    @property
    def places(self) -> list[str | None]:
        """Where the run's data is, and the data that was named."""
        return [settings.get(name) for settings in (self.stored, self.given) for name in ("dataset", "input_dataset")]

    def settings(self, **changes: Any) -> SourceSettings:
        kept = {name: value for name, value in self.stored.items() if self.is_runs_place or name in SCALING}
        return DataSettings(**kept | self.given | changes)

    def read_picture(self, path: Path) -> Tensor:
        """One picture, scaled as the model's training images were."""
        assert self.shape is not None
        background = self.settings().background
        return read_picture(path, self.shape, background=background, window=self.choose_window)

    def choose_window(self, ranges: Ranges) -> Window:
        """Return the window for one input image: the one that the user gave, or else one that suits the model."""
        if {"window", "bit_depth"} & self.given.keys() and (asked := asked_window(self.settings())):
            return asked
        if self.pairing is None:
            return choose_input_window(ranges, self.window())
        return choose_input_window(ranges, Window.parse(self.pairing.window) if self.pairing.window else None)

    def window(self) -> Window | None:
        """That of the deep and float training images, if there were any."""
        asked = asked_window(self.settings())
        if self.run is None or self.run.source.data_rules > 1:
            return asked
        with suppress(DataUnavailable):  # Version 1 did not store a window that it had worked out from the data.
            return asked or self.reference().data.train.window
        return None

    def reference(self, *, even_if_changed: bool = False) -> Reference:
        """The training images, to compare samples with or to fit to."""
        if (
            self.run
            and self.run.source.data_rules < DATA_RULES
            and self.given.get("split") in (None, self.run.source.split)
        ):
            self._require_data()
            if data_of_run := self._runs_data(False, required=False):
                return Reference(data_of_run, False, self.run.augment)
        data = self._training_data(self.settings(), labelled=False, may_carve=self.run is not None)
        is_other = self.run is not None and not self._is_runs(data, self.settings())
        if is_other and not (self.is_named or even_if_changed):
            raise self._changed(data)
        if is_other:  # Any of these images may have been trained on.
            data = self._training_data(self.settings(), labelled=False, may_carve=False)
        return Reference(data, is_other, self.run.augment if self.run else ())

    def scored(self, labelled: bool = False, limit: int | None = None) -> Scored:
        """The first `limit` images of the split to score."""
        self._require_data()
        split = self.given.get("split")
        data = self._runs_data(labelled, required=split == CARVED or not self.is_named) if self.run else None
        if data is None:
            images = self._images(split, labelled, limit)
            may_be_seen = split == CARVED or self.is_runs_place
            return Scored(images, "the model may have been trained on them" if may_be_seen else None)
        images = self._split(data, split, labelled, limit)
        seen = int(np.isin(images.hashes, data.train.hashes).sum())
        return Scored(images, f"the model was trained on {seen} of them" if seen else None)

    def _runs_data(self, labelled: bool, required: bool) -> TrainingData | None:
        """The data as the run had it, or None if this is other data."""
        assert self.run is not None
        settings = self.settings(split=self.run.source.split, data_rules=self.run.source.data_rules)
        if required:
            data = self._training_data(settings, labelled)
            if not self._is_runs(data, settings):
                raise self._changed(data)
            return data
        with suppress(ValueError):  # Other data need have no training split that can be read.
            size = training_size(settings, self.tables)
            # Data of quite another size is not the run's, and so need not be decoded.
            if settings.crop == "random" or self.run.num_images <= size <= 2 * self.run.num_images:
                data = self._training_data(settings, labelled)
                return data if self._is_runs(data, settings) else None
        return None

    def _split(self, data: TrainingData, split: str | None, labelled: bool, limit: int | None) -> ImageSet:
        if split == CARVED and data.held_out is None:
            raise UserError("The run held no images out, as there were too few. Leave --split out.")
        if data.held_out and data.held_out.split == CARVED and split in (None, CARVED):
            return data.held_out.select(slice(limit))
        if data.held_out and split == CARVED:
            split = data.held_out.split
        elif split is None:
            present = open_splits(self.settings(), self.tables)
            unseen = (name for name in named_for(HELD_OUT_SPLITS[::-1], present) if name != data.train.split)
            split = next(unseen, data.train.split)
        return self._images(split, labelled, limit)

    def _images(self, split: str | None, labelled: bool, limit: int | None) -> ImageSet:
        settings = self.settings(split=split)
        return load_images(
            settings, self.tables, shape=self.shape, labelled=labelled, limit=limit, pairing=self.pairing
        )

    def _require_data(self) -> None:
        is_placed = self.run is not None and self.run.source.dataset not in (IN_MEMORY, UNKNOWN)
        if not (is_placed or self.is_named or self.tables is not None):
            raise DataUnavailable("There is no record of where the training images are. Give them as --dataset.")

    def _training_data(self, settings: SourceSettings, labelled: bool, may_carve: bool = True) -> TrainingData:
        self._require_data()
        try:
            return load_training_data(
                settings, self.tables, shape=self.shape, labelled=labelled, pairing=self.pairing, may_carve=may_carve
            )
        except (ValueError, OSError) as error:
            if self.given or self.is_named:  # Then the mistake may be in what was given.
                raise
            cause = one_line(error, None)
            raise DataUnavailable(f"The run's data cannot be read. If it has moved, add --dataset.\n{cause}") from None

    def _is_runs(self, data: TrainingData, settings: SourceSettings) -> bool:
        assert self.run is not None
        train = data.train.as_formerly_read()
        unlabelled = replace(train, labels=np.full_like(train.labels, -1), class_names=[])
        # Version 1 stored the digest that also covers the order, and the labels of a conditional run.
        digests = [data.train.content_digest, unlabelled.digest]
        if self.run.labelled:
            with suppress(ValueError):
                digests.append(self._training_data(settings, labelled=True).train.as_formerly_read().digest)
        return self.run.digest in digests

    def _changed(self, data: TrainingData) -> DataUnavailable:
        assert self.run is not None
        counts = f"{self.run.num_images} then, {len(data.train)} now"
        return DataUnavailable(
            f"The images in {self.settings().dataset or 'the data'} are not those that the model was trained on "
            f"({counts}), or were read in another way, so it is not known which of them it has seen.\n"
            "Point --dataset at an unchanged copy. To use these as other data, give --dataset and no --split."
        )
