"""Data that is handed over in Python. It is read once, into a table, so that a stream or a generator serves too."""

import hashlib
import io
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from datasets import ClassLabel, Dataset, DatasetDict, Features, IterableDataset, IterableDatasetDict, Value
from PIL import Image
from torch import Tensor
from torch.utils import data as torch_data

from ddpm_hf.data.cache import cache_folder, cached_file, write_table
from ddpm_hf.data.decoding import read_values
from ddpm_hf.data.formats import Values
from ddpm_hf.data.formats.array import evident_channel_axis, is_one_picture
from ddpm_hf.data.formats.encoding import encode_tiff
from ddpm_hf.data.layouts import split_of
from ddpm_hf.data.source import class_name
from ddpm_hf.errors import UserError
from ddpm_hf.runtime.messages import tracked

type Tables = Dataset | DatasetDict
type GivenImages = np.ndarray | Tensor | Image.Image | torch_data.Dataset[Any] | Iterable[Any]
# Images, or a mapping from the names of splits to them.
type GivenData = GivenImages | Mapping[str, GivenImages]
ROWS_PER_WRITE = 16
_PAIRS_ADVICE = (
    "The second item of a tuple holds labels, and got images. "
    'Pass pairs as dicts, such as {"image": target, "input": source}, with input_column="input".'
)


def as_tables(data: GivenData) -> Tables:
    if isinstance(data, Mapping):
        if not isinstance(data, DatasetDict | IterableDatasetDict) and not any(split_of(str(key)) for key in data):
            raise UserError('A dict holds splits, such as {"train": images}. Pass labels as (images, labels).')
        return DatasetDict({split: _as_table(images) for split, images in data.items()})
    return _as_table(data)


def is_plain_table(data: Any) -> bool:
    """Whether its rows are as they are stored, and not made by a transform."""
    return isinstance(data, Dataset) and data.format["type"] != "custom"


def examples(data: Any) -> Iterator[dict[str, Any]]:
    """Each example as named columns."""
    if isinstance(data, Image.Image) or (isinstance(data, np.ndarray | Tensor) and is_one_picture(tuple(data.shape))):
        data = [data]
    _reject_other_tuples(data)
    if _is_images_and_labels(data):
        data = zip(*data, strict=True)
    if isinstance(data, str | os.PathLike):
        raise UserError("A split in a dict cannot be a path. Give the folder that holds the splits' folders.")
    if isinstance(data, torch_data.DataLoader):
        raise UserError("A DataLoader gives batches. Pass its .dataset.")
    is_indexed = isinstance(data, torch_data.Dataset) and not isinstance(data, Iterable) and isinstance(data, Sized)
    if not (is_indexed or isinstance(data, Iterable)):
        raise UserError(f"The dataset must be a path, a Hub id, an array or images, not a {type(data).__name__}.")
    for example in map(data.__getitem__, range(len(data))) if is_indexed else data:
        if isinstance(example, Mapping):
            yield dict(example)
        elif isinstance(example, tuple | list) and example and not isinstance(example[0], list | int | float):
            if len(example) > 1 and _is_image_path(example[1]):
                raise UserError(_PAIRS_ADVICE)
            yield dict(zip(("image", "label"), example, strict=False))
        else:
            yield {"image": example}


def as_picture(column: str, value: Any) -> Image.Image | np.ndarray | bytes | None:
    """None for a value that is no picture, such as a label."""
    if isinstance(value, Tensor):
        array = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        return array if array.ndim > 1 else None
    if isinstance(value, list) and value and isinstance(value[0], list):
        return np.array(value)
    if isinstance(value, Mapping) and "bytes" in value:
        return value["bytes"] or Path(value["path"]).read_bytes()
    if isinstance(value, str | os.PathLike) and (column == "image" or (column == "input" and _is_image_path(value))):
        if not (path := Path(value).expanduser()).is_file():
            raise UserError(f"The images include {value!r}, which is no file. Pass pictures, or the paths of some.")
        return path.read_bytes()
    is_picture = isinstance(value, Image.Image | bytes) or (isinstance(value, np.ndarray) and value.ndim > 1)
    return value if is_picture else None


def _is_image_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and bool(Path(value).suffix) and os.path.isfile(value)  # noqa: PTH113 (never raises)


def _reject_other_tuples(data: Any) -> None:
    """Reject (images, other images) and (images, one-hot labels), which would be read as two examples."""
    if not (isinstance(data, tuple) and len(data) == 2):
        return
    images, second = data
    is_batch = isinstance(images, list | tuple) or (
        getattr(images, "ndim", 0) > 2 and not is_one_picture(tuple(images.shape))
    )
    if not (is_batch and isinstance(second, list | tuple | np.ndarray | Tensor) and len(second) == len(images) > 0):
        return
    if _is_image_path(second[0]) or isinstance(second[0], Image.Image) or np.ndim(_plain(second[0])) > 1:
        if (
            getattr(images, "ndim", 4) > 3 or getattr(second, "ndim", 4) > 3
        ):  # Two 3-D arrays may be two multi-band images.
            raise UserError(_PAIRS_ADVICE)
    elif np.ndim(_plain(second[0])) == 1:
        raise UserError(
            f"Each label has {len(second[0])} values, as if one-hot. Pass class indices, such as labels.argmax(1)."
        )


def _is_images_and_labels(data: Any) -> bool:
    is_pair = isinstance(data, tuple) and len(data) == 2 and all(isinstance(part, Sized) for part in data)
    is_pair = is_pair and not isinstance(data[0], str)  # Two paths.
    return is_pair and len(data[0]) == len(data[1]) > 0 and isinstance(_plain(data[1][0]), int | str)


def _as_table(data: Any) -> Dataset:
    if is_plain_table(data):
        return data
    # Random transforms then give the same images each time, so that a run can resume.
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        rows = examples(data)
        first = next(rows, None)
        if first is None:
            raise UserError("The dataset has no images. If it is a generator, it may have been used up.")
        features = _features(first, data)
        counted = tracked(chain([first], rows), "Taking in images", len(data) if isinstance(data, Sized) else 0)
        return _store((_cells(row, features) for row in counted), features)


def _features(example: dict[str, Any], data: Any) -> Features:
    known = dict(data.features or {}) if isinstance(data, Dataset | IterableDataset) else {}
    if isinstance(classes := getattr(data, "classes", None), list):  # As torchvision names them.
        known["label"] = ClassLabel(names=list(map(str, classes)))
    features = Features()
    for column, value in example.items():
        if as_picture(column, value) is not None:
            features[column] = Value("large_binary")
        elif isinstance(known.get(column), ClassLabel) and isinstance(_plain(value), int | None):
            features[column] = known[column]
        elif isinstance(_plain(value), int | float | str | None):
            features[column] = Value("string")
    if Value("large_binary") not in features.values():
        raise UserError("The first example holds no picture. Pass pictures, (picture, label) pairs or dicts.")
    return features


def _cells(example: dict[str, Any], features: Features) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for column, feature in features.items():
        value = example.get(column)
        if isinstance(feature, ClassLabel):
            cells[column] = _plain(value)
        else:
            cells[column] = class_name(_plain(value)) if feature.dtype == "string" else _encoded(column, value)
    return cells


def _plain(value: Any) -> Any:
    is_one_number = isinstance(value, Tensor | np.ndarray | np.generic) and value.reshape(-1).shape == (1,)
    return value.item() if is_one_number else value


def _encoded(column: str, value: Any) -> bytes | None:
    picture = as_picture(column, value)
    if isinstance(picture, Image.Image):
        values = read_values(picture, in_srgb=True)
        if values.alpha is not None:
            return encode_tiff(values)
        picture = values.light
    if not isinstance(picture, np.ndarray):
        return picture
    if isinstance(value, Tensor) and picture.ndim == 3 and evident_channel_axis(picture.shape) is None:
        return encode_tiff(Values(picture.transpose(1, 2, 0)))  # An array would not say that its channels come first.
    file = io.BytesIO()
    np.save(file, picture, allow_pickle=False)
    return file.getvalue()


def _store(rows: Iterable[dict[str, Any]], features: Features) -> Dataset:
    """In the cache, under the hash of its content, so that the same images are kept and decoded only once."""
    with TemporaryDirectory(dir=cache_folder("given")) as scratch:
        draft = Path(scratch) / "draft.arrow"
        write_table(rows, features.arrow_schema, ROWS_PER_WRITE, draft)
        with draft.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return Dataset.from_file(str(cached_file("given", f"{digest[:32]}.arrow", partial(shutil.move, draft))))
