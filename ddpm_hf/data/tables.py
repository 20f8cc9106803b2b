"""`datasets` tables: from the Hub, Parquet files, `save_to_disk` or Python. Columns are found by type."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from datasets import Array2D, Array3D, ClassLabel, Dataset, Image, List, Value

from ddpm_hf.config.settings import SourceSettings
from ddpm_hf.data import version2
from ddpm_hf.data.formats import InMode, Raw
from ddpm_hf.data.source import Labelling, Source, choose_column, fingerprint, labelling
from ddpm_hf.data.zips import Member


def image_column(table: Dataset, chosen: str | None = None, besides: str | None = None) -> str:
    """Beside files, arrays of other numbers than bytes are boxes or features unless they are chosen."""
    features = table.features
    arrays = [name for name, feature in features.items() if _array_type(feature)]
    files = [name for name, feature in features.items() if _holds_files(feature)]
    if files and not chosen:
        arrays = [name for name in arrays if _is_byte_array(features[name])]
    if besides:
        choose_column("input", besides, [name for name in features if _holds_pictures(features[name])], list(features))
    return choose_column("image", chosen, [name for name in files + arrays if name != besides], table.column_names)


def _holds_pictures(feature: Any) -> bool:
    return _holds_files(feature) or bool(_array_type(feature))


def _holds_files(feature: Any) -> bool:
    if isinstance(feature, Value):
        return "binary" in feature.dtype
    return isinstance(feature, Image) or (isinstance(feature, dict) and "bytes" in feature)


def _is_byte_array(feature: Any) -> bool:
    return isinstance(feature, Array2D | Array3D) and feature.dtype == "uint8"


def _array_type(feature: Any) -> str | None:
    """The type of the numbers, if each cell has two or three dimensions of them."""
    if isinstance(feature, Array2D | Array3D):
        return feature.dtype
    depth = 0
    while isinstance(feature, List):
        feature, depth = feature.feature, depth + 1
    is_number = isinstance(feature, Value) and feature.dtype.startswith(("int", "uint", "float", "bool"))
    return feature.dtype if is_number and depth in (2, 3) else None


def table_items(table: Dataset, column: str) -> Iterator[tuple[str, Raw]]:
    feature, start = table.features[column], 0
    for batch in table.select_columns(column).with_format("arrow").iter(64):
        yield from ((f"row {row}", _raw(cell.as_py(), feature)) for row, cell in enumerate(batch[column], start))
        start += len(batch)


def _raw(value: Any, feature: Any) -> Raw:
    if isinstance(value, list):
        return np.array(value, _array_type(feature))
    if isinstance(value, dict):
        value = value["bytes"] or _place(value.get("path"))
    return InMode(value, feature.mode) if isinstance(feature, Image) and feature.mode else value


def _place(link: str | None) -> str | Member | None:
    return link and (Member.of_link(link) or link)


def table_source(table: Dataset, settings: SourceSettings) -> Source:
    column = image_column(table, settings.image_column, settings.column_of_inputs)
    label = settings.label_column

    def labels() -> Labelling:
        features = table.features
        typed = [name for name, feature in features.items() if isinstance(feature, ClassLabel)]
        kinds = {name: feature.dtype for name, feature in features.items() if isinstance(feature, Value)}
        plain = [name for name, kind in kinds.items() if any(word in kind for word in ("int", "string", "bool"))]
        name = choose_column("label", label, typed + plain if label else typed or plain, table.column_names)
        values = table.select_columns(name).with_format("arrow")[:][name].to_pylist()
        if name not in typed:
            was_passed_in_python = features[column] == Value("large_binary")
            if settings.data_rules <= 2 and was_passed_in_python:
                return version2.remove_missing_numbers(labelling(values))
            return labelling(values)
        names = features[name].names
        return names, [None if value is None or value < 0 else names[value] for value in values]

    def files() -> Iterator[str]:
        """What can change under a table without changing its own fingerprint."""
        yield from (file["filename"] for file in table.cache_files)
        if isinstance(table.features[column], Image):
            for chunk in table.data.column(column).chunks:
                links = chunk.field("path").filter(chunk.field("bytes").is_null()).to_pylist()
                places = filter(None, map(_place, links))
                yield from (place.archive if isinstance(place, Member) else place for place in places)

    mark = fingerprint(table._fingerprint, column, table.features[column], files=files())
    return Source(len(table), mark, lambda: table_items(table, column), labels)
