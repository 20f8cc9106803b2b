"""NumPy files of many images. They are read one at a time, so that a compressed file larger than memory works."""

import math
import zipfile
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from ddpm_hf.config.settings import SourceSettings
from ddpm_hf.data import layouts
from ddpm_hf.data.formats import Unreadable
from ddpm_hf.data.formats.array import check_array, is_one_picture, is_picture, read_npy_header
from ddpm_hf.data.layouts import SplitOf, group_by_split, remove_split_words
from ddpm_hf.data.source import Labelling, Source, choose_column, class_name, fingerprint, labelling
from ddpm_hf.errors import UserError, listing


class _Array(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype
    file: IO[bytes]


@contextmanager
def _open(path: Path, key: str) -> Iterator[_Array]:
    try:
        with (path if path.suffix.lower() == ".npy" else zipfile.Path(path, f"{key}.npy")).open("rb") as file:
            yield _Array(*read_npy_header(file), file)
    except (ValueError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is not a whole NumPy file ({error}). Save it again.") from None


def holds_one_picture(path: Path) -> bool:
    if path.suffix.lower() != ".npy":
        return False
    with _open(path, "") as array:
        return is_one_picture(array.shape)


def count_rows(path: Path, key: str) -> int:
    with _open(path, key) as array:
        return array.shape[0]


def read_rows(path: Path, key: str) -> Generator[np.ndarray]:
    with _open(path, key) as array:
        count, *shape = array.shape
        if array.fortran:  # No image is in one piece, so all must be read.
            yield from np.frombuffer(array.file.read(), array.dtype).reshape(array.shape, order="F")
        else:
            size = math.prod(shape) * array.dtype.itemsize
            yield from (np.frombuffer(array.file.read(size), array.dtype).reshape(shape) for _ in range(count))


def array_splits(path: Path, settings: SourceSettings, split_of: SplitOf) -> dict[str, Source]:
    keys = ["array"]
    if path.suffix.lower() == ".npz":
        if not zipfile.is_zipfile(path):
            raise UserError(f"{path} is not a whole .npz file. Save it again.")
        keys = [member.name.removesuffix(".npy") for member in zipfile.Path(path).iterdir()]
    arrays = {}
    for key in keys:
        with _open(path, key) as arrays[key]:
            pass
    usable = [key for key, array in arrays.items() if is_picture(array.shape[1:], array.dtype)]
    if not usable:
        found = listing([f"{key}: {array.dtype} {array.shape}" for key, array in arrays.items()])
        raise UserError(f"{path} needs numbers of shape (N, H, W), (N, H, W, C) or (N, C, H, W), and holds {found}.")
    if settings.column_of_inputs:
        inputs = choose_column("input", settings.column_of_inputs, usable, keys)
        usable = [key for key in usable if key not in _find_counterparts(inputs, usable, settings)] or usable
    if settings.image_column:
        usable = _find_counterparts(choose_column("image", settings.image_column, usable, keys), usable, settings)
    groups = group_by_split(usable, split_of)
    chosen = {split: choose_column("image", None, group, keys) for split, group in groups.items()}
    return {split: _source(path, key, arrays, settings.label_column, split_of) for split, key in chosen.items()}


def _find_counterparts(key: str, keys: list[str], settings: SourceSettings) -> list[str]:
    """Return `key` and the same array of the other splits, as val_images is for train_images."""
    if settings.data_rules <= 2 or layouts.split_of(key) != "train":
        return [key]
    return [other for other in keys if layouts.split_of(other) and remove_split_words(other) == remove_split_words(key)]


def _source(path: Path, key: str, arrays: dict[str, _Array], label: str | None, split_of: SplitOf) -> Source:
    count = arrays[key].shape[0]
    try:
        check_array(arrays[key].shape[1:], arrays[key].dtype)
    except Unreadable as error:
        raise UserError(f"No image of {path} can be read: {error}.") from None

    def items() -> Iterator[tuple[str, np.ndarray]]:
        return ((f"row {row}", pixels) for row, pixels in enumerate(read_rows(path, key)))

    def labels() -> Labelling:
        columns = [name for name, array in arrays.items() if array.shape in ((count,), (count, 1))]
        fitting = [name for name in columns if arrays[name].dtype.kind in "iubUf"]
        beside = [name for name in fitting if (split_of(name) or "train") == (split_of(key) or "train")]
        likely = [name for name in beside if arrays[name].dtype.kind != "f"] or beside
        counterparts = [name for name in beside if label and remove_split_words(name) == remove_split_words(label)]
        name = choose_column("label", next(iter(counterparts), label), fitting if label else likely, list(arrays))
        with np.load(path, allow_pickle=False) as archive:
            values = archive[name].ravel().tolist()
        return labelling(list(map(class_name, values)) if arrays[name].dtype.kind == "f" else values)

    return Source(count, fingerprint(key, files=[path]), items, labels)
