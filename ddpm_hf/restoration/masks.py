"""The pixels that the user's masks select for inpainting."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ddpm_hf.data.decoding import read_values
from ddpm_hf.data.formats import Raw, Unreadable, opened, read_pages
from ddpm_hf.data.label_maps import read_mask
from ddpm_hf.errors import UserError
from ddpm_hf.images import ImageLike
from ddpm_hf.restoration.canvas import Canvas
from ddpm_hf.restoration.opening import convert_to_raw

type Mask = ImageLike | str | os.PathLike[str] | MaskPages


class MaskPages:
    """One mask for every page of an image, or a stack with a page for each."""

    def __init__(self, mask: ImageLike | str | os.PathLike[str]) -> None:
        self.source = str(Path(mask).expanduser()) if isinstance(mask, str | os.PathLike) else mask
        self.name = self.source if isinstance(self.source, str) else "the mask"

    @cached_property
    def pages(self) -> list[Raw]:
        raw = self.source if isinstance(self.source, str) else convert_to_raw(self.source, 1)
        with opened(raw) as stored:
            page_count = stored.page_count
        return list(read_pages(raw, page_count))

    def select_pixels(self, image: Canvas, invert: bool) -> np.ndarray:
        """Return a boolean (height, width) array that is true where `image` is to be repainted."""
        try:
            if len(self.pages) not in (1, image.page_count):
                raise Unreadable(f"it has {len(self.pages)} pages, and {image.name} has {image.page_count}")
            page = self.pages[image.page_index % len(self.pages)]
            is_selected = read_mask(page, image.values) != invert
            values = read_values(page)
        except Unreadable as error:
            raise UserError(f"Cannot use {self.name}: {error}.") from None
        if is_selected.shape != image.size:
            mask_size, image_size = ("x".join(map(str, size)) for size in (is_selected.shape, image.size))
            raise UserError(f"The mask is {mask_size}, and {image.name} is {image_size}. Make them agree.")
        is_opaque = values.alpha is None or values.alpha.all()
        if is_opaque and np.array_equal(values.light, image.values.light):
            raise UserError(f"The mask of {image.name} is that image itself. Give a mask, such as NAME_mask.png.")
        if len(self.pages) == 1 and not is_selected.any():
            color = "black" if invert else "white"
            raise UserError(f"There is no {color} pixel in {self.name}, so nothing would be repainted.")
        return is_selected


def read_holes(
    masks: Mask | Sequence[Mask], pages: Sequence[Canvas], image_indices: Sequence[int], invert: bool
) -> list[np.ndarray]:
    """Return an array for each of `pages`, from one mask for all, one for each image, or one for each page."""
    items: list[Any] = [masks]
    if isinstance(masks, list | tuple):
        items = list(masks)
    elif isinstance(masks, np.ndarray | Tensor):
        is_stack = masks.ndim == 3 and tuple(masks.shape[1:]) == pages[0].size
        items = list(masks) if masks.ndim > 3 or is_stack else items
    indices_by_count = {image_indices[-1] + 1: image_indices, len(pages): range(len(pages)), 1: [0] * len(pages)}
    if len(items) not in indices_by_count:
        raise UserError(f"There are {len(items)} masks for {len(pages)} picture(s). Pass one, or one for each.")
    loaded = [item if isinstance(item, MaskPages) else MaskPages(item) for item in items]
    return [
        loaded[index].select_pixels(page, invert)
        for index, page in zip(indices_by_count[len(items)], pages, strict=True)
    ]
