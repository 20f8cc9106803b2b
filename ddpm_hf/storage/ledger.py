"""Which files in a folder we wrote.

Each line of a folder's ledger is a checksum and a name. A file with a checksum stops being ours when it is changed.
One with "-" stays ours however it is damaged, so that it can be written again.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from xxhash import xxh3_64

from ddpm_hf.storage import version1
from ddpm_hf.storage.names import PRIVATE

LEDGER = f"{PRIVATE}/written"
ANY_CONTENT = "-"


def checksum(path: Path) -> str:
    digest = xxh3_64()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / LEDGER
        self.entries: dict[str, set[str]] = defaultdict(set)
        stored = self.path.read_text("utf-8", errors="replace").splitlines() if self.path.is_file() else []
        self.is_stored = bool(stored)
        lines = stored or [f"{ANY_CONTENT} {name}" for name in version1.written_files(folder)]
        for line in filter(None, lines):
            mark, _, name = line.partition(" ")
            self.entries[name].add(mark)

    def owns(self, name: str) -> bool:
        """Whether the file is there, and is the one that we wrote."""
        marks = self.entries.get(name)
        if not marks or not (self.folder / name).is_file():
            return False
        return ANY_CONTENT in marks or checksum(self.folder / name) in marks

    def is_foreign(self, name: str) -> bool:
        """Whether something of the user's has this name."""
        path = self.folder / name
        if not os.path.lexists(path) or self.owns(name):
            return False
        emptied_by_power_cut = name in self.entries and path.is_file() and path.stat().st_size == 0
        return not emptied_by_power_cut

    def add(self, marks: Mapping[str, str], *, sync: bool = True) -> None:
        new = {name: mark for name, mark in marks.items() if mark not in self.entries[name]}
        for name, mark in new.items():
            self.entries[name].add(mark)
        if not self.is_stored:
            self._rewrite()
        elif new:
            # Each line starts with its break, so that one cut short by a crash spoils no other.
            self._write(self.path, "a", (f"\n{mark} {name}" for name, mark in new.items()), sync)

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self.entries.pop(name, None)
        self._rewrite()

    def _rewrite(self) -> None:
        draft = self.path.with_suffix(".new")
        lines = [f"\n{mark} {name}" for name, marks in self.entries.items() for mark in sorted(marks)]
        self._write(draft, "w", lines or ["\n"], sync=True)
        draft.replace(self.path)
        self.is_stored = True

    @staticmethod
    def _write(path: Path, mode: str, lines: Iterable[str], sync: bool) -> None:
        with path.open(mode, encoding="utf-8") as file:
            file.writelines(lines)
            if sync:
                file.flush()
                os.fsync(file.fileno())
