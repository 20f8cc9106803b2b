"""How format version 1 read data. Its runs go on with the same scale, the same split and the same classes.

The images that it held out were chosen by their pixels, so these must be decoded as it did, mistakes and all.
"""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from PIL import Image, ImageOps

from ddpm_hf.data import decoding
from ddpm_hf.data.decoding import Decoding
from ddpm_hf.data.formats import InMode, Raw, Unreadable
from ddpm_hf.data.formats.pillow import FORMATS
from ddpm_hf.data.formats.stored import check_size
from ddpm_hf.data.layouts import SPLITS, Layout


def split_of(name: str) -> str | None:
    found = {word for word in re.split("[^a-z]+", name.lower()) if word in SPLITS}
    return found.pop() if len(found) == 1 else None


def layout(images: list[str]) -> Layout:
    """Only a top-level `train` made splits."""
    paths = [image.split("/")[:-1] for image in images]
    has_splits = any(path[0].lower() == "train" for path in paths if path)
    splits = {image: image.partition("/")[0].lower() if has_splits else "train" for image in images}
    below = {tuple(path[has_splits:]) for path in paths}
    differing = (level for level, names in enumerate(zip(*below, strict=False)) if len(set(names)) > 1)
    level = has_splits + next(differing, 0)
    return Layout(splits, {image: path[level] for image, path in zip(images, paths, strict=True) if level < len(path)})


def bits_used(raw: Raw) -> int:
    """By a 16-bit image's brightest value. 0 for any other."""
    with suppress(Unreadable), _opened(raw) as (_, deep):
        return 0 if deep is None else max(1, int(_split_alpha(deep)[0].max()).bit_length())
    return 0


def read_pixels(raw: Raw, wanted: Decoding) -> np.ndarray:
    channels, height, width = wanted.shape
    with _opened(raw) as (image, deep):
        if deep is not None:
            image = _to_8_bits(deep, wanted, image)
        image.draft(None, (4 * max(height, width),) * 2)
        return decoding.finished(ImageOps.exif_transpose(image), "L" if channels == 1 else "RGB", wanted)


def read_rightly(raw: Raw, wanted: Decoding) -> np.ndarray:
    """As today, unless today's reader refuses the picture."""
    try:
        return decoding.read_pixels(raw, wanted)
    except Unreadable:
        return read_pixels(raw, wanted)


@contextmanager
def _opened(raw: Raw) -> Iterator[tuple[Image.Image, np.ndarray | None]]:
    """The image, and its values if they have more than 8 bits."""
    raw = raw.raw if isinstance(raw, InMode) else raw
    try:
        if isinstance(raw, np.ndarray):
            is_first = raw.ndim == 3 and raw.shape[2] not in (1, 3, 4)
            yield Image.fromarray((raw.transpose(1, 2, 0) if is_first else raw).squeeze()), None
            return
        data = raw if isinstance(raw, bytes) else Path(str(raw)).read_bytes()
        with Image.open(io.BytesIO(data), formats=(*FORMATS, "TIFF")) as image:
            check_size(image.height, image.width)
            if image.format == "TIFF":  # Before 13.1, Pillow took 16-bit bands that lie apart for 8-bit ones.
                image.tile = [tile._replace(args=_as_8_bits(tile.args)) for tile in image.tile]
            yield image, _deep_values(image, data)
    except MemoryError:
        raise
    except Exception as error:
        raise Unreadable(f"version 1 did not read it: {error}") from None


def _as_8_bits(arguments: Any) -> Any:
    return (re.sub(r"^([RGBA]);16.$", r"\1", arguments[0]), *arguments[1:])


def _deep_values(image: Image.Image, data: bytes) -> np.ndarray | None:
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 0xFFFF:
            raise Unreadable("its values are not of 16 bits")
        return values[..., None]
    if image.format in ("PNG", "TIFF") and any(";16" in str(tile.args) for tile in getattr(image, "tile", ())):
        return np.asarray((imagecodecs.png_decode if image.format == "PNG" else imagecodecs.tiff_decode)(data))
    return None


def _split_alpha(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count = 3 if values.shape[2] > 2 else 1
    return values[..., :count], values[..., count:]


def _to_8_bits(values: np.ndarray, wanted: Decoding, source: Image.Image) -> Image.Image:
    light, alpha = _split_alpha(values)
    if values.shape[2] == 1 and "transparency" in source.info:
        alpha = np.where(values == source.info["transparency"], 0, 0xFFFF)
    assert wanted.window is not None
    pixels = np.concatenate([wanted.window.to_bytes(light), (alpha / np.float32(257)).round().astype(np.uint8)], 2)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    if source.format == "PNG" and "exif" in source.info:
        image.info["exif"] = source.info["exif"]
    return image
