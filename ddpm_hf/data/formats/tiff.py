"""TIFF, through tifffile. It gives the stored numbers, and the tags say what they mean."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import IO, Any

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from ddpm_hf.data.formats.array import evident_channel_axis
from ddpm_hf.data.formats.colour import to_srgb
from ddpm_hf.data.formats.stored import Stored, Unsupported, Values, inverted, opacity, open_stack, upright_size

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_AS_STORED = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
# Colour spaces that become RGB, by their names in Pillow.
_SPACES = {PHOTOMETRIC.SEPARATED: "CMYK", PHOTOMETRIC.YCBCR: "YCbCr", PHOTOMETRIC.CIELAB: "LAB"}
GDAL_NODATA = 42113


@contextmanager
def open_tiff(file: IO[bytes]) -> Iterator[Stored]:
    with open_tiff_file(file) as tiff:
        readers = [_Tiff(tiff, series) for series in list_image_series(tiff)]
        pages = [(reader, index) for reader in readers for index in range(reader.plane_count)]
        yield open_stack(lambda index: _Tiff.open_plane(*pages[index]), len(pages))


@contextmanager
def open_tiff_file(file: IO[bytes]) -> Iterator[tifffile.TiffFile]:
    # A microscope's set of files is read a file at a time. As a set, each would give the first one's picture.
    with tifffile.TiffFile(file, name="", is_mmstack=False, is_ndtiff=False) as tiff:
        if tiff.is_ome and len(set(re.findall(r'FileName="[^"]*"', tiff.ome_metadata or ""))) > 1:
            tiff.is_ome = False
        yield tiff


def list_image_series(tiff: tifffile.TiffFile) -> list[Any]:
    """Return the series without thumbnails, masks, and the label and overview images of a slide."""
    first, *others = tiff.series

    def is_image(page: Any) -> bool:
        return not (page.is_reduced or page.is_mask) and 2 * page.imagewidth > first.keyframe.imagewidth

    return [first, *(series for series in others if is_image(series.keyframe))]


class _Tiff:
    """One series. A plane is one image of it, with all its channels."""

    def __init__(self, tiff: tifffile.TiffFile, series: Any) -> None:
        self.tiff = tiff
        self.series = series
        self.page: Any = self.series.keyframe
        self.orientation = self.page.tags.valueof("Orientation")
        self.space = _colour_space(self.page)
        self.is_sliced = is_sliced_image(self.series)
        self.page_indices = _group_pages_by_plane(series)
        self.plane_count = 1 if self.is_sliced else len(self.page_indices) * self.page.imagedepth
        if self.space == PHOTOMETRIC.PALETTE and self.page_indices.shape[1] > 1:
            self.space = PHOTOMETRIC.MINISBLACK  # ImageJ stores the first channel's display LUT as a palette.
        extras = self.page.extrasamples
        first_extra = self.page.samplesperpixel - len(extras)
        alphas = (index for index, kind in enumerate(extras, first_extra) if kind != EXTRASAMPLE.UNSPECIFIED)
        self.alpha_index = next(alphas, None)
        self._read_pages = lru_cache(maxsize=1)(self._decode_pages)  # The slices of a volume share one page.

    def open_plane(self, index: int) -> Stored:
        page = self.page
        if self.is_sliced:
            height, width, channels = self.series.shape
        else:
            height, width = upright_size(page.imagelength, page.imagewidth, self.orientation)
            channels = self.page_indices.shape[1] * (page.samplesperpixel - (self.alpha_index is not None))
        is_deep = self.space in _AS_STORED and (page.bitspersample > 8 or page.dtype.kind == "i")
        channels = channels if self.space in _AS_STORED else 3
        has_alpha = self.alpha_index is not None
        stored = Stored(height, width, channels, partial(self.load, index), is_deep, has_alpha)
        # Only its pixels show whether a palette is grey, and whether deep alpha is what it claims to be.
        needs_pixels = self.space == PHOTOMETRIC.PALETTE or (is_deep and has_alpha)
        return Stored.of(self.load(index)) if needs_pixels else stored

    def _decode_pages(self, row: int) -> np.ndarray:
        """Return (pages, planes, depth, height, width, samples), where the planes or the samples are 1."""
        indices = self.page_indices[row].tolist()
        if self.series.is_truncated:  # Only the first page has a directory, and the others' pixels follow it.
            dtype = self.tiff.byteorder + self.page.dtype.char
            offsets = (self.series.dataoffset + index * self.page.nbytes for index in indices)
            pages = np.stack([self.tiff.filehandle.read_array(dtype, self.page.size, offset) for offset in offsets])
        else:
            pages = self.tiff.asarray(indices, series=self.series, maxworkers=1)
        return pages.reshape(-1, *self.page.shaped)

    def load(self, index: int) -> Values:
        if self.is_sliced:
            return Values(self.series.asarray())
        row, depth = divmod(index, self.page.imagedepth)
        samples = self._read_pages(row)[:, :, depth].transpose(2, 3, 0, 1, 4).reshape(*self.page.shaped[2:4], -1)
        if self.space == PHOTOMETRIC.PALETTE:
            indices, alpha = self._without_alpha(samples)
            return Values(apply_palette(indices[..., 0], self.page.colormap), alpha).upright(self.orientation)
        light, alpha = self._without_alpha(self._whole_bytes(samples))
        profile = self.page.iccprofile
        if self.space == PHOTOMETRIC.MINISWHITE:
            light = inverted(light, max(self.page.bitspersample, 8))
        if self.space in _SPACES:
            light, profile = _to_rgb(light, _SPACES[self.space], profile), None
        if GDAL_NODATA in self.page.tags and light.dtype != np.uint8:
            light = np.where(light == float(self.page.tags.valueof(GDAL_NODATA)), np.float32("nan"), light)
        return Values(light, alpha, profile).upright(self.orientation)

    def _whole_bytes(self, samples: np.ndarray) -> np.ndarray:
        bits = self.page.bitspersample
        return (samples * (255 / (2**bits - 1))).round().astype(np.uint8) if bits < 8 else samples

    def _without_alpha(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        if self.alpha_index is None or not _could_be_alpha(samples[..., self.alpha_index]):
            return samples, None
        light, alpha = np.delete(samples, self.alpha_index, 2), samples[..., self.alpha_index]
        if EXTRASAMPLE.ASSOCALPHA in self.page.extrasamples:  # The light has been multiplied by it.
            straight = light / opacity(alpha)[..., None].clip(min=1e-6)
            is_float = light.dtype.kind == "f"
            light = straight if is_float else straight.round().clip(max=np.iinfo(light.dtype).max).astype(light.dtype)
        return light, alpha


def _colour_space(page: Any) -> PHOTOMETRIC:
    """That of the decoded samples."""
    if page.photometric == PHOTOMETRIC.YCBCR and page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG):
        return PHOTOMETRIC.RGB
    if page.photometric not in (*_AS_STORED, *_SPACES, PHOTOMETRIC.PALETTE) or page.is_dng:
        raise Unsupported("its colours are a sensor's raw values, or of a rare kind; export it as an RGB TIFF")
    if page.dtype is None or page.dtype.kind == "c":
        raise Unsupported("its values are not real numbers; save their magnitudes")
    return page.photometric


def _group_pages_by_plane(series: Any) -> np.ndarray:
    """Return page indices as (planes, channels). A microscope keeps each channel on a page of its own."""
    outer_shape = series.shape[: series.ndim - series.keyframe.ndim]
    indices = np.arange(math.prod(outer_shape)).reshape(outer_shape)
    channel_axis = series.axes.find("C", 0, len(outer_shape))
    if channel_axis < 0:
        return indices.reshape(-1, 1)
    return np.moveaxis(indices, channel_axis, -1).reshape(-1, outer_shape[channel_axis])


def is_sliced_image(series: Any) -> bool:
    """Unless told otherwise, tifffile writes an array of (height, width, channels) with a page for each row."""
    shape = series.shape[-3:]
    is_sliced = series.axes.endswith("QYX") and evident_channel_axis(shape) == 2
    if not is_sliced or (shape[0] != shape[1] and 2 * shape[2] > shape[1]):
        return False
    if series.ndim > 3:
        raise Unsupported(f"it is an array of many pictures, of shape {series.shape}; save it as a .npy")
    return True


def _could_be_alpha(band: np.ndarray) -> bool:
    """tifffile marks any fourth band as alpha by default. A sensor's band has its own units, or few of its bits."""
    low, high = band.min(), band.max()
    if band.dtype.kind == "f":
        return bool(low > -0.01 and high < 1.01)
    return band.dtype.kind == "u" and (band.itemsize == 1 or low == high or high > np.iinfo(band.dtype).max // 4)


def apply_palette(indices: np.ndarray, colormap: np.ndarray) -> np.ndarray:
    colours = (colormap.T >> 8 if colormap.max() > 255 else colormap.T).astype(np.uint8)
    pixels = colours[indices.astype(np.uint16)]
    return pixels if np.ptp(pixels, axis=2).any() else pixels[..., :1]


def _to_rgb(light: np.ndarray, mode: str, profile: bytes | None) -> np.ndarray:
    if light.dtype.kind != "u":
        raise Unsupported(f"it holds {mode} as {light.dtype}; export it as an RGB TIFF")
    high_bytes = (light[..., : Image.getmodebands(mode)] >> 8 * (light.itemsize - 1)).astype(np.uint8)
    image = Image.frombytes(mode, light.shape[1::-1], high_bytes.tobytes())
    image.info["icc_profile"] = profile
    return np.asarray(to_srgb(image).convert("RGB"))
