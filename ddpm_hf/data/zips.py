"""Files inside a zip, which are read where they are."""

import re
import zipfile
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ddpm_hf.errors import UserError
lazy from ddpm_hf.data.text import decode_text

MAX_MEMBER_BYTES = 2**31
UTF8_FLAG = 0x800


class Member(NamedTuple):
    archive: str
    name: str

    @classmethod
    def of_link(cls, link: str) -> Member | None:
        """From the form in which `datasets` points into an archive that it has downloaded."""
        found = re.fullmatch(r"zip://(.+?)::(.+)", link)
        return cls(found[2], found[1]) if found else None

    def read(self) -> bytes:
        archive = _open(self.archive)
        if archive.getinfo(self.name).file_size > MAX_MEMBER_BYTES:
            raise UserError(f"it unpacks to more than {MAX_MEMBER_BYTES // 2**30} GiB")
        return archive.read(self.name)


def members(path: Path, detects_encoding: bool = True) -> dict[str, Member]:
    """By their paths, in the order that they would have in a folder."""
    try:
        entries = _open(str(path)).infolist()
    except zipfile.BadZipFile:
        raise UserError(f"{path} is not a whole zip file. Download or copy it again.") from None
    names = {entry.filename: entry.filename for entry in entries}
    undeclared = [
        entry.filename for entry in entries if not entry.flag_bits & UTF8_FLAG and not entry.filename.isascii()
    ]
    if undeclared and detects_encoding:  # zipfile has decoded them as cp437, which keeps every byte.
        text = decode_text("\n".join(undeclared).encode("cp437"), f"The list of files in {path.name}")
        names |= zip(undeclared, text.split("\n"), strict=False)
    paths = {decoded.replace("\\", "/").removeprefix("./"): name for name, decoded in names.items()}
    files = sorted((file for file in paths if not file.endswith("/")), key=lambda file: file.split("/"))
    return {file: Member(str(path), paths[file]) for file in files}


def _open(path: str) -> zipfile.ZipFile:
    stat = Path(path).stat()
    return _open_version(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns))


@lru_cache(maxsize=8)
def _open_version(path: str, version: tuple[int, ...]) -> zipfile.ZipFile:
    """Reading the table of contents for each file would take time that grows with the square of their number."""
    return zipfile.ZipFile(path)
