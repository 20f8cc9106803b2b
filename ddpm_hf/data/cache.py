"""Surveying and decoding a source once, into memory-mapped tables in the `datasets` cache."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import batched, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from datasets import Dataset
from datasets import config as datasets_config
from filelock import FileLock
from xxhash import xxh3_64_intdigest

from ddpm_hf.data.decoding import Decoding, Header, read_header
from ddpm_hf.data.formats import Raw, Unreadable
from ddpm_hf.data.formats.dicom import DECODER_MODULES
from ddpm_hf.data.parallel import map_in_order
from ddpm_hf.data.source import Source, fingerprint
from ddpm_hf.errors import one_line
from ddpm_hf.runtime.messages import tracked
from ddpm_hf.storage.writer import OutputFile

# Raise this when decoding changes, so that older caches are not used.
VERSION = 3
_WRITE_BYTES = 32 * 2**20
_SPOOLED_PER_WRITE = 64
_ARROW_TYPES = {int: "int32", bool: "bool", tuple[float, ...]: pyarrow.list_(pyarrow.float64())}
_HEADER_COLUMNS = {name: _ARROW_TYPES[kind] for name, kind in Header.__annotations__.items()}
_PIXEL_COLUMNS = {
    "name": "string",
    "pixels": "binary",
    "height": "int32",
    "width": "int32",
    "hash": "int64",
    "error": "string",
}


def cache_folder(purpose: str) -> Path:
    folder = Path(datasets_config.HF_DATASETS_CACHE) / f"ddpm_hf-{purpose}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def cached_file(purpose: str, name: str, write: Callable[[Path], object]) -> Path:
    """It is written once, whole or not at all, however many processes ask for it."""
    path = cache_folder(purpose) / name
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            with OutputFile(path, [path.suffix], overwrite=False).stage() as draft:
                write(draft)
    return path


def write_table(rows: Iterable[dict[str, Any]], schema: pyarrow.Schema, rows_per_write: int, path: Path) -> None:
    with pyarrow.OSFile(str(path), "wb") as file, pyarrow.ipc.new_stream(file, schema) as stream:
        for part in batched(rows, rows_per_write, strict=False):
            stream.write(pyarrow.RecordBatch.from_pylist(list(part), schema))


def survey(source: Source) -> Dataset:
    """Each image's `Header`, which is all zeros if it cannot be read."""

    def row(name: str, raw: Raw) -> dict[str, Any]:
        try:
            return read_header(raw)._asdict()
        except Unreadable:
            return Header()._asdict()

    return _table(source, row, _HEADER_COLUMNS, "survey", rows_per_write=10_000)


def measure(source: Source, function: Callable[[Raw], int]) -> np.ndarray:
    """A number for each image."""
    table = _table(
        source, lambda _, raw: {"n": function(raw)}, {"n": "int64"}, function.__name__, rows_per_write=10_000
    )
    return table.data.column("n").to_numpy()


def collect_distinct(source: Source, function: Callable[[Raw], list[int]]) -> np.ndarray:
    """Return the sorted union of the integers that `function` gives for the images."""
    columns = {"values": pyarrow.list_(pyarrow.int64())}
    table = _table(source, lambda _, raw: {"values": function(raw)}, columns, function.__name__, rows_per_write=1000)
    return np.unique(table.data.column("values").combine_chunks().flatten().to_numpy())


def decode(
    source: Source, read: Callable[[Raw, Decoding], np.ndarray], decoding: Decoding, largest: int | None = None
) -> Dataset:
    """Each image's name, its pixels and their hash, or why it has none. Whole pictures have up to `largest` pixels."""

    def row(name: str, raw: Raw) -> dict[str, Any]:
        name = name.encode(errors="replace").decode()  # A file name need not be valid Unicode.
        try:
            return _pixel_row(name, read(raw, decoding))
        except Unreadable as error:
            return {"name": name, "pixels": b"", "height": 0, "width": 0, "hash": 0, "error": one_line(error)}

    channels, height, width = decoding.shape
    rows_per_write = max(1, _WRITE_BYTES // (channels * (largest or height * width)))
    return _table(source, row, _PIXEL_COLUMNS, read.__module__, read.__name__, decoding, rows_per_write=rows_per_write)


def spool(batches: Iterable[np.ndarray], path: Path) -> Dataset:
    """A table like `decode`'s of images that are already pixels, in a file of the caller's and not in the cache."""
    rows = (_pixel_row("", pixels) for batch in batches for pixels in batch)
    write_table(rows, pyarrow.schema(_PIXEL_COLUMNS.items()), _SPOOLED_PER_WRITE, path)
    return Dataset.from_file(str(path))


def _pixel_row(name: str, pixels: np.ndarray) -> dict[str, Any]:
    data = pixels.tobytes()
    _, height, width = pixels.shape
    return {
        "name": name,
        "pixels": data,
        "height": height,
        "width": width,
        "hash": xxh3_64_intdigest(data) >> 1,
        "error": None,
    }


def _table(
    source: Source, row: Callable[[str, Raw], dict[str, Any]], columns: dict[str, Any], *key: Any, rows_per_write: int
) -> Dataset:
    def rows() -> Iterator[dict[str, Any]]:
        items = islice(source.items(), source.size)
        yield from tracked(map_in_order(lambda item: row(*item), items), "Reading images", source.size)

    decoders = [module for module in DECODER_MODULES if find_spec(module)]
    name = f"{fingerprint(VERSION, decoders, source.fingerprint, source.size, *key)}.arrow"
    path = cached_file("images", name, partial(write_table, rows(), pyarrow.schema(columns.items()), rows_per_write))
    return Dataset.from_file(str(path))
