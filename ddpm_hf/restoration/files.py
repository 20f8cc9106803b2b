"""From a file or a folder of pictures to the files of their results. All is checked before any work is done."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ddpm_hf.config.settings import SourceSettings
from ddpm_hf.data.folders import find_images, named_files, on_disk
from ddpm_hf.data.outputs import our_files
from ddpm_hf.errors import UserError
from ddpm_hf.storage.names import COMPRESSED_SUFFIX, SAMPLE_GRID

PICTURE_SUFFIXES = (".png", ".tif", ".tiff")


class Task(NamedTuple):
    name: str
    """The picture's path within its folder."""
    source: Path
    output: Path
    """In a folder it has no suffix of its own yet, as that depends on the result."""


class Output(NamedTuple):
    """A file that a job will write."""

    path: Path
    allowed_suffixes: Sequence[str]
    side_suffixes: Sequence[str] = ()
    """Of the files with the same stem that are written with it."""


def pictures_in(place: Path) -> dict[str, Path]:
    """By name."""

    def pictures(found: list[str]) -> list[str]:
        names = find_images(on_disk(place, found), SourceSettings())
        ours = our_files(place, found)
        return [name for name in names if name not in ours] or [name for name in names if name != SAMPLE_GRID]

    return named_files(place, pictures, "picture")


def tasks_for(place: Path, pictures: dict[str, Path], output: Path) -> list[Task]:
    """`pictures` are those in `place`."""
    if not place.is_dir():
        return [Task(place.name, place, output)]
    if output.resolve().is_relative_to(place.resolve()):
        raise UserError(f"The results would mix with the pictures in {place}. Give an --output outside that folder.")
    if output.is_file() or output.suffix.lower() in (*PICTURE_SUFFIXES, COMPRESSED_SUFFIX):
        raise UserError(f"{place} is a folder, so --output must be one too, and {output} names a file.")
    stems = {name: str(PurePosixPath(name).with_name(PurePosixPath(name).stem)) for name in pictures}
    # a.jpg and a.png each keep their whole name, and so a.jpg.png must too.
    counts = Counter(word.casefold() for name, stem in stems.items() for word in {name, stem})
    return [
        Task(name, path, output / (stems[name] if counts[stems[name].casefold()] == 1 else name))
        for name, path in pictures.items()
    ]


def check_outputs(outputs: Sequence[Output], inputs: Iterable[Path], replaceable: Path | None) -> None:
    """Refuse outputs that would replace one another, or an input other than `replaceable`."""
    paths = [path for output in outputs for path in (output.path, *map(output.path.with_suffix, output.side_suffixes))]
    if repeated := [name for name, count in Counter(str(path).casefold() for path in paths).items() if count > 1]:
        raise UserError(f"Two results would both be written to {repeated[0]}. Rename one of their inputs.")
    input_ids = set(map(_get_file_id, inputs))
    for path in paths:
        if path != replaceable and path.exists() and _get_file_id(path) in input_ids:
            raise UserError(f"{path} is an input, and a result would replace it. Choose another --output.")


def _get_file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
