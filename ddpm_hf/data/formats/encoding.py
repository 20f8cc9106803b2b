"""Encoding images as PNG or TIFF, with their pages and metadata."""

import io
import math
import struct
from collections.abc import Sequence
from itertools import islice
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from tifffile import DATATYPE, EXTRASAMPLE

from ddpm_hf.data.formats import geotiff
from ddpm_hf.data.formats.file_metadata import GDAL_METADATA, FileMetadata, Series, encode_exif_directory
from ddpm_hf.data.formats.stored import Values
from ddpm_hf.data.formats.tiff import GDAL_NODATA

NO_METADATA = FileMetadata()
# The signature and the IHDR chunk.
PNG_HEADER_LENGTH = 33
# A classic TIFF's offsets have 32 bits. The margin is for its tags.
MAX_CLASSIC_TIFF_BYTES = 2**32 - 2**25


def encode_image(
    pages: Sequence[Values], suffix: str, metadata: FileMetadata = NO_METADATA, palette: list[int] | None = None
) -> bytes:
    """Encode `pages` in the format of `suffix`. A PNG uses `palette`, which must hold every color."""
    if suffix.lower() == ".png":
        return _encode_png(pages, metadata, palette)
    return encode_tiff(*pages, metadata=metadata)


def find_png_obstacle(values: Values, page_count: int = 1, metadata: FileMetadata = NO_METADATA) -> str | None:
    """Return why a PNG cannot hold `page_count` pages like `values`, if it cannot."""
    pixels = values.light
    if pixels.dtype.str[1:] not in ("u1", "u2") or pixels.shape[2] not in (1, 3):
        return f"A PNG cannot hold {pixels.shape[2]} channel(s) of {pixels.dtype}."
    if values.profile and pixels.dtype != np.uint8:
        return "A 16-bit PNG would lose the image's colour profile."
    if page_count > 1 and not (metadata.frame_durations and pixels.dtype == np.uint8):
        return f"A PNG cannot hold a stack of {page_count} pages."
    return None


def apply_png_palette(image: Image.Image, palette: list[int]) -> Image.Image:
    """Return `image` in mode P. Pillow's `quantize` would merge colors that are near each other."""
    indices_by_color = {tuple(color): index for index, color in reversed(list(enumerate(np.reshape(palette, (-1, 3)))))}
    colors, inverse = np.unique(np.asarray(image.convert("RGB")).reshape(-1, 3), axis=0, return_inverse=True)
    indices = np.array([indices_by_color.get(tuple(color), -1) for color in colors])
    if indices.min() < 0:
        return image
    indexed = Image.fromarray(indices.astype(np.uint8)[inverse].reshape(image.height, image.width))
    indexed.putpalette(palette)
    return indexed


def _encode_png(pages: Sequence[Values], metadata: FileMetadata, palette: list[int] | None) -> bytes:
    text = PngInfo()
    for key, value in metadata.png_text.items():
        text.add_text(key, value)
    options = metadata.get_pillow_options() | {"pnginfo": text, "icc_profile": pages[0].profile}
    if pages[0].light.dtype != np.uint8:  # Pillow cannot write 16-bit color, so it supplies only the metadata chunks.
        encoded = bytes(imagecodecs.png_encode(np.ascontiguousarray(pages[0].stacked())))
        template = _save_png(Image.new("L", (1, 1)), options)
        chunks = template[PNG_HEADER_LENGTH : template.rindex(b"IDAT") - 4]
        return encoded[:PNG_HEADER_LENGTH] + chunks + encoded[PNG_HEADER_LENGTH:]
    frames = [Image.fromarray(_drop_single_channel(page.stacked())) for page in pages]
    if len(frames) > 1:  # Pillow reads a GIF's later frames in color, even if its first is gray.
        mode = "RGBA" if any(frame.has_transparency_data for frame in frames) else "RGB"
        frames = frames if len({frame.mode for frame in frames}) == 1 else [frame.convert(mode) for frame in frames]
        options |= {"append_images": frames[1:], "save_all": True, "duration": list(metadata.frame_durations)}
    return _save_png(apply_png_palette(frames[0], palette) if palette and len(frames) == 1 else frames[0], options)


def _save_png(image: Image.Image, options: dict[str, Any]) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", **options)
    return file.getvalue()


def encode_tiff(*pages: Values, metadata: FileMetadata = NO_METADATA) -> bytes:
    file = io.BytesIO()
    is_big = sum(page.stacked().nbytes for page in pages) > MAX_CLASSIC_TIFF_BYTES
    is_imagej = metadata.dialect == "imagej" and pages[0].light.dtype.char in "BHhf" and len(metadata.series) == 1
    is_ome = metadata.dialect == "ome"
    exif_directories = {} if is_big else metadata.exif_directories
    # tifffile writes a pointer to a directory only if the tag is given by its name.
    pointers = [(tifffile.TIFF.TAGS[pointer], "I", 1, 0, True) for pointer in exif_directories]
    tags = [*_list_extra_tags(metadata), *pointers]
    remaining_pages = iter(pages)
    with tifffile.TiffWriter(
        file, bigtiff=is_big and not is_imagej, byteorder="<", imagej=is_imagej, ome=is_ome
    ) as writer:
        for series in metadata.series or _group_into_series(pages):
            series_pages = list(islice(remaining_pages, math.prod(series.shape)))
            writer.write(
                **_arrange_series(series_pages, series, is_imagej),
                description=None if is_imagej or is_ome else _encode_description(metadata),
                resolution=metadata.resolution,
                resolutionunit=metadata.resolution_unit if metadata.resolution else None,
                iccprofile=series_pages[0].profile,
                extratags=tags,
            )
            tags = []
    encoded = file.getvalue()
    for pointer, directory in exif_directories.items():
        encoded = _append_directory(encoded, pointer, directory)
    return encoded


def _group_into_series(pages: Sequence[Values]) -> list[Series]:
    is_uniform = len({(page.stacked().shape, page.light.dtype) for page in pages}) == 1
    return [Series("I", (len(pages),))] if is_uniform and len(pages) > 1 else [Series("", ())] * len(pages)


def _arrange_series(pages: Sequence[Values], series: Series, is_imagej: bool) -> dict[str, Any]:
    """Return the arguments of `TiffWriter.write` that give the pixels and their axes."""
    pixels = np.stack([page.stacked() for page in pages])
    pixels = pixels.reshape(*series.shape, *pixels.shape[1:])
    channel_count = pages[0].light.shape[2]
    is_rgb = channel_count == 3 and not (is_imagej and pixels.dtype != np.uint8)
    layout: dict[str, Any]
    if pixels.shape[-1] == 1:
        axes, layout = "YX", {"data": pixels[..., 0], "photometric": "minisblack"}
    elif series.has_channel_pages or (is_imagej and not is_rgb):
        axes, layout = "CYX", {"data": np.moveaxis(pixels, -1, -3), "photometric": "minisblack"}
    else:
        extra_samples = [EXTRASAMPLE.UNSPECIFIED] * (0 if is_rgb else channel_count - 1)
        extra_samples += [EXTRASAMPLE.UNASSALPHA] * (pages[0].alpha is not None)
        axes, layout = "YXS", {"data": pixels, "photometric": "rgb" if is_rgb else "minisblack"}
        layout |= {"planarconfig": "contig", "extrasamples": extra_samples or None}
    return layout | {"metadata": {**series.attributes, "axes": series.axes + axes}}


def _encode_description(metadata: FileMetadata) -> bytes | None:
    description = metadata.descriptive_tags.get(tifffile.TIFF.TAGS["ImageDescription"])
    return description and description.encode("latin-1", "replace")


def _list_extra_tags(metadata: FileMetadata) -> list[tuple[Any, ...]]:
    # Pillow decodes a tag's bytes as Latin-1, so that encoding gives them back.
    texts = {tag: text.encode("latin-1", "replace") for tag, text in metadata.descriptive_tags.items()}
    texts.pop(tifffile.TIFF.TAGS["ImageDescription"], None)
    if metadata.gdal_metadata:
        texts[GDAL_METADATA] = metadata.gdal_metadata.encode()
    if metadata.nodata is not None:
        texts[GDAL_NODATA] = str(metadata.nodata).removesuffix(".0").encode()
    geo_tags = [(code, geotiff.TAG_TYPES[code], len(value), value, True) for code, value in metadata.geo_tags.items()]
    return [*((tag, "s", 0, text, True) for tag, text in texts.items()), *geo_tags]


def _append_directory(encoded: bytes, pointer_tag: int, tags: dict[int, Any]) -> bytes:
    """Add a directory of `tags`, and fill in the null pointer to it in the first directory."""
    offset = len(encoded) + len(encoded) % 2  # A directory starts on a word boundary.
    null_entry, entry = (struct.pack("<HHII", pointer_tag, DATATYPE.LONG, 1, value) for value in (0, offset))
    return encoded.replace(null_entry, entry, 1).ljust(offset, b"\0") + encode_exif_directory(pointer_tag, tags, offset)


def _drop_single_channel(pixels: np.ndarray) -> np.ndarray:
    return pixels[..., 0] if pixels.shape[2] == 1 else pixels
