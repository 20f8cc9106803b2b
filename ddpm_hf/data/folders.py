"""Folders of image files, on disk or in zips. Content decides what is an image."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from zipfile import is_zipfile

from PIL import Image

from ddpm_hf.config.settings import SourceSettings
from ddpm_hf.data import layouts, metadata, version1, version2
from ddpm_hf.data.companions import Column, find_mask_columns
from ddpm_hf.data.formats import Unreadable, Unsupported, foreign, opened
from ddpm_hf.data.formats.pillow import FORMATS
from ddpm_hf.data.layouts import Layout
from ddpm_hf.data.metadata import Metadata
from ddpm_hf.data.source import Labelling, Source, choose_column, fingerprint, labelling
from ddpm_hf.data.text import decode_text
from ddpm_hf.data.zips import Member, members
from ddpm_hf.errors import UserError, listing

# Each file's place on disk or in a zip, by its path in the dataset.
type Files = Mapping[str, str | Member]
# Programs keep copies and thumbnails in these.
TOOL_FOLDERS = (
    *(".ipynb_checkpoints", "__MACOSX", ".AppleDouble", "@eaDir", ".thumbnails", ".git", ".cache"),
    *(".Trash", "$RECYCLE.BIN"),
)
# What `--image-column` may call the images that are in no other column.
PRIMARY_COLUMNS = ("image", "images", "file_name")
_SUFFIXES = {".tif", ".tiff", ".dcm", *foreign.PICTURES}
_SUFFIXES |= {suffix for suffix, kind in Image.registered_extensions().items() if kind in FORMATS}


def list_files(root: Path, inside: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Every file's path from `root`, in order. Links are followed unless they lead back up."""
    if (real := root.resolve()) in inside:
        return
    with os.scandir(root) as entries:
        children = sorted((entry.name, entry.is_dir(), entry.is_file() or entry.is_symlink()) for entry in entries)
    for name, is_folder, is_file in children:
        if is_folder:
            yield from (f"{name}/{path}" for path in list_files(root / name, inside | {real}))
        elif is_file:
            yield name


def named_files(place: Path, select: Callable[[list[str]], list[str]], kind: str) -> dict[str, Path]:
    """One file, or those of a folder that `select` keeps, by name."""
    if not place.exists():
        raise UserError(f"There is no {place}. Give a {kind}, or a folder of them.")
    if not place.is_dir():
        return {place.name: place}
    names = select(list(list_files(place)))
    if not names:
        raise UserError(f"{place} holds no {kind}s.")
    return {name: place / name for name in names}


def on_disk(root: Path, files: Sequence[str]) -> dict[str, str | Member]:
    return {file: f"{root}{os.sep}{file}" for file in files}


def unzipped(files: Files, settings: SourceSettings) -> dict[str, str | Member]:
    """Each zip stands for a folder of its name."""
    found: dict[str, str | Member] = {}
    for file, place in files.items():
        if file.lower().endswith(".zip") and isinstance(place, str) and not Path(file).name.startswith("._"):
            found |= {f"{file[:-4]}/{name}": member for name, member in list_members(Path(place), settings).items()}
        else:
            found[file] = place
    return found


def list_members(path: Path, settings: SourceSettings) -> dict[str, Member]:
    return members(path, detects_encoding=settings.data_rules > 2)


def has_more_in_zips(files: Files, images: Sequence[str], settings: SourceSettings) -> bool:
    zips = {file: place for file, place in files.items() if file.lower().endswith(".zip") and is_zipfile(str(place))}
    return sum(map(_is_named_as_image, unzipped(zips, settings))) > len(images)


def _is_named_as_image(file: str) -> bool:
    return is_named_as(file, _SUFFIXES)


def is_named_as(file: str, suffixes: Collection[str]) -> bool:
    name = file.rpartition("/")[2]
    return name[name.rfind(".") :].lower() in suffixes and not name.startswith("._")  # macOS leaves ._ twins.


def is_of_a_tool(file: str) -> bool:
    return any(folder.partition("-")[0] in TOOL_FOLDERS for folder in file.split("/")[:-1])


def find_images(files: Files, settings: SourceSettings) -> list[str]:
    """Arrays count only where there are no other pictures, as beside those they are labels or features."""

    def is_image(file: str) -> bool:
        if _is_named_as_image(file):
            return True
        try:
            with opened(files[file]):
                return True
        except Unreadable as error:
            return isinstance(error, Unsupported)

    kept = [file for file in files if settings.data_rules == 1 or not is_of_a_tool(file)]
    arrays = {file: 0 for file in kept if file.lower().endswith(".npy")}
    return [file for file in kept if file not in arrays and is_image(file)] or list(filter(is_image, arrays))


def open_pictures(origin: Path | str, files: Files, settings: SourceSettings) -> dict[str, Source]:
    """The splits of the images among `files`. Where there are none, the error says what is there."""
    if images := find_images(files, settings):
        return folder_splits(files, images, settings, [])
    for file in files:
        if kind := foreign.describe_foreign(file):
            raise UserError(f"{origin} holds no images that can be read.\n{file} is {kind}.")
    raise UserError(f"{origin} holds no images" + (f", only {listing(list(files), 3)}." if files else "."))


def folder_splits(files: Files, images: list[str], settings: SourceSettings, notes: list[str]) -> dict[str, Source]:
    """`images` are among `files`."""
    is_current = settings.data_rules > 2
    names = metadata.NAMES if is_current else metadata.TEXT_NAMES
    sheets = [file for file in files if file.rpartition("/")[2].lower() in names]
    if stray := sorted(files.keys() - {*images, *sheets}):
        notes = [*notes, f"Left out {len(stray)} file(s) that are not images: {listing(stray, 3)}."]
    table = None
    if sheets and settings.data_rules > 1:
        table = Metadata(
            {sheet: _read(files[sheet]) for sheet in sheets}, decode_text if is_current else version2.decode_text
        )
    if table and not table.rows:
        notes = [*notes, f"{listing(sheets, 3)} is not used, as it has no column file_name."]
    if settings.label_column not in (None, "label") and table is None:
        raise UserError("Without a metadata.csv, a folder's classes are its folders' names. Leave --label-column out.")
    columns = _find_columns(files, images, table, settings) if is_current else {}
    companions = {file for column in columns.values() for file in column.files}
    images = [image for image in images if image not in companions]
    file_by_image = _select_column(images, columns, settings)
    if not (settings.image_column or settings.has_inputs):
        notes = [*notes, *(_describe_column(name, column) for name, column in columns.items())]
    layout = _layout(images, table, settings)
    groups: dict[str, list[str]] = {}
    for image in filter(layout.splits.__contains__, file_by_image):
        groups.setdefault(layout.splits[image], []).append(image)
    if unassigned := [image for image in images if image not in layout.splits]:
        notes = [*notes, f"Left out {len(unassigned)} image(s) that lie in no split: {listing(unassigned, 3)}."]
    if named := [image for image in groups.get("train", []) if layouts.split_of(image.rpartition("/")[2]) == "test"]:
        notes = [*notes, f"{len(named)} training image(s) have test in their names: {listing(named, 3)}."]

    def source(group: list[str]) -> Source:
        file_names = [file_by_image[image] for image in group]
        places = [files[name] for name in file_names]
        paths = dict.fromkeys(place.archive if isinstance(place, Member) else place for place in places)
        return Source(
            len(group),
            fingerprint(file_names, files=paths),
            lambda: zip(file_names, places, strict=True),
            lambda: _labels(group, layout, table, settings),
            tuple(notes),
            keys=group,
        )

    return {split: source(group) for split, group in groups.items()}


def _find_columns(
    files: Files, images: list[str], table: Metadata | None, settings: SourceSettings
) -> dict[str, Column]:
    """Return the files that a metadata column names, or else the masks."""
    if table and (file_columns := table.extract_file_columns(images)):
        return {
            name: Column([file for file in paths.values() if not table.has_row(file)], lambda _, paths=paths: paths)  # type: ignore[misc]
            for name, paths in file_columns.items()
        }
    return find_mask_columns(files, images, needs_name=settings.split == layouts.ALL)


def _select_column(images: list[str], columns: dict[str, Column], settings: SourceSettings) -> dict[str, str]:
    """Map each image to its file in the column that `settings` names."""
    requested = settings.image_column
    column_by_name = {_normalize_name(name): column for name, column in columns.items()}
    if requested and (column := column_by_name.get(_normalize_name(requested))):
        return column.match(images)
    if (
        requested
        and requested.lower() not in PRIMARY_COLUMNS
        and not (columns and all(requested in image.split("/") for image in images))
    ):
        if not columns:
            raise UserError(
                f"This folder has no column {requested!r}, and no masks beside its images. Leave --image-column out."
            )
        choose_column("image", requested, ["image", *columns], list(columns))
    return {image: image for image in images}


def _normalize_name(column: str) -> str:
    """`datasets` calls the column mask_file_name just mask."""
    return metadata.normalize_column(column).removesuffix("_file_name")


def _describe_column(name: str, column: Column) -> str:
    return (
        f"Left out {len(column.files)} mask(s) or input(s) that accompany the images: {listing(column.files, 2)}. "
        f"To train on pairs, give --input-column {name}. To generate these, give --image-column {name}."
    )


def _layout(images: list[str], table: Metadata | None, settings: SourceSettings) -> Layout:
    if settings.data_rules == 1:
        return version1.layout(images)
    if settings.split == layouts.ALL:
        return layouts.one_split(images, layouts.ALL)
    layout = layouts.find_layout(images, settings.split)
    if table is None or table.split_column is None or set(layout.splits.values()) != {"train"}:
        return layout
    splits = [layouts.split_of(value or "") for value in table.values(table.split_column, images)]
    if unplaced := [image for image, split in zip(images, splits, strict=True) if split is None]:
        raise UserError(
            f"The metadata's {table.split_column} does not say train, validation or test for {listing(unplaced, 3)}."
            f"\nFill it in, or give --split {layouts.ALL} to use every image."
        )
    return layout._replace(splits=dict(zip(images, map(str, splits), strict=True)))


def _labels(images: list[str], layout: Layout, table: Metadata | None, settings: SourceSettings) -> Labelling:
    loose = [image for image in images if image not in layout.classes]
    has_class_folders = not loose and len(set(layout.classes.values())) > 1
    if table and (column := table.label_column(settings.label_column, has_class_folders)):
        labels = labelling(table.values(column, images))
        return labels if settings.data_rules > 2 else version2.remove_missing_numbers(labels)
    if loose:
        raise UserError(
            f"Classes come from folder names or a metadata.csv, and {listing(loose, 3)} lie in no class's folder."
        )
    return labelling([layout.classes[image] for image in images])


def _read(place: str | Member) -> bytes:
    return place.read() if isinstance(place, Member) else Path(place).read_bytes()
