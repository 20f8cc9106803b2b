"""The user's images as canvases, one for each page, on the scale that the model's training data had."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ddpm_hf.config.settings import SourceSettings
from ddpm_hf.data import ModelData
from ddpm_hf.data.decoding import read_values
from ddpm_hf.data.formats import Raw, Transformed, Unreadable, Values, opened, read_pages
from ddpm_hf.data.formats.array import evident_channel_axis
from ddpm_hf.data.formats.encoding import NO_METADATA
from ddpm_hf.data.formats.file_metadata import read_metadata
from ddpm_hf.data.formats.opening import translate_errors
from ddpm_hf.data.label_maps import encode_stored
from ddpm_hf.data.stacks import format_page_name
from ddpm_hf.data.window import Ranges, Window
from ddpm_hf.errors import UserError
from ddpm_hf.pairing import LabelSet, Pairing
from ddpm_hf.restoration.canvas import Canvas, Picture
from ddpm_hf.storage.record import RecordedModel
from ddpm_hf.storage.stock import ALPHA_KEY


@dataclass(frozen=True)
class ImageReader:
    """Reads the inputs of one model. For a model of pairs, those are the images that it is conditioned on."""

    channel_count: int
    choose_window: Callable[[Ranges], Window]
    background: str = "white"
    label_set: LabelSet | None = None
    has_alpha: bool = False
    """Whether the model's last channel is alpha."""

    @classmethod
    def from_model(cls, model: RecordedModel, settings: SourceSettings) -> ImageReader:
        """`settings` may hold a window."""
        data = ModelData.of(model, settings)
        background = data.settings().background
        if pairing := Pairing.of(model.unet.config):
            return cls(pairing.channels, data.choose_window, background, pairing.input_labels)
        return cls(model.image_shape[0], data.choose_window, background, has_alpha=ALPHA_KEY in model.unet.config)

    def read_pages(self, image: Picture) -> Iterator[Canvas]:
        """Yield a canvas for each page of a file, or one for an image in memory."""
        if isinstance(image, Canvas):
            yield image
            return
        is_file = isinstance(image, str | os.PathLike)
        name = file_name = os.path.expanduser(image) if is_file else "the image"  # type: ignore[arg-type]  # noqa: PTH111
        try:
            raw = file_name if is_file else convert_to_raw(image, self.channel_count)
            with opened(raw) as stored:
                page_count = stored.page_count
            with translate_errors(raw):
                metadata = read_metadata(file_name) if is_file else NO_METADATA
            for index, page in enumerate(read_pages(raw, page_count)):
                name = format_page_name(file_name, index, page_count)
                values = self._decode(page)
                has_alpha_channel = self._is_alpha_modeled(values)
                yield Canvas.from_values(
                    _stack_alpha(values) if has_alpha_channel else values,
                    self.choose_window,
                    name=name,
                    background=self.background,
                    metadata=metadata,
                    page_index=index,
                    page_count=page_count,
                    has_alpha_channel=has_alpha_channel,
                )
        except Unreadable as error:
            raise UserError(f"Cannot use {name}: {error}.") from None

    def _decode(self, page: Raw) -> Values:
        if self.label_set:
            return read_values(Transformed(page, partial(encode_stored, self.label_set)))
        return read_values(page)

    def _is_alpha_modeled(self, values: Values) -> bool:
        return (self.has_alpha or values.alpha is not None) and values.light.shape[2] + 1 == self.channel_count


def _stack_alpha(values: Values) -> Values:
    pixels = values.light
    if values.alpha is not None:
        return Values(values.stacked())
    return Values(
        np.dstack([pixels, np.full_like(pixels[..., 0], 1 if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max)])
    )


def convert_to_raw(image: object, channel_count: int) -> Raw:
    """Convert an image in memory. `channel_count` decides which axis of an ambiguous array holds the channels."""
    if isinstance(image, Tensor):
        array = (image.float() if image.dtype == torch.bfloat16 else image).numpy(force=True)
        is_first = array.ndim == 3 and (len(array) == channel_count or evident_channel_axis(array.shape) != 2)
        return _convert_array(array.transpose(1, 2, 0) if is_first else array, channel_count)
    if isinstance(image, np.ndarray):
        return _convert_array(image, channel_count)
    if not isinstance(image, Image.Image):
        raise Unreadable(f"it is a {type(image).__name__}; pass a PIL image, an array, a tensor or a path")
    return image


def _convert_array(array: np.ndarray, channel_count: int) -> Values:
    is_last = array.ndim == 3 and array.shape[2] == channel_count and array.dtype.kind in "uif" and array.size
    values = Values(array) if is_last else read_values(array)
    has_alpha = values.light.shape[2] == 4 and channel_count in (1, 3)
    return Values(values.light[..., :3], values.light[..., 3]) if has_alpha else values
