"""A row for each image in a file beside them: `metadata.*` as `datasets` has it, or EDM's `dataset.json`."""

import csv
import json
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import product
from typing import Any

import pyarrow
from pyarrow.parquet import read_table

from ddpm_hf.data.layouts import split_of
from ddpm_hf.data.source import choose_column, class_name
from ddpm_hf.data.text import decode_text
from ddpm_hf.errors import UserError, listing, one_line

TEXT_NAMES = ("metadata.csv", "metadata.jsonl")
NAMES = (*TEXT_NAMES, "metadata.parquet", "dataset.json")
FILE_COLUMNS = (
    "file_name",
    "filename",
    "image_file_name",
    "file_path",
    "image_path",
    "image_name",
    "file",
    "image",
    "path",
)
LABEL_COLUMNS = ("label", "labels", "class", "category")
SPLIT_COLUMNS = ("split", "set", "subset", "partition")
# Spreadsheets put a title, or the name of the separator, above the header.
MOST_TITLE_LINES = 20
# Takes a line's number and what is wrong with it.
type Report = Callable[[int, str], None]


class Metadata:
    """The rows of all the files, which are given by their paths in the dataset."""

    def __init__(self, files: Mapping[str, bytes], decode: Callable[[bytes, str], str] = decode_text) -> None:
        self.files = list(files)
        self.rows: dict[str, list[dict[str, Any]]] = {}
        self.faults: list[str] = []
        """They matter only if a column is used."""
        self.directories: dict[str, str] = {}
        """That of each image's metadata file, which the paths in its row start from."""
        for file, data in files.items():
            for row in _rows(file, data, decode, self.faults):
                column = next((name for name in FILE_COLUMNS if name in row), None)
                if column and (image := str(row.pop(column) or "").strip()):
                    key = _key(posixpath.join(posixpath.dirname(file), image))
                    self.rows.setdefault(key, []).append(row)
                    self.directories[key] = posixpath.dirname(file)
        self.columns = list({name: 0 for rows in self.rows.values() for row in rows for name in row if name})

    @cached_property
    def split_column(self) -> str | None:
        cells = ((name, row.get(name)) for name in SPLIT_COLUMNS for rows in self.rows.values() for row in rows)
        return next((name for name, cell in cells if cell and split_of(str(cell))), None)

    def extract_file_columns(self, images: Sequence[str]) -> dict[str, dict[str, str]]:
        """Remove the columns whose cells are paths among `images`, and return each as a map from image to file."""
        image_by_key = {_key(image): image for image in images}
        columns: dict[str, dict[str, str]] = {}
        for key, rows in self.rows.items():
            for column, cell in rows[0].items():
                path = _key(posixpath.join(self.directories[key], cell.strip())) if isinstance(cell, str) else key
                if path != key and key in image_by_key and path in image_by_key:
                    columns.setdefault(column, {})[image_by_key[key]] = image_by_key[path]
        self.columns = [column for column in self.columns if column not in columns]
        return columns

    def has_row(self, image: str) -> bool:
        return _key(image) in self.rows

    def label_column(self, chosen: str | None, has_class_folders: bool) -> str | None:
        """None leaves the classes to the folders, where the metadata may be no more than captions."""
        named = [name for name in self.columns if name in LABEL_COLUMNS]
        if not (chosen or named) and has_class_folders:
            return None
        self._refuse_faults()
        if not self.rows:
            raise UserError(f"{listing(self.files, 3)} needs a column file_name, and one for the labels.")
        others = [name for name in self.columns if name != self.split_column]
        return choose_column(
            "label", chosen and normalize_column(chosen), others if chosen else named or others, self.columns
        )

    def values(self, column: str, images: Sequence[str]) -> list[str | None]:
        """None for an image that has no row, or an empty cell."""
        self._refuse_faults()
        if not any(_key(image) in self.rows for image in images):
            raise UserError(
                f"No row of {listing(self.files, 3)} names an image such as {images[0]}. "
                "Give each path from the metadata's folder, with its extension."
            )
        return [self._value(column, image) for image in images]

    def _refuse_faults(self) -> None:
        if self.faults:
            raise UserError(self.faults[0])

    def _value(self, column: str, image: str) -> str | None:
        values = {class_name(row.get(column)) for row in self.rows.get(_key(image), [])}
        if len(values) > 1:
            raise UserError(f"The metadata gives {image} more than one {column}. Keep one row for each image.")
        return values.pop() if values else None


def _rows(file: str, data: bytes, decode: Callable[[bytes, str], str], faults: list[str]) -> Iterator[dict[str, Any]]:
    if file.lower().endswith((".parquet", ".json")):
        try:
            yield from _read_parquet_rows(data) if file.lower().endswith(".parquet") else _read_edm_rows(data)
        except ValueError as error:
            faults.append(f"{file} cannot be read ({one_line(error)}). Save it again.")
        return
    text = decode(data, file)
    lines = re.findall(r"[^\r\n]*(?:\r\n?|\n|$)", text)
    read = _json_rows if file.lower().endswith(".jsonl") else _table_rows
    try:
        yield from read(lines, lambda line, fault: faults.append(f"{file}, line {line}, {fault}"))
    except csv.Error as error:
        faults.append(f"{file} cannot be read ({error}). Save it again as CSV.")


def _read_parquet_rows(data: bytes) -> Iterator[dict[str, Any]]:
    for row in read_table(pyarrow.BufferReader(data)).to_pylist():
        yield {normalize_column(name): value for name, value in row.items()}


def _read_edm_rows(data: bytes) -> Iterator[dict[str, Any]]:
    """The format is {"labels": [[path, label], ...]}, or null if unlabeled. nnU-Net's file has no rows."""
    match json.loads(data):
        case {"labels": list(pairs)}:
            yield from (
                {"file_name": pair[0], "label": pair[1]} for pair in pairs if isinstance(pair, list) and len(pair) == 2
            )
        case {"labels": None}:  # Its directories are shards, and must not be taken for classes.
            yield {"file_name": ".", "label": None}


def _json_rows(lines: list[str], report: Report) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line) if line.strip() else {}
            yield {normalize_column(name): value for name, value in row.items()}
        except ValueError, AttributeError:
            report(number, "is not a JSON object. Write one on each line.")


def _table_rows(lines: list[str], report: Report) -> Iterator[dict[str, Any]]:
    """The header is the line that has a column for the files, and it shows the separator."""
    for start, separator in product(range(min(len(lines), MOST_TITLE_LINES)), ",;\t|"):
        reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
        header = [normalize_column(name) for name in next(reader, [])]
        if len(header) > 1 and not set(header).isdisjoint(FILE_COLUMNS):
            break
    else:
        return
    if repeated := [name for name in header if name and header.count(name) > 1]:
        report(start + 1, f"has two columns called {repeated[0]}. Rename one.")
    for cells in reader:
        if any(cell.strip() for cell in cells[len(header) :]):
            report(start + reader.line_num, "has more cells than the header. Quote a cell that holds the separator.")
        yield dict(zip(header, cells, strict=False))


def normalize_column(name: str) -> str:
    return "_".join(unicodedata.normalize("NFC", name).lower().replace("-", " ").split())


def _key(path: str) -> str:
    """Windows writes backslashes, and macOS takes accents apart."""
    return unicodedata.normalize("NFC", posixpath.normpath(path.replace("\\", "/")))
