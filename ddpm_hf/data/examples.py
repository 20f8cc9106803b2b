"""Images that are scored in Python exactly as they are: never resized, and never converted to other colours."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ddpm_hf.data.decoding import read_values
from ddpm_hf.data.formats import Raw
from ddpm_hf.data.formats.colour import to_srgb
from ddpm_hf.data.given import as_picture, examples, is_plain_table
from ddpm_hf.data.imageset import ImageSet
from ddpm_hf.data.inputs import made_input, stretched
from ddpm_hf.data.label_maps import encode_labels
from ddpm_hf.data.source import choose_column
from ddpm_hf.data.tables import image_column, table_items
from ddpm_hf.data.window import BYTES, MIN_LEVELS, UNIT_RANGES, Window, evident_window, measure_ranges
from ddpm_hf.errors import UserError
from ddpm_hf.images import Shape, channels_first, to_pixels
from ddpm_hf.pairing import LabelSet, Pairing


def strict_examples(
    images: Any, shape: Shape, labels: Any = None, window: str | None = None, label_set: LabelSet | None = None
) -> Iterator[tuple[Tensor, Any]]:
    """(uint8 image, class) pairs, read as they are needed. `window` is the model's, for values other than bytes."""
    pairs: Iterable[tuple[Tensor, Any]]
    if isinstance(images, ImageSet):
        pairs = ((to_pixels(image, shape), label) for image, label in images.examples())
    elif label_set:
        label_maps = (channels_first(picture, shape).transpose(1, 2, 0) for picture in _pictures(images, shape))
        pairs = ((torch.tensor(encode_labels(pixels, label_set)).permute(2, 0, 1), None) for pixels in label_maps)
    else:
        arrays = (channels_first(picture, shape) for picture in _pictures(images, shape))
        pairs = ((torch.tensor(pixels), None) for pixels in _as_bytes(arrays, Window.parse(window) if window else None))
    if isinstance(labels, Iterable) and not isinstance(labels, str):
        return _relabelled(pairs, labels)
    return iter(pairs) if labels is None else ((image, labels) for image, _ in pairs)


def with_input_pixels(
    pairs: Iterable[tuple[Tensor, Any]], inputs: Any, pairing: Pairing, shape: Shape
) -> Iterator[tuple[Tensor, Any, Tensor]]:
    """Each (image, class) with its input as the network sees it. Without `inputs`, they are made if they can be."""
    if inputs is None:
        if pairing.made_by is None:
            raise UserError("This model scores an image given another. Pass those as inputs.")
        for pixels, label in pairs:
            made = made_input(pixels.permute(1, 2, 0).numpy(), pairing.made_by)
            yield pixels, label, torch.tensor(made).permute(2, 0, 1)
        return
    gain = 1 if isinstance(inputs, ImageSet) else pairing.gain
    given = strict_examples(
        inputs, (pairing.channels, *shape[1:]), window=pairing.window, label_set=pairing.input_labels
    )
    for pair, partner in zip_longest(pairs, given):
        if pair is None or partner is None:
            raise UserError("The numbers of inputs and of images differ. Pass one input for each image.")
        yield pair[0], pair[1], torch.tensor(stretched(partner[0].numpy(), gain))


def _relabelled(pairs: Iterable[tuple[Any, Any]], labels: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    for pair, label in zip_longest(pairs, labels, fillvalue=...):
        if pair is ... or label is ...:
            raise UserError("The numbers of classes and of images differ. Pass one class, or one for each image.")
        yield pair[0], label


def _pictures(images: Any, shape: Shape) -> Iterator[Any]:
    if isinstance(images, str | Path | dict):
        raise UserError("Pass images or one split of a dataset. `ddpm_hf.data.load_images` reads paths.")
    if is_plain_table(images):
        yield from (_decoded(raw) for _, raw in table_items(images, image_column(images)))
        return
    if isinstance(images, Tensor | np.ndarray) and images.ndim < 4:
        is_grey_batch = shape[0] == 1 and images.ndim == 3 and tuple(images.shape[1:]) == shape[1:]
        images = list(images) if is_grey_batch else [images]
    for example in examples(images):
        pictures = {column: as_picture(column, value) for column, value in example.items()}
        found = [column for column, picture in pictures.items() if picture is not None]
        if len(found) > 1:
            raise UserError(f"Each example has several pictures: {', '.join(found)}. Pass only those to score.")
        column = choose_column("image", None, found, list(example))
        picture = pictures[column]
        yield torch.as_tensor(picture) if isinstance(example[column], Tensor) else _decoded(picture)


def _decoded(raw: Raw) -> Any:
    is_deep = isinstance(raw, Image.Image) and (raw.mode == "F" or raw.mode.startswith("I"))
    if isinstance(raw, Image.Image) and not is_deep:
        return to_srgb(ImageOps.exif_transpose(raw))
    if isinstance(raw, np.ndarray):
        return raw
    return read_values(raw, in_srgb=True).stacked()


def _as_bytes(arrays: Iterator[np.ndarray], window: Window | None) -> Iterator[np.ndarray]:
    for array in arrays:
        if array.dtype == np.uint8:
            yield array
        elif window:
            _check_units(array.transpose(1, 2, 0), window)
            yield window.to_bytes(array.transpose(1, 2, 0)).transpose(2, 0, 1)
        else:  # One bright picture does not show whether the range starts at 0 or at −1.
            rest = [array, *arrays]
            yield from _as_bytes(iter(rest), _evident_window(rest))


def _check_units(pixels: np.ndarray, window: Window) -> None:
    """A window other than a unit range may be meant to clip, but not to leave one level."""
    ranges = measure_ranges(pixels)
    low, high = ranges.pool()
    is_rescaled = low < high and UNIT_RANGES[1].holds(low, high) and window.count_levels(ranges).max() < MIN_LEVELS
    if not window.holds(low, high) if window in UNIT_RANGES else is_rescaled or window.is_saturated_by(ranges):
        raise UserError(
            f"For this model {window.describe()}, and an image runs from {low:g} to {high:g}. "
            "Scale it so, or pass uint8."
        )


def _evident_window(arrays: list[np.ndarray]) -> Window:
    low, high = float(np.min([array.min() for array in arrays])), float(np.max([array.max() for array in arrays]))
    window = evident_window(low, high)
    if window is None:
        raise UserError(
            f"The model was trained on 8-bit images, and these run from {low:g} to {high:g}. "
            "Pass values in 0..255, or floats in [0, 1] or [−1, 1]."
        )
    return BYTES if arrays[0].dtype.kind in "iu" and low >= 0 else window
