"""A picture in its own units, of which parts are read and written in the model's. It is never converted whole."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ddpm_hf.data.decoding import Decoding, read_pixels
from ddpm_hf.data.formats import Unreadable, Values
from ddpm_hf.data.formats.encoding import NO_METADATA
from ddpm_hf.data.formats.file_metadata import FileMetadata
from ddpm_hf.data.formats.stored import check_size
from ddpm_hf.data.inputs import resized
from ddpm_hf.data.window import BYTES, NO_DATA, SLACK, Ranges, Window, window_of_picture
from ddpm_hf.errors import UserError
from ddpm_hf.images import ImageLike, describe_channels
from ddpm_hf.restoration.transparency import spread_colors

type Picture = ImageLike | str | os.PathLike[str] | Canvas
# Rows and columns.
type Region = tuple[slice, slice]
WHOLE = (slice(None), slice(None))
# All the samples of one image are held at once.
MAX_SAMPLE_VALUES = 2**30


@dataclass(frozen=True, eq=False)
class Canvas:
    values: Values
    window: Window
    name: str = "the image"
    background: str = "white"
    fixed: np.ndarray | None = None
    """Which values writing leaves as they are."""
    choose: Callable[[Ranges], Window] | None = None
    """What chose the window for the picture's range, if it is deep or float."""
    metadata: FileMetadata = NO_METADATA
    page_index: int = 0
    page_count: int = 1
    """Of the file that it is from."""
    has_alpha_channel: bool = False
    """Whether the last channel is alpha, as it is for a model that draws transparency."""
    palette: list[int] | None = None
    """For a label map that is saved with indexed colors."""

    @classmethod
    def from_values(cls, values: Values, choose: Callable[[Ranges], Window], **fields: Any) -> Canvas:
        """`choose` gives the window for the ranges of values that are not bytes."""
        if values.light.dtype == np.uint8:
            return cls(values, BYTES, **fields)
        window = window_of_picture(values.light, choose)
        if not window.fits_band_count(band_count := values.light.shape[2]):
            raise Unreadable(f"it has {band_count} band(s), and the window has {len(window.bands)}")
        return cls(values, window, choose=choose, **fields)

    def ignoring(self, hole: np.ndarray) -> Canvas:
        """With the window that suits the other pixels. What is to be mended is often far out of range."""
        if self.choose is None or hole.all():
            return self
        light = self.values.light
        kept = np.where(hole[..., None], light[np.unravel_index(hole.argmin(), hole.shape)], light)
        return replace(self, window=window_of_picture(kept, self.choose))

    @property
    def size(self) -> tuple[int, int]:
        return self.values.light.shape[0], self.values.light.shape[1]

    @property
    def channels(self) -> int:
        return self.values.light.shape[2]

    @cached_property
    def is_grey(self) -> bool:
        """Many programs save a grey picture as RGB."""
        light = self.values.light
        return self.channels == 1 or (self.channels == 3 and bool((light == light[..., :1]).all()))

    def check_channels(self, channels: int) -> None:
        """Refuse a picture that a model of so many channels could not give back whole."""
        if self.channels != channels and not (channels in (1, 3) and self.is_grey):
            raise UserError(
                f"The model is for {describe_channels(channels)}, and {self.name} is in "
                f"{describe_channels(self.channels)}. Convert it, or use another model."
            )

    def check_result(self, size: tuple[int, int], channels: int, num_samples: int) -> None:
        """Refuse one that could not be read again, and more samples than memory should hold."""
        if num_samples > 1 and num_samples * math.prod(size) * channels > MAX_SAMPLE_VALUES:
            limit = max(1, MAX_SAMPLE_VALUES // (math.prod(size) * channels))
            raise UserError(f"{num_samples} samples of {self.name} would not fit in memory. Ask for at most {limit}.")
        try:
            check_size(*size, channels)
        except Unreadable as error:
            raise UserError(f"Cannot make the result for {self.name}, as {error}.") from None

    def in_model_units(self, amount: float) -> float:
        """For a difference between values, such as the noise's standard deviation."""
        return 2 * amount / float(np.max(self.window.span))

    def noise_level(self, sigma: float) -> float:
        """A standard deviation that the user gave, in the model's units."""
        if sigma and np.ptp(self.window.span):
            raise UserError(f"The bands of {self.name} are in different units, so one sigma cannot describe them.")
        if sigma > np.max(self.window.span):
            raise UserError(f"sigma is {sigma:g}, and in {self.name} {self.window.describe()}. Give it in those units.")
        return self.in_model_units(sigma)

    def read(self, channels: int, region: Region = WHOLE) -> Tensor:
        """(channels, height, width), with black at −1 and white at 1. It is not clipped. NaN becomes black."""
        light = self.values.light[region][..., :channels].astype(np.float64)
        x = self.window.normalize(np.where(np.abs(light) < NO_DATA, light, self.window.black))
        return torch.from_numpy(x).permute(2, 0, 1).float().expand(channels, -1, -1)

    def write(self, x: Tensor, region: Region) -> None:
        x = x.mean(0, keepdim=True) if self.channels == 1 else x
        levels = (x.permute(1, 2, 0).cpu().double().numpy() + 1) * 127.5
        light = self.values.light
        painted = self.window.from_bytes(levels, light.dtype)
        np.copyto(light[region], painted, where=True if self.fixed is None else ~self.fixed[region])

    def enlarged(self, factor: int = 1, noise: float = 0) -> Canvas:
        """A copy to write a result on, with each pixel repeated. What the model cannot draw is fixed.

        That is each missing value, and each that lies further outside the window than `noise` explains.
        """
        light = self.values.light
        fixed = None if self.metadata.nodata is None else _repeated(light == self.metadata.nodata, factor)
        if light.dtype != np.uint8:
            margin = (SLACK + 2 * noise) * self.window.span
            is_drawable = (self.window.black - margin <= light) & (light <= self.window.white + margin)
            fixed = _repeated(~is_drawable, factor)
        return replace(self._with_light(_repeated(light, factor)), fixed=fixed)

    def blank(self, channels: int, size: tuple[int, int] | None = None) -> Canvas:
        """One of the same depth, transparency and colour space to write a result on."""
        return self._with_light(np.zeros((*(size or self.size), channels), self.values.light.dtype))

    def resize(self, size: tuple[int, int], resampling: int) -> Canvas:
        return replace(self._with_light(resized(self.values.light, size, resampling)), fixed=None)

    def _with_light(self, light: np.ndarray) -> Canvas:
        _, alpha, profile = self.values
        height, width, channels = light.shape
        opacity = None if alpha is None else resized(alpha[..., None], (height, width))[..., 0]
        values = Values(light, opacity, profile if channels == 3 else None)
        return replace(self, values=values, metadata=self.scale_metadata((height, width)))

    def scale_metadata(self, size: tuple[int, int]) -> FileMetadata:
        """Return the metadata for a result of `size` that covers the same area."""
        return self.metadata.scale(size[1] / self.size[1], size[0] / self.size[0])

    def separate_alpha(self) -> Values:
        pixels = self.values.light
        return Values(pixels[..., :-1], pixels[..., -1]) if self.has_alpha_channel else self.values

    def get_stored_values(self) -> Values:
        """Return the values as the file stores them, with its no-data value instead of NaN and nowhere else."""
        nodata, dtype = self.metadata.nodata, self.metadata.stored_dtype
        if nodata is None or dtype is None or self.has_alpha_channel:
            return self.separate_alpha()
        pixels = self.values.light
        is_missing = np.isnan(pixels) | (self.fixed is not None and self.fixed & (pixels == nodata))
        if dtype.kind != "f":
            limits = np.iinfo(dtype)
            if not limits.min <= nodata <= limits.max:
                nodata = math.nan  # No value can equal it.
            pixels = pixels.round().clip(limits.min, limits.max)
            pixels = np.where(pixels == nodata, nodata + (1 if nodata < limits.max else -1), pixels)
        return self.values._replace(light=np.where(is_missing, nodata, pixels).astype(dtype))

    def fill_transparent_pixels(self) -> Canvas:
        """Return it with the visible colors spread under alpha 0, so that resampling mixes in no hidden color."""
        pixels, alpha, _ = self.values
        if alpha is None or alpha.all() or not alpha.any():
            return self
        return replace(self, values=self.values._replace(light=spread_colors(pixels, alpha > 0)))

    def as_trained_on(self, channels: int) -> Canvas:
        """In bytes, as training reads a picture: in sRGB, opaque and clipped to the window."""
        try:
            pixels = read_pixels(self.values, Decoding((channels, 1, 1), self.window, self.background, whole=True))
        except Unreadable as error:
            raise UserError(f"Cannot use {self.name}: {error}.") from None
        return Canvas(Values(pixels.transpose(1, 2, 0)), BYTES, self.name)


def _repeated(array: np.ndarray, factor: int) -> np.ndarray:
    return array.copy() if factor == 1 else array.repeat(factor, 0).repeat(factor, 1)
