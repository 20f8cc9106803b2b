"""DICOM slices, through pydicom, in the units of their modality, such as Hounsfield's."""

from functools import partial
from importlib.util import find_spec
from typing import IO, Any

import numpy as np
lazy from pydicom import dcmread
lazy from pydicom.pixels import apply_color_lut, apply_modality_lut, pixel_array
lazy from pydicom.uid import ImplicitVRLittleEndian

from ddpm_hf.data.formats.stored import Stored, Unreadable, Unsupported, Values, check_size, open_stack

SIGNATURE, SIGNATURE_START = b"DICM", 128
# Installing any of these makes more files readable.
DECODER_MODULES = ("pydicom", "pylibjpeg", "libjpeg", "openjpeg", "rle", "gdcm", "jpeg_ls")


def open_dicom(file: IO[bytes]) -> Stored:
    dataset = read_dataset(file)
    return open_stack(partial(_open_frame, dataset), int(dataset.get("NumberOfFrames") or 1))


def read_dataset(file: IO[bytes]) -> Any:
    if find_spec("pydicom") is None:
        raise Unsupported('DICOM needs pydicom; in the checkout, run: pip install ".[dicom]"')
    dataset = dcmread(file, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:  # The standard's default, for a file without a header.
        dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    if "Rows" not in dataset:
        raise Unreadable("it is DICOM that holds no picture")
    check_size(dataset.Rows, dataset.Columns)
    return dataset


def find_rescaling(dataset: Any, frame_index: int) -> Any:
    """Return the dataset that holds the modality LUT."""
    return _find_functional_group(dataset, frame_index, "PixelValueTransformationSequence")


def find_pixel_spacing(dataset: Any) -> tuple[float, float] | None:
    """Return the distances between rows and between columns, in millimeters."""
    spacing = _find_functional_group(dataset, 0, "PixelMeasuresSequence").get("PixelSpacing")
    spacing = spacing or dataset.get("ImagerPixelSpacing")
    return (float(spacing[0]), float(spacing[1])) if np.size(spacing) == 2 and all(spacing) else None


def _find_functional_group(dataset: Any, frame_index: int, sequence_name: str) -> Any:
    """Return where a multi-frame file keeps some attributes, or else `dataset`."""
    groups = [
        *dataset.get("PerFrameFunctionalGroupsSequence", [])[frame_index : frame_index + 1],
        *dataset.get("SharedFunctionalGroupsSequence", []),
    ]
    sequences = (group.get(sequence_name) for group in groups)
    return next(filter(None, sequences), [dataset])[0]


def _open_frame(dataset: Any, index: int) -> Stored:
    try:
        return Stored.of(Values(np.atleast_3d(_decode_frame(dataset, index))))
    except Exception as error:
        raise Unsupported(f"pydicom cannot decode it: {error}") from None


def _decode_frame(dataset: Any, index: int) -> np.ndarray:
    stored = pixel_array(dataset, index=index)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        return apply_color_lut(stored, dataset)[..., :3]
    if stored.ndim == 3:
        return stored
    rescaling = find_rescaling(dataset, index)
    pixels = apply_modality_lut(stored, rescaling)
    if dataset.PhotometricInterpretation == "MONOCHROME1":  # The standard inverts after the LUT.
        lowest = -(2 ** (dataset.BitsStored - 1)) if stored.dtype.kind == "i" else 0
        limits = apply_modality_lut(np.array([lowest, lowest + 2**dataset.BitsStored - 1], stored.dtype), rescaling)
        pixels = limits.max() - (pixels - limits.min())
    padding = dataset.get("PixelPaddingValue")
    if isinstance(padding, int) and pixels.dtype != np.uint8:  # What lies outside the scanner's field.
        limit = dataset.get("PixelPaddingRangeLimit")
        low, high = sorted((padding, limit if isinstance(limit, int) else padding))
        pixels = np.where((low <= stored) & (stored <= high), np.float32("nan"), pixels)
    return pixels
