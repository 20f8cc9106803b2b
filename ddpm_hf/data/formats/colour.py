"""ICC profiles."""

import io
from functools import lru_cache
from itertools import product

import numpy as np
from PIL import Image, ImageCms

# A profile that moves no colour by more than this is one of the many copies of sRGB.
SAME_WITHIN = 2
_PROBE = Image.fromarray(np.array([list(product(range(15, 256, 48), repeat=3))], np.uint8))


def to_srgb(image: Image.Image) -> Image.Image:
    """Grey pictures are left alone, as their values are often measurements."""
    profile = image.info.get("icc_profile")
    mode = "CMYK" if image.mode == "CMYK" else "RGB"
    transform = _transform(profile, mode) if profile and image.mode in ("RGB", "RGBA", "P", "CMYK") else None
    if transform is None:
        return image
    converted = transform.apply(image.convert(mode))
    if image.has_transparency_data:
        converted.putalpha(image.convert("RGBA").getchannel("A"))
    converted.info = {}
    return converted


def from_srgb(pixels: np.ndarray, profile: bytes | None) -> np.ndarray:
    """(height, width, channels) bytes, in the colours of a file that has this profile."""
    if not profile or pixels.shape[2] != 3 or _transform(profile, "RGB") is None:
        return pixels
    srgb = ImageCms.createProfile("sRGB")
    return np.asarray(ImageCms.profileToProfile(Image.fromarray(pixels), srgb, io.BytesIO(profile)))


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB, and for a damaged profile, which viewers also pass over."""
    try:
        # Threads share the transform, so it must not remember its last pixel.
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except ImageCms.PyCMSError:
        return None
    if mode == "RGB" and np.abs(np.asarray(transform.apply(_PROBE), int) - np.asarray(_PROBE)).max() <= SAME_WITHIN:
        return None
    return transform
