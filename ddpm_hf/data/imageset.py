"""Decoded images of one shape, which stay on disk until a batch is asked for."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from xxhash import xxh3_128_hexdigest

from ddpm_hf.data.window import Window
from ddpm_hf.images import Shape, even_indices
from ddpm_hf.pairing import Pairing
from ddpm_hf.storage.reports import DataSummary

_BATCH_BYTES = 8 * 2**20


@dataclass(frozen=True, eq=False)
class ImageSet:
    table: Dataset
    rows: np.ndarray
    """Each image's row in `table`."""
    shape: Shape
    split: str
    labels: np.ndarray
    """Each image's index in `class_names`, or −1 for no class."""
    class_names: list[str]
    notes: list[str]
    """What was done to the images that the user should know."""
    resized: bool
    unreadable: list[str]
    origin: dict[str, str | None]
    """The data's `name`, `hub_id` and `revision`, as they may be published: never a path."""
    window: Window | None = None
    """What deep and float images were scaled by, if there were any."""
    former_table: Dataset | None = None
    """For a run of format version 1, the images as that read them."""
    inputs: ImageSet | None = None
    """For pairs, each image's input, of the same height and width."""
    pairing: Pairing | None = None
    has_alpha: bool = False
    """Whether the last channel is alpha."""
    stack_ids: np.ndarray | None = None
    """If some images are the pages of one file: the file of each row of `table`."""

    @classmethod
    def of_table(cls, table: Dataset, shape: Shape) -> ImageSet:
        """Images that came from no dataset."""
        rows = np.arange(len(table))
        return cls(table, rows, shape, "samples", np.full_like(rows, -1), [], [], False, [], {})

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: Any) -> Tensor:
        """A uint8 batch, for a slice or an array of indices."""
        rows = self.rows[indices]
        batch = np.empty((len(rows), *self.shape), np.uint8)
        for out, pixels in zip(batch, self.stored(rows), strict=True):
            out.reshape(-1)[:] = pixels
        return torch.from_numpy(batch)

    def for_training(self, indices: np.ndarray, places: np.ndarray) -> Tensor:
        """A batch. Each image has two `places` in [0, 1), for a set that cuts it from a larger picture."""
        return self[indices]

    def stored(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """The flat bytes of these rows of the table, still on disk."""
        chunks, starts = self._chunks
        places = starts.searchsorted(rows, "right") - 1
        for chunk, index in zip(places.tolist(), (rows - starts[places]).tolist(), strict=True):
            offsets, data = chunks[chunk]
            yield data[offsets[index] : offsets[index + 1]]

    @cached_property
    def sizes(self) -> np.ndarray:
        """The height and width of each row of the table."""
        return np.stack([self.table.data.column(side).to_numpy() for side in ("height", "width")], 1).astype(np.int64)

    @cached_property
    def _chunks(self) -> tuple[list[tuple[np.ndarray, np.ndarray]], np.ndarray]:
        """Each chunk's offsets and bytes, and its first row. Taking a cell through Arrow would copy all of it."""
        chunks = self.table.data.column("pixels").chunks
        buffers = [chunk.buffers()[1:] for chunk in chunks]
        views = [(np.frombuffer(offsets, np.int32), np.frombuffer(data, np.uint8)) for offsets, data in buffers]
        return views, np.cumsum([0, *map(len, chunks)])

    def batches(self, size: int | None = None) -> Iterator[Tensor]:
        size = size or max(1, _BATCH_BYTES // int(np.prod(self.shape)))
        return (self[start : start + size] for start in range(0, len(self), size))

    def examples(self) -> Iterator[tuple[Tensor, str | None]]:
        """Each image with the name of its class."""
        images = (image for batch in self.batches() for image in batch)
        return zip(images, (self.class_names[i] if i >= 0 else None for i in self.labels), strict=True)

    def select(self, indices: Any, split: str | None = None) -> ImageSet:
        inputs = None if self.inputs is None else self.inputs.select(indices)
        chosen: dict[str, Any] = {"rows": self.rows[indices], "labels": self.labels[indices], "inputs": inputs}
        return replace(self, **chosen, split=split or self.split)

    def as_formerly_read(self) -> ImageSet:
        return self if self.former_table is None else replace(self, table=self.former_table, former_table=None)

    def distinct(self) -> ImageSet:
        """Without exact repeats."""
        return self.select(self.first_occurrences())

    def first_occurrences(self) -> np.ndarray:
        return np.sort(np.unique(self.hashes, return_index=True)[1])

    def evenly_spaced(self, count: int) -> ImageSet:
        """At most `count` images from all through the set, which may be sorted by class."""
        return self.select(even_indices(len(self), count))

    @property
    def names(self) -> list[str]:
        return self.table.data.column("name").take(self.rows).to_pylist()

    @property
    def hashes(self) -> np.ndarray:
        return self.table.data.column("hash").to_numpy()[self.rows]

    def describe(self) -> DataSummary:
        """What a report says of these images."""
        return DataSummary(
            name=self.origin["name"],
            hub_id=self.origin["hub_id"],
            split=self.split,
            num_images=len(self),
            digest=self.digest,
            resized=self.resized,
        )

    @cached_property
    def digest(self) -> str:
        """Depends on the pixels, their order, labels and inputs, and not on where the data is kept."""
        described = repr((self.shape, self.class_names)).encode()
        if self.inputs is not None:
            described += self.inputs.digest.encode()
        return xxh3_128_hexdigest(described + self.hashes.tobytes() + self.labels.tobytes())[:16]

    @cached_property
    def content_digest(self) -> str:
        """Depends on which pictures there are, and not on their names, order or labels."""
        return xxh3_128_hexdigest(repr(self.shape).encode() + np.unique(self.hashes).tobytes())[:16]
