"""How format version 2 read data, where that differs from today. Its runs continue with the same pixels and labels."""

from typing import Any

import numpy as np
from PIL import Image
from tifffile import PHOTOMETRIC
lazy from charset_normalizer import from_bytes
lazy from pydicom.pixels import apply_modality_lut, pixel_array

from ddpm_hf.data import decoding
from ddpm_hf.data.class_labels import MISSING_NUMBERS, remove_labels
from ddpm_hf.data.formats import Raw, Stored, Transformed, Values, dicom, tiff
from ddpm_hf.data.formats.opening import is_dicom, open_binary
from ddpm_hf.data.formats.pillow import from_image
from ddpm_hf.data.formats.stored import inverted
from ddpm_hf.data.inputs import stretched
from ddpm_hf.data.source import Labelling, Source
from ddpm_hf.data.zips import Member

_JPEG_2000_AND_PPM_SIGNATURES = (b"\0\0\0\x0cjP", b"\xff\x4f\xff\x51", b"P6")


def decode_text(data: bytes, description: str) -> str:
    return str(from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0).best() or "")


def remove_missing_numbers(labels: Labelling) -> Labelling:
    """In metadata, and in data that was passed in Python, NA and nan were missing even beside text."""
    return remove_labels(labels, MISSING_NUMBERS)


def apply_gain(source: Source, gain: int) -> Source:
    """It multiplied a mask's class indices by `gain`, and then resized the mask like a photograph."""

    def multiply(stored: Stored) -> Stored:
        values = decoding.load_values(stored, in_srgb=False)
        return stored if stored.is_deep else Stored.of(values._replace(light=stretched(values.light, gain)))

    return source if gain == 1 else source.transform(multiply, "gain", gain)


def read_pixels(raw: Raw, options: decoding.Decoding) -> np.ndarray:
    def convert(stored: Stored) -> Stored:
        if isinstance(raw, str | bytes | Member):
            stored = _reopen(raw, stored)
        if stored.has_alpha and options.shape[0] == stored.channels + 1:  # Alpha was one more band of data.
            return Stored.of(Values(decoding.load_values(stored, in_srgb=True).stacked()))
        return stored

    return decoding.read_pixels(Transformed(raw, convert), options._replace(keeps_alpha=False))


def _reopen(raw: str | bytes | Member, stored: Stored) -> Stored:
    """Return `stored`, or the file as version 2 decoded it if its format was one that it misread."""
    with open_binary(raw) as file:
        signature = file.read(8)
        file.seek(0)
        if signature.startswith(_JPEG_2000_AND_PPM_SIGNATURES):
            return from_image(Image.open(file).copy())
        if stored.channels == 1 and is_dicom(file, raw):
            return _decode_dicom(dicom.read_dataset(file)) or stored
        if signature.startswith(tiff.SIGNATURES) and stored.channels > 1 and not is_dicom(file, raw):
            with tiff.open_tiff_file(file) as tiff_file:
                page = tiff_file.series[0].keyframe
                if (
                    page.photometric == PHOTOMETRIC.PALETTE
                    and "C" in tiff_file.series[0].axes
                    and page.colormap is not None
                ):
                    return Stored.of(Values(tiff.apply_palette(page.asarray(), page.colormap)))
    return stored


def _decode_dicom(dataset: Any) -> Stored | None:
    """It inverted before the modality LUT, and knew a single padding value."""
    if not dataset.PhotometricInterpretation.startswith("MONOCHROME"):
        return None
    stored = pixel_array(dataset, index=0)
    is_inverted = dataset.PhotometricInterpretation == "MONOCHROME1"
    rescaling = dicom.find_rescaling(dataset, 0)
    pixels = apply_modality_lut(inverted(stored, dataset.BitsStored) if is_inverted else stored, rescaling)
    if isinstance(padding := dataset.get("PixelPaddingValue"), int) and pixels.dtype != np.uint8:
        pixels = np.where(stored == padding, np.float32("nan"), pixels)
    return Stored.of(Values(pixels[..., None]))
