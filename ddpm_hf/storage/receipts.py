"""Which results in a directory are finished, so that an interrupted job can go on.

A receipt is a digest of a job, its inputs, and one output's name and content. It matches nothing once any has changed.
"""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from ddpm_hf.storage.ledger import checksum
from ddpm_hf.storage.names import RECEIPTS
from ddpm_hf.storage.writer import OutputFile


class Receipts:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.path = directory / RECEIPTS
        self.digests = set(self.path.read_bytes().split()) if self.path.is_file() else set()

    def has_receipt(self, key: str, path: Path) -> bool:
        return bool(self.digests) and path.is_file() and self._compute_digest(key, path, path) in self.digests

    def add_receipt(self, key: str, path: Path, staged_path: Path) -> None:
        self.path.parent.mkdir(exist_ok=True)
        with self.path.open("ab") as file:
            file.write(b"\n" + self._compute_digest(key, path, staged_path))  # A line cut short spoils no other.
            file.flush()
            os.fsync(file.fileno())

    def _compute_digest(self, key: str, path: Path, content_path: Path) -> bytes:
        name = path.relative_to(self.directory).as_posix()
        return xxh3_128_hexdigest(os.fsencode(f"{key} {name} {checksum(content_path)}")).encode()


class ResumableFile(OutputFile):
    """An output that may replace what an earlier run of the same job wrote. `key` identifies the job and its inputs."""

    def __init__(
        self,
        path: Path,
        suffixes: Collection[str],
        overwrite: bool,
        beside: Collection[str],
        receipts: Receipts,
        key: str,
    ) -> None:
        self.receipts, self.key = receipts, key
        self.paths = [path, *map(path.with_suffix, beside)]
        self.finished_paths = [path for path in self.paths if receipts.has_receipt(key, path)]
        super().__init__(path, suffixes, overwrite, beside)

    @property
    def is_finished(self) -> bool:
        return self.finished_paths == self.paths

    def is_taken(self, path: Path) -> bool:
        return path.exists() and path not in self.finished_paths

    @contextmanager
    def stage(self) -> Iterator[Path]:
        with super().stage() as staged_path:
            yield staged_path
            for path in self.paths:  # Before the files move, so that a crash leaves none without its receipt.
                self.receipts.add_receipt(self.key, path, staged_path.with_name(path.name))
