"""Keeping what ddpm-hf writes apart from the data."""

from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

from ddpm_hf.errors import UserError
from ddpm_hf.storage.ledger import LEDGER, Ledger
from ddpm_hf.storage.names import MANIFEST, PRIVATE, RUN_SETTINGS, sample_index
from ddpm_hf.storage.writer import OutputFile


def picture_file(
    path: Path, suffixes: Collection[str], overwrite: bool, datasets: Iterable[str | None], beside: Collection[str] = ()
) -> OutputFile:
    """A picture to write."""
    check_outside_datasets(path, datasets)
    return OutputFile(path, suffixes, overwrite, beside)


def check_outside_datasets(path: Path, datasets: Iterable[str | None]) -> None:
    """No ledger lists a single file, so in a dataset's directory it would pass for data."""
    for dataset in filter(None, datasets):
        if Path(dataset).is_dir() and path.absolute().parent.resolve().is_relative_to(Path(dataset).resolve()):
            raise UserError(f"{path} would become part of the dataset in {dataset}. Write it outside that folder.")


def our_files(root: Path, files: list[str]) -> set[str]:
    """Those of `files` that a job wrote. Files that the user has put beside them are not among them."""
    ours = {file for file in files if PRIVATE in file and _is_private(file)}
    for folder in {_marked_folder(file) for file in files} - {None}:
        ledger = Ledger(root / str(folder))
        ours.update(f"{folder}{name}" for name in ledger.entries if ledger.owns(name))
    return ours


def drawn_samples(root: Path) -> list[str]:
    """The names of the samples that `ddpm-hf sample` drew in `root`, in order, whether or not they are still there."""
    indices = {name: sample_index(name) for name in Ledger(root).entries}
    return sorted((name for name in indices if indices[name] is not None), key=lambda name: indices[name] or 0)


def _is_private(file: str) -> bool:
    return any(part.startswith(PRIVATE) for part in PurePosixPath(file).parts)


def _marked_folder(file: str) -> str | None:
    """The folder, with its final slash, that `file` shows a job to have written to."""
    marks = (mark for mark in (LEDGER, MANIFEST, RUN_SETTINGS) if file == mark or file.endswith(f"/{mark}"))
    return next((file.removesuffix(mark) for mark in marks), None)
