"""One picture to 8-bit pixels of the size that is wanted."""

from itertools import cycle
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from ddpm_hf.data.formats import Raw, Stored, Unreadable, Values, opened
from ddpm_hf.data.formats.colour import to_srgb
from ddpm_hf.data.formats.stored import opacity
from ddpm_hf.data.window import BYTES, Window, measure_ranges
from ddpm_hf.images import Shape


class Header(NamedTuple):
    height: int = 0
    width: int = 0
    channels: int = 0
    page_count: int = 1
    is_animation: bool = False
    alpha: bool = False
    deep: bool = False
    """Whether its values are other than bytes."""
    is_float: bool = False
    ranges: tuple[float, ...] = ()
    """If it is deep: the low, median and high value of each band in turn."""


class Decoding(NamedTuple):
    """How a picture becomes pixels."""

    shape: Shape
    window: Window | None = None
    """Needed only for values other than bytes."""
    background: str = "white"
    whole: bool = False
    """Whether the picture keeps its own size, for patches of `shape` to be cut from it."""
    keeps_alpha: bool = False
    """Whether the last channel of `shape` is alpha."""
    resampling: int = Image.Resampling.LANCZOS


def read_header(raw: Raw) -> Header:
    with opened(raw) as stored:
        size = stored.height, stored.width, stored.channels
        header = Header(*size, stored.page_count, stored.is_animation, stored.has_alpha, stored.is_deep)
        if stored.is_deep and isinstance(values := stored.load(), Values):
            ranges = tuple(np.transpose(measure_ranges(values.light)).ravel().tolist())
            return header._replace(is_float=values.light.dtype.kind == "f", ranges=ranges)
        return header


def read_pixels(raw: Raw, decoding: Decoding) -> np.ndarray:
    """(channels, height, width) bytes: upright, in sRGB, opaque, and whole or cropped about the centre."""
    channels, height, width = decoding.shape
    color_channels = channels - decoding.keeps_alpha
    with opened(raw) as stored:
        if stored.channels < color_channels and (stored.channels, color_channels) != (1, 3):
            raise Unreadable(f"it has {stored.channels} channel(s), and {channels} are wanted")
        if decoding.whole and (stored.height < height or stored.width < width):
            raise Unreadable(f"at {stored.height}x{stored.width} it is smaller than a patch of {height}x{width}")
        picture = stored.load()
        if isinstance(picture, Image.Image) and not decoding.whole:
            picture.draft(None, (4 * max(height, width),) * 2)  # JPEG can decode at a fraction of its size.
        if isinstance(picture, Values) and _is_ready(picture, decoding):
            return picture.light.transpose(2, 0, 1)
        is_banded = stored.channels not in (1, 3)
        images = [picture] if isinstance(picture, Image.Image) else _as_images(picture, decoding, is_banded)
        mode = ("L" if is_banded or color_channels == 1 else "RGB") + ("A" if decoding.keeps_alpha else "")
        layers = [finished(to_srgb(_upright(image)), mode, decoding) for image in images]
        return np.concatenate([*(layer[:1] for layer in layers[:-1]), layers[-1]])[:channels]


def finished(image: Image.Image, mode: str, decoding: Decoding) -> np.ndarray:
    """The (channels, height, width) bytes of an upright 8-bit image, in the `mode` L, LA, RGB or RGBA."""
    _, height, width = decoding.shape
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if not decoding.keeps_alpha:
            image = Image.alpha_composite(Image.new("RGBA", image.size, decoding.background), image)
    image = image if image.mode == mode else image.convert(mode)
    if image.size != (width, height) and not decoding.whole:
        image = ImageOps.fit(image, (width, height), decoding.resampling)
    pixels = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    return pixels * (pixels[-1] > 0) if decoding.keeps_alpha else pixels  # Invisible colors are arbitrary.


def read_values(raw: Raw, in_srgb: bool = False) -> Values:
    """The numbers as they are stored, but upright. With `in_srgb`, an 8-bit file's profile is applied."""
    with opened(raw) as stored:
        return load_values(stored, in_srgb)


def load_values(stored: Stored, in_srgb: bool) -> Values:
    image = stored.load()
    if isinstance(image, Values):
        return image
    image = to_srgb(_upright(image)) if in_srgb else _upright(image)
    alpha = np.asarray(image.convert("RGBA").getchannel("A")) if image.has_transparency_data else None
    light = np.atleast_3d(np.asarray(image.convert("L" if stored.channels == 1 else "RGB")))
    return Values(light, alpha, None if in_srgb or image.mode == "CMYK" else image.info.get("icc_profile"))


def _is_ready(values: Values, decoding: Decoding) -> bool:
    light, alpha, profile = values
    channels, height, width = decoding.shape
    return light.dtype == np.uint8 and light.shape == (height, width, channels) and alpha is None and not profile


def _upright(image: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _as_images(values: Values, decoding: Decoding, is_banded: bool) -> list[Image.Image]:
    """One 8-bit image, or one for each band that is wanted."""
    bands = list(values.light.transpose(2, 0, 1))[: decoding.shape[0] - decoding.keeps_alpha if is_banded else None]
    if values.light.dtype != np.uint8:
        window = decoding.window or BYTES
        if not window.fits_band_count(len(bands)):
            raise Unreadable(f"it has {len(bands)} band(s), and --window has {len(window.bands)}")
        bands = [band_window.to_bytes(band) for band, band_window in zip(bands, cycle(window.bands), strict=False)]
    images = [Image.fromarray(band) for band in bands]
    if not is_banded and len(images) == 3:
        images = [Image.merge("RGB", images)]
        images[0].info["icc_profile"] = values.profile
    if values.alpha is not None:
        alpha = Image.fromarray((opacity(values.alpha) * 255).round().astype(np.uint8))
        for image in images:
            image.putalpha(alpha)
    return images
