"""Windows of large pictures, at the pictures' own scale. A picture stays on disk, and only a patch's rows are read."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ddpm_hf.data.imageset import ImageSet


@dataclass(frozen=True, eq=False, kw_only=True)
class Patches(ImageSet):
    """As a set of images, these are the tiles that cover the pictures. Training draws from anywhere in them."""

    corners: np.ndarray
    """Each tile's top and left. Its row in the table is its picture's."""

    @classmethod
    def covering(cls, pictures: ImageSet) -> Patches:
        """The last tiles down and across lie flush with the edge."""
        patch = np.array(pictures.shape[1:])
        grids = [
            np.minimum(np.indices(-(-size // patch)).reshape(2, -1).T * patch, size - patch)
            for size in pictures.sizes[pictures.rows]
        ]
        tiles = pictures.select(np.repeat(np.arange(len(grids)), list(map(len, grids))))
        return cls._at(tiles, np.concatenate(grids))

    @classmethod
    def _at(cls, tiles: ImageSet, corners: np.ndarray) -> Patches:
        values = {field.name: getattr(tiles, field.name) for field in fields(tiles)}
        values["inputs"] = tiles.inputs and cls._at(tiles.inputs, corners)
        return cls(**values, corners=corners)

    def __getitem__(self, indices: Any) -> Tensor:
        return self._cut(self.rows[indices], self.corners[indices])

    def for_training(self, indices: np.ndarray, places: np.ndarray) -> Tensor:
        """A picture comes up once for each of its tiles, so that all pixels count about the same."""
        rows = self.rows[indices]
        return self._cut(rows, (places * (self.sizes[rows] - self.shape[1:] + 1)).astype(np.int64))

    def read_with_surroundings(self, indices: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return each tile centered in a region of twice its size, and a mask of the pixels inside the image."""
        channels, height, width = self.shape
        rows = self.rows[indices]
        regions = np.empty((len(rows), channels, 2 * height, 2 * width), np.uint8)
        validity = np.empty((len(rows), 1, 2 * height, 2 * width), bool)
        tiles = zip(self.stored(rows), self.sizes[rows], self.corners[indices], strict=True)
        for index, (pixels, size, (top, left)) in enumerate(tiles):
            y = np.arange(2 * height)[:, None] + top - height // 2
            x = np.arange(2 * width) + left - width // 2
            clipped_y, clipped_x = y.clip(0, size[0] - 1), x.clip(0, size[1] - 1)
            regions[index] = pixels.reshape(channels, *size)[:, clipped_y, clipped_x]
            validity[index] = (y == clipped_y) & (x == clipped_x)
        return torch.from_numpy(regions), torch.from_numpy(validity)

    def find_overlaps(self, first_indices: np.ndarray, second_indices: np.ndarray) -> np.ndarray:
        """Return a boolean matrix of the pairs of tiles that share pixels."""
        offsets = np.abs(self.corners[first_indices, None] - self.corners[second_indices])
        return (self.rows[first_indices, None] == self.rows[second_indices]) & (offsets < self.shape[1:]).all(2)

    def select(self, indices: Any, split: str | None = None) -> Patches:
        chosen: Any = super().select(indices, split)
        return replace(chosen, corners=self.corners[indices])

    @property
    def names(self) -> list[str]:
        return [f"{name} at {top},{left}" for name, (top, left) in zip(super().names, self.corners, strict=True)]

    @property
    def hashes(self) -> np.ndarray:
        """Of the picture and the place in it."""
        return super().hashes ^ (self.corners[:, 0] << 32 | self.corners[:, 1])

    @cached_property
    def num_pictures(self) -> int:
        return len(np.unique(self.rows))

    def _cut(self, rows: np.ndarray, corners: np.ndarray) -> Tensor:
        channels, height, width = self.shape
        batch = np.empty((len(rows), *self.shape), np.uint8)
        for out, pixels, size, (top, left) in zip(batch, self.stored(rows), self.sizes[rows], corners, strict=True):
            out[:] = pixels.reshape(channels, *size)[:, top : top + height, left : left + width]
        return torch.from_numpy(batch)
