"""From what `--dataset` names to its splits."""

import glob
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from datasets import Dataset, are_progress_bars_disabled, disable_progress_bars, enable_progress_bars, load_from_disk
from datasets.exceptions import DatasetGenerationError
from pyarrow.parquet import read_schema

from ddpm_hf.config.locations import hub_id
from ddpm_hf.config.settings import SourceSettings
from ddpm_hf.data import layouts, version1
from ddpm_hf.data.arrays import array_splits, holds_one_picture
from ddpm_hf.data.folders import (
    find_images,
    folder_splits,
    has_more_in_zips,
    list_files,
    list_members,
    on_disk,
    open_pictures,
    unzipped,
)
from ddpm_hf.data.given import Tables
from ddpm_hf.data.hub import HubDataset
from ddpm_hf.data.layouts import SplitOf, group_by_split
from ddpm_hf.data.outputs import drawn_samples, our_files
from ddpm_hf.data.source import Source, Splits, map_splits
from ddpm_hf.data.stacks import expand_stacks
from ddpm_hf.data.tables import table_source
from ddpm_hf.errors import UserError, listing

EMBEDDED = Path(__file__).parent / "fashion_mnist" / "train.parquet"
EMBEDDED_NAME = "a sample of Fashion-MNIST (Zalando SE)"


def open_splits(settings: SourceSettings, tables: Tables | None = None) -> Splits:
    """The splits of `tables`, or else of `settings.dataset`. Data without splits is all "train"."""
    splits = _open_sources(settings, tables)
    return map_splits(splits, expand_stacks) if settings.data_rules > 2 else splits


def _open_sources(settings: SourceSettings, tables: Tables | None) -> Splits:
    if tables is None and (repo := hub_id(settings.dataset)):
        return HubDataset(repo, settings).splits()
    settings.refuse(["dataset_config", "dataset_revision"], "on a dataset that is not on the Hub")
    if tables is not None:
        return _of_tables(tables, settings)
    if settings.dataset is None:
        return {"train": replace(_open_file(EMBEDDED, settings)["train"], name=EMBEDDED_NAME)}
    path = Path(settings.dataset).absolute()
    if not path.exists():
        raise UserError(f"There is no {path}. Give a path that exists, or a Hub id such as uoft-cs/cifar10.")
    return _open_file(path, settings) if path.is_file() else _open_folder(path, settings)


def _of_tables(tables: Dataset | Mapping[str, Dataset | Source], settings: SourceSettings) -> Splits:
    splits = {"train": tables} if isinstance(tables, Dataset) else tables
    return {
        str(name): table_source(split, settings) if isinstance(split, Dataset) else split
        for name, split in splits.items()
    }


def _split_reader(settings: SourceSettings) -> SplitOf:
    return version1.split_of if settings.data_rules == 1 else layouts.split_of


def _open_file(path: Path, settings: SourceSettings) -> Splits:
    match path.suffix.lower():
        case ".npy" | ".npz" if not holds_one_picture(path):
            return array_splits(path, settings, _split_reader(settings))
        case ".parquet":
            # A file that the user points at is theirs to train on, but it also answers to the split in its name.
            is_named = settings.split and settings.split == _split_reader(settings)(path.name)
            return _of_tables({str(settings.split) if is_named else "train": _parquet([path])}, settings)
        case ".zip":
            return open_pictures(path, list_members(path, settings), settings)
        case _:
            return open_pictures(path, {path.name: str(path)}, settings)


def _open_folder(path: Path, settings: SourceSettings) -> Splits:
    if (path / "dataset_dict.json").exists() or all((path / f).exists() for f in ("state.json", "dataset_info.json")):
        return _of_tables(_saved(path), settings)
    found = list(list_files(path))
    ours = our_files(path, found)
    files = on_disk(path, [file for file in found if file not in ours])
    left_out = sorted(file for file in ours if file.endswith((".png", ".tif")))
    notes = [f"Left out {len(left_out)} image(s) that ddpm-hf wrote: {listing(left_out, 3)}."] if left_out else []
    images = find_images(files, settings)
    parquet = [file for file in files if file.lower().endswith(".parquet") and not Path(file).name.startswith("._")]
    if parquet:
        pictures = [image for image in images if not image.lower().endswith(".npy")]
        if not pictures:
            groups = group_by_split(parquet, _split_reader(settings))
            return _of_tables({split: _parquet([path / f for f in group]) for split, group in groups.items()}, settings)
        if any(_holds_images(path / file) for file in parquet):
            raise UserError(
                f"{path} holds both Parquet images ({listing(parquet, 2)}) and image files ({listing(images, 2)}). "
                "Point --dataset at one kind, or move the other away."
            )
    samples = [name for name in drawn_samples(path) if (path / name).is_file()]
    if samples and set(images) <= set(samples):  # A folder of nothing but samples is meant as data.
        return folder_splits(files | on_disk(path, samples), samples, settings, [])
    arrays = [file for file in files if file.lower().endswith((".npy", ".npz"))]
    if len(arrays) == 1 and set(images) <= set(arrays):
        return _open_file(path / arrays[0], settings)
    if images and settings.data_rules > 1 and has_more_in_zips(files, images, settings):
        raise UserError(
            f"{path} holds both image files ({listing(images, 2)}) and zips that have more.\n"
            "Point --dataset at one kind, or move the other away."
        )
    if images:
        return folder_splits(files, images, settings, notes)
    return open_pictures(path, unzipped(files, settings), settings)


def _saved(path: Path) -> Tables:
    try:
        return load_from_disk(str(path))
    except ValueError as error:
        raise UserError(f"The saved dataset {path} is damaged ({error}). Save or copy it again.") from None


def _parquet(paths: list[Path]) -> Dataset:
    was_quiet = are_progress_bars_disabled()
    disable_progress_bars()  # Its bar calls every split "train".
    try:
        return Dataset.from_parquet([glob.escape(str(path)) for path in paths])
    except (ValueError, TypeError, DatasetGenerationError) as error:
        raise UserError(f"Cannot read {listing(list(map(str, paths)), 3)}: {error.__cause__ or error}") from None
    finally:
        if not was_quiet:
            enable_progress_bars()


def _holds_images(parquet: Path) -> bool:
    """As opposed to metadata about the image files beside it."""
    return "binary" in str(read_schema(parquet).remove_metadata())
