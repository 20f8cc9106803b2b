"""What every kind of dataset is reduced to."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from ddpm_hf.data.formats import Raw, Stored, Transformed
from ddpm_hf.errors import UserError, listing

Labelling = tuple[list[str], list[str | None]]


@dataclass(frozen=True)
class Source:
    """One split of a dataset, not yet decoded."""

    size: int
    fingerprint: str
    """Changes whenever the images do."""
    items: Callable[[], Iterator[tuple[str, Raw]]]
    """Each image with a name by which the user can find it."""
    labels: Callable[[], Labelling]
    """The class names in order, and each image's class."""
    notes: tuple[str, ...] = ()
    name: str = "a local dataset"
    hub_id: str | None = None
    revision: str | None = None
    keys: Sequence[str] | None = None
    """The name by which each image is paired. Without them, images are paired by row."""
    stack_ids: Sequence[int] | None = None
    """If some images are the pages of one file: the index of each image's file."""

    def list_keys(self) -> Sequence[str]:
        return self.keys or [f"row {row}" for row in range(self.size)]

    def transform(self, function: Callable[[Stored], Stored], *cache_key: Any) -> Source:
        """Return these images with `function` applied. `cache_key` must identify it."""

        def iterate_items() -> Iterator[tuple[str, Raw]]:
            return ((name, Transformed(raw, function)) for name, raw in self.items())

        return replace(self, items=iterate_items, fingerprint=fingerprint(self.fingerprint, *cache_key))


type Splits = Mapping[str, Source]


class LazySplits(Mapping[str, Source]):
    """A split is opened, and so perhaps downloaded, when it is first asked for."""

    def __init__(self, names: Iterable[str], open_split: Callable[[str], Source]) -> None:
        self.names = list(names)
        self.open_split = cache(open_split)

    def __getitem__(self, name: str) -> Source:
        if name not in self:
            raise KeyError(name)
        return self.open_split(name)

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def map_splits(splits: Splits, function: Callable[[Source], Source]) -> Splits:
    """Apply `function` to each split when it is first used."""
    return LazySplits(splits, lambda name: function(splits[name]))


def fingerprint(*parts: Any, files: Iterable[str | Path] = ()) -> str:
    digest = xxh3_128(repr(parts).encode())
    for file in map(Path, files):
        stat = file.stat() if file.exists() else None
        digest.update(repr((str(file), stat and (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))).encode())
    return digest.hexdigest()


def choose_column(kind: str, chosen: str | None, candidates: Sequence[str], columns: Sequence[str]) -> str:
    """The one column that holds `kind` ("image" or "label"), or an error that lists what there is."""
    if chosen in candidates or (chosen is None and len(candidates) == 1):
        return chosen or candidates[0]
    if not candidates:
        raise UserError(f"No column holds {kind}s. The data has: {listing(columns)}.")
    problem = f"Several columns could hold the {kind}s" if chosen is None else f"{chosen!r} does not hold {kind}s"
    raise UserError(f"{problem}. Set --{kind}-column to one of: {listing(candidates)}.")


def class_name(cell: Any) -> str | None:
    """None for an empty cell. A column with gaps is often saved with 3.0 for 3."""
    text = "" if cell is None else unicodedata.normalize("NFC", " ".join(str(cell).split()))
    if whole := re.fullmatch(r"(-?\d+)[.,]0+", text):
        return whole[1]
    is_nan = isinstance(cell, float) and math.isnan(cell)
    return None if is_nan or text in ("", "N/A", "n/a", "#N/A") else text


def labelling(values: Sequence[Any]) -> Labelling:
    """Classes in sorted order, from plain numbers or strings."""
    names = [str(value) for value in sorted(set(values) - {None})]
    if all(re.fullmatch(r"-1|\d+", name) for name in names):
        names.sort(key=int)
    return names, [None if value is None else str(value) for value in values]
