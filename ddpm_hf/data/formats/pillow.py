"""The everyday formats."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import IO

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageFile

from ddpm_hf.data.formats.stored import Stored, Values, check_size, upright_size

# Pillow knows more, but some run other programs (EPS) and some are not pictures (HDF5, MPEG).
FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "AVIF", "PPM", "JPEG2000", "ICO", "PSD", "QOI", "PCX", "TGA")


# Text that shows that a PNG may state an orientation, before or after its pixels.
_PNG_ORIENTATION_MARKERS = (b"eXIf", b"XML:com.adobe.xmp", b"Raw profile type exif")
_ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")


@contextmanager
def open_pillow(file: IO[bytes]) -> Iterator[Stored]:
    with Image.open(file, formats=FORMATS) as image:
        check_size(image.height, image.width)
        decoded = _decode_high_bit_depth(image, file)
        if image.format == "PNG" and any(map(_read_all(file).__contains__, _PNG_ORIENTATION_MARKERS)):
            image.load()  # Pillow reads the chunks that follow the pixels only then.
        if decoded is not None:
            yield Stored.of(_split_alpha(decoded, image).upright(_orientation(image)))
        elif image.format in _ANIMATED_FORMATS and (frame_count := getattr(image, "n_frames", 1)) > 1:
            yield replace(
                from_image(image), page_count=frame_count, open_page=partial(_open_frame, image), is_animation=True
            )
        else:
            yield from_image(image)


def from_image(image: Image.Image) -> Stored:
    if image.mode == "F" or image.mode.startswith("I"):
        return Stored.of(Values(np.asarray(image)[..., None]).upright(_orientation(image)))
    height, width = upright_size(image.height, image.width, _orientation(image))
    return Stored(height, width, 3 if _is_colour(image) else 1, lambda: image, has_alpha=image.has_transparency_data)


def _open_frame(animation: Image.Image, index: int) -> Stored:
    animation.seek(index)
    return from_image(animation.copy())


def _is_colour(image: Image.Image) -> bool:
    if image.mode in ("P", "PA"):
        return bool(np.ptp(np.asarray(image.convert("RGB")), axis=2).any())
    return image.mode not in ("1", "L", "LA")


def _orientation(image: Image.Image) -> int | None:
    # Asking a PNG for EXIF would decode it, and Pillow turns a TIFF itself.
    is_known = image.format != "TIFF" and not (image.format == "PNG" and getattr(image, "tile", None))
    return image.getexif().get(ExifTags.Base.Orientation) if is_known or "exif" in image.info else None


def _decode_high_bit_depth(image: ImageFile.ImageFile, file: IO[bytes]) -> np.ndarray | None:
    """Decode 16-bit samples that Pillow would cut to their high byte, which is nearly black for a 12-bit scan."""
    if image.format == "PNG" and any(";16" in str(tile.args) for tile in image.tile):
        return imagecodecs.png_decode(_read_all(file))
    if image.format == "JPEG2000" and image.mode in ("RGB", "RGBA"):
        decoded = imagecodecs.jpeg2k_decode(_read_all(file))
        return decoded if decoded.itemsize > 1 else None
    if image.format == "PPM" and image.mode == "RGB":
        codec, _, offset, arguments = image.tile[0]
        if codec == "ppm" and isinstance(arguments, tuple) and arguments[-1] > 255:
            samples = np.frombuffer(_read_all(file), ">u2", 3 * image.height * image.width, offset)
            return samples.astype(np.uint16).reshape(image.height, image.width, 3)
    return None


def _read_all(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()


def _split_alpha(decoded: np.ndarray, image: Image.Image) -> Values:
    decoded = np.atleast_3d(decoded)
    channels = 3 if decoded.shape[2] > 2 else 1
    alpha = decoded[..., channels] if decoded.shape[2] > channels else None
    return Values(decoded[..., :channels], alpha, image.info.get("icc_profile"))
