"""What a file states besides its pixels, and a result made from it should state too."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import IO, Any, NamedTuple

import numpy as np
import tifffile
from PIL import Image, ImageSequence
from PIL.ExifTags import IFD, Base
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from ddpm_hf.data.formats import dicom, geotiff, tiff
from ddpm_hf.data.formats.opening import is_dicom, open_binary
from ddpm_hf.data.formats.pillow import FORMATS

GDAL_METADATA = 42112
INCH, CENTIMETER = 2, 3
# Of the first directory, whose other tags describe how the pixels are stored.
DESCRIPTIVE_TAGS = (
    Base.DocumentName,
    Base.ImageDescription,
    Base.Make,
    Base.Model,
    Base.DateTime,
    Base.Artist,
    Base.Copyright,
)
# These hold file offsets, pixel coordinates, or previews that would show what was inpainted.
STALE_EXIF_TAGS = (
    Base.MakerNote,
    Base.ExifInteroperabilityOffset,
    Base.ExifImageWidth,
    Base.ExifImageHeight,
    Base.FocalPlaneXResolution,
    Base.FocalPlaneYResolution,
    Base.SubjectLocation,
)
PNG_TEXT_KEYS = ("Title", "Author", "Description", "Copyright", "Creation Time", "Disclaimer", "Source", "Comment")
# ImageJ's entries that follow from the array, and those that are not in its description.
_IMAGEJ_LAYOUT_KEYS = ("ImageJ", "images", "channels", "slices", "frames", "hyperstack")
_OME_CALIBRATION_PREFIXES = ("PhysicalSize", "TimeIncrement")


class Series(NamedTuple):
    """Consecutive pages of a TIFF that form one array, such as a hyperstack."""

    axes: str
    shape: tuple[int, ...]
    """These two leave out the rows, columns and channels."""
    has_channel_pages: bool = False
    attributes: Mapping[str, Any] = {}
    """ImageJ's or OME's calibration."""


@dataclass(frozen=True)
class FileMetadata:
    descriptive_tags: dict[int, Any] = field(default_factory=dict)
    exif_directories: dict[int, dict[int, Any]] = field(default_factory=dict)
    """The camera's settings and the GPS position, by the tag that points to each."""
    png_text: dict[str, str] = field(default_factory=dict)
    resolution: tuple[float, float] | None = None
    """Pixels per `resolution_unit` along x and y."""
    resolution_unit: int = INCH
    geo_tags: dict[int, Any] = field(default_factory=dict)
    gdal_metadata: str | None = None
    nodata: float | None = None
    stored_dtype: np.dtype | None = None
    """Of a file with `nodata`, which is read as floats with NaN."""
    dialect: str | None = None
    """`imagej` or `ome`."""
    series: tuple[Series, ...] = ()
    frame_durations: tuple[float, ...] = ()
    """Of an animation, in milliseconds."""

    def scale(self, x_factor: float, y_factor: float) -> FileMetadata:
        """Return the metadata of an image of the same area with so many times the pixels."""
        factors = {"PhysicalSizeX": x_factor, "PhysicalSizeY": y_factor}

        def scale_series(series: Series) -> Series:
            sizes = {key: series.attributes[key] / factors[key] for key in factors if key in series.attributes}
            return series._replace(attributes={**series.attributes, **sizes})

        return replace(
            self,
            resolution=self.resolution and (self.resolution[0] * x_factor, self.resolution[1] * y_factor),
            geo_tags=geotiff.scale_tags(self.geo_tags, (x_factor, y_factor)),
            series=tuple(map(scale_series, self.series)),
        )

    def drop_value_units(self) -> FileMetadata:
        """Return the metadata of an image of the same scene whose values measure something else."""
        return replace(self, gdal_metadata=None, nodata=None, stored_dtype=None)

    def get_pillow_options(self) -> dict[str, Any]:
        """Return `exif` and `dpi` as `Image.save` takes them."""
        options: dict[str, Any] = {}
        if self.descriptive_tags or self.exif_directories:
            exif = Image.Exif()
            exif.update(self.descriptive_tags | self.exif_directories)
            options["exif"] = exif.tobytes()
        if self.resolution and (units_per_inch := {INCH: 1, CENTIMETER: 2.54}.get(self.resolution_unit)):
            options["dpi"] = tuple(value * units_per_inch for value in self.resolution)
        return options


def read_metadata(path: str) -> FileMetadata:
    """Read the metadata of a file whose pixels are readable."""
    with open_binary(path) as file:
        if is_dicom(file, path):
            return _read_dicom(file)
        is_tiff = file.read(4) in tiff.SIGNATURES
        file.seek(0)
        return _read_tiff(file) if is_tiff else _read_with_pillow(file)


def encode_exif_directory(pointer_tag: int, tags: Mapping[int, Any], offset: int = 0) -> bytes:
    """Return the bytes of a little-endian directory that will start at `offset` in a TIFF."""
    directory = ImageFileDirectory_v2(prefix=b"II", group=pointer_tag)
    directory.update(tags)
    return directory.tobytes(offset)


def _read_dicom(file: IO[bytes]) -> FileMetadata:
    """Only the pixel spacing is kept, as most other attributes identify the patient."""
    spacing = dicom.find_pixel_spacing(dicom.read_dataset(file))
    return FileMetadata(resolution=spacing and (10 / spacing[1], 10 / spacing[0]), resolution_unit=CENTIMETER)


def _read_with_pillow(file: IO[bytes]) -> FileMetadata:
    if file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX:
        return FileMetadata()
    with Image.open(file, formats=FORMATS) as image:
        exif = image.getexif()
        text = {key: str(image.info[key]) for key in PNG_TEXT_KEYS if key in image.info}
        resolution = _orient_resolution(image.info.get("dpi"), exif.get(Base.Orientation))
        metadata = replace(_select_exif(exif), png_text=text, resolution=resolution)
        if image.format == "MPO" or not getattr(image, "is_animated", False):
            return metadata
        durations = (frame.copy().info.get("duration", 0) for frame in ImageSequence.Iterator(image))
        return replace(metadata, frame_durations=tuple(durations))


def _read_tiff(file: IO[bytes]) -> FileMetadata:
    exif = Image.Exif()
    exif.load_from_fp(file)
    metadata = _select_exif(exif)
    file.seek(0)
    with tiff.open_tiff_file(file) as source:
        page: Any = source.series[0].keyframe
        tags = page.tags
        if source.is_ome or source.is_imagej or source.is_shaped:  # The description holds their layout.
            metadata.descriptive_tags.pop(Base.ImageDescription, None)
        nodata = tags.valueof(tiff.GDAL_NODATA)
        return replace(
            metadata,
            resolution=_orient_resolution(page.resolution, tags.valueof("Orientation")),
            resolution_unit=page.resolutionunit,
            geo_tags={code: tags.valueof(code) for code in geotiff.TAG_TYPES if code in tags},
            gdal_metadata=tags.valueof(GDAL_METADATA),
            nodata=None if nodata is None else float(nodata),
            stored_dtype=None if nodata is None else page.dtype,
            dialect="ome" if source.is_ome else "imagej" if source.is_imagej else None,
            series=tuple(_describe_series(source, series) for series in tiff.list_image_series(source)),
        )


def _describe_series(source: tifffile.TiffFile, series: Any) -> Series:
    axes = "" if tiff.is_sliced_image(series) else series.axes[: series.axes.rindex("Y")]
    lengths = [(axis, length) for axis, length in zip(axes, series.shape, strict=False) if axis not in "CS"]
    attributes = {}
    if source.is_ome:
        images = tifffile.xml2dict(source.ome_metadata or "")["OME"]["Image"]
        pixels = (images[source.series.index(series)] if isinstance(images, list) else images)["Pixels"]
        attributes = {key: value for key, value in pixels.items() if key.startswith(_OME_CALIBRATION_PREFIXES)}
    elif source.is_imagej:
        entries = (source.imagej_metadata or {}).items()
        scalars = {key: value for key, value in entries if isinstance(value, str | int | float)}
        attributes = {key: value for key, value in scalars.items() if key not in _IMAGEJ_LAYOUT_KEYS}
    return Series("".join(axis for axis, _ in lengths), tuple(length for _, length in lengths), "C" in axes, attributes)


def _select_exif(exif: Image.Exif) -> FileMetadata:
    descriptive_tags = {int(tag): exif[tag] for tag in DESCRIPTIVE_TAGS if isinstance(exif.get(tag), str)}
    directories = {
        int(pointer): _select_valid_tags(pointer, exif.get_ifd(pointer)) for pointer in (IFD.Exif, IFD.GPSInfo)
    }
    return FileMetadata(descriptive_tags, {pointer: tags for pointer, tags in directories.items() if tags})


def _select_valid_tags(pointer_tag: int, tags: Mapping[int, Any]) -> dict[int, Any]:
    valid_tags = {}
    for tag, value in tags.items():
        # Cameras write values of other types than the standard's, on which Pillow raises anything.
        with suppress(Exception):
            if tag not in STALE_EXIF_TAGS and encode_exif_directory(pointer_tag, {tag: value}):
                valid_tags[tag] = value
    return valid_tags


def _orient_resolution(resolution: Any, orientation: int | None) -> tuple[float, float] | None:
    if not resolution or not all(0 < value < math.inf for value in resolution):
        return None
    x, y = map(float, resolution)
    return (y, x) if orientation in (5, 6, 7, 8) else (x, y)
