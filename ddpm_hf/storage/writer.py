"""The one writer. It replaces only what it wrote, and a crash leaves the old file or the new, whole."""

import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from ddpm_hf.errors import UserError
from ddpm_hf.storage.ledger import ANY_CONTENT, Ledger, checksum
from ddpm_hf.storage.names import PRIVATE


class FileInUse(PermissionError):
    """Windows cannot replace a file that another program has open."""


class Writer:
    """Writes to a folder that `writing` holds."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.ledger = Ledger(folder)

    def check(self, names: Iterable[str]) -> None:
        """Refuse if any of these names is taken by a file that is not ours."""
        if taken := next(filter(self.ledger.is_foreign, names), None):
            raise UserError(
                f"{self.folder} already holds {taken}, which ddpm-hf did not write and will not replace. "
                "Move it away, or write to another folder."
            )

    def adopt(self, names: Iterable[str]) -> None:
        """Take over files that the user has asked to have replaced."""
        self.ledger.add(dict.fromkeys(names, ANY_CONTENT))

    @contextmanager
    def stage(self, *, checksums: bool = False, sync: bool = True) -> Iterator[Path]:
        """A scratch folder whose files move to the same places in the folder if the block succeeds.

        Args:
            checksums: the files stay ours only while they are unchanged.
            sync: they outlast a power cut as well as a crash.
        """
        with _scratch(self.folder / PRIVATE, self.folder) as stage:
            yield stage
            names = staged_names(stage)
            self.check(names)
            self.ledger.add({name: checksum(stage / name) if checksums else ANY_CONTENT for name in names}, sync=sync)
            _move(names, stage, self.folder, sync)

    def append(self, name: str, text: str) -> None:
        self.check([name])
        self.ledger.add({name: ANY_CONTENT})
        with _named_errors(self.folder / name), (self.folder / name).open("a", encoding="utf-8") as file:
            file.write(text)

    def remove(self, names: Collection[str]) -> None:
        """Delete those of these files that are ours."""
        for name in names:
            if not self.ledger.is_foreign(name):
                (self.folder / name).unlink(missing_ok=True)
        self.ledger.forget(names)


@contextmanager
def writing(folder: Path, wait: float = 0) -> Iterator[Writer]:
    """Hold `folder` against other jobs, after at most `wait` seconds. It is let go if this process dies."""
    _refuse_hub_cache(folder)
    private = folder / PRIVATE
    with _named_errors(folder):
        private.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(private / "lock").acquire(timeout=wait)
    except Timeout:
        raise UserError(f"Another job is using {folder}. Wait for it, or write to another folder.") from None
    with lock:
        for left_by_crash in private.glob(f"{PRIVATE}-*"):
            shutil.rmtree(left_by_crash, ignore_errors=True)
        yield Writer(folder)


class OutputFile:
    """One file that the user named. It is checked before the work is done, so that none is wasted."""

    def __init__(self, path: Path, suffixes: Collection[str], overwrite: bool, beside: Collection[str] = ()) -> None:
        """`beside` has the suffix of each other file that comes with it."""
        if path.suffix.lower() not in suffixes:
            raise UserError(f"{path} must end in {' or '.join(suffixes)}.")
        _refuse_hub_cache(path.parent)
        self.path, self.overwrite, self.beside = path, overwrite, beside
        self._check()
        with _scratch(path.parent, path):  # Shows that the folder can be written to.
            pass

    @contextmanager
    def stage(self) -> Iterator[Path]:
        """The path to write to."""
        with _scratch(self.path.parent, self.path) as stage:
            yield stage / self.path.name
            self._check()
            _move(staged_names(stage), stage, self.path.parent, sync=True)

    def is_taken(self, path: Path) -> bool:
        return path.exists()

    def _check(self) -> None:
        if self.path.is_dir():
            raise UserError(f"{self.path} is a folder. Choose another name.")
        if self.is_taken(self.path) and not self.overwrite:
            raise UserError(f"{self.path} exists. Choose another name, or add --overwrite.")
        # --overwrite speaks of the file that was named. A second file that stands alone is someone else's.
        for other in map(self.path.with_suffix, self.beside):
            if self.is_taken(other) and not (self.overwrite and self.path.exists()):
                raise UserError(f"{other} exists, and would be replaced with {self.path.name}. Choose another name.")


def _refuse_hub_cache(folder: Path) -> None:
    """A change there would reach every program that loads the repository."""
    for parent in (folder.resolve(), *folder.resolve().parents):
        if parent.name.startswith(("models--", "datasets--")) and (parent / "snapshots").is_dir():
            raise UserError(f"{folder} is in the Hub's cache, which is never written to. Write to another folder.")


@contextmanager
def _scratch(parent: Path, target: Path) -> Iterator[Path]:
    with _named_errors(target):
        parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=f"{PRIVATE}-", dir=parent, ignore_cleanup_errors=True) as stage:
            yield Path(stage)


@contextmanager
def _named_errors(target: Path) -> Iterator[None]:
    try:
        yield
    except FileInUse:
        raise
    except (OSError, SafetensorError) as error:
        raise OSError(f"Cannot write to {target}: {error}") from error


def staged_names(stage: Path) -> list[str]:
    """Deepest first, so that a pipeline's index comes after its parts."""
    names = [path.relative_to(stage).as_posix() for path in stage.rglob("*") if path.is_file()]
    return sorted(names, key=lambda name: (-name.count("/"), name))


def _move(names: list[str], stage: Path, folder: Path, sync: bool) -> None:
    for name in names if sync else ():
        with (stage / name).open("rb+") as file:
            os.fsync(file.fileno())
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            (stage / name).replace(folder / name)
        except PermissionError as error:
            raise FileInUse(f"Cannot replace {folder / name}. Close any program that has it open.") from error
