"""From a file or its bytes to its header and its body. No network is needed, so a bad one is refused at once."""

import os
from pathlib import Path

import numpy as np

from ddpm_hf.codec.header import Header, Model
from ddpm_hf.data.folders import is_named_as, is_of_a_tool, named_files
from ddpm_hf.errors import UserError
from ddpm_hf.storage.names import COMPRESSED_SUFFIX

type Compressed = bytes | bytearray | memoryview | str | os.PathLike[str]
# No header is longer.
HEADER_BYTES = 16


def files_in(place: Path) -> dict[str, Path]:
    """By name."""

    def compressed(found: list[str]) -> list[str]:
        return [name for name in found if is_named_as(name, {COMPRESSED_SUFFIX}) and not is_of_a_tool(name)]

    return named_files(place, compressed, f"{COMPRESSED_SUFFIX} file")


def read(source: Compressed, model: Model) -> tuple[Header, np.ndarray]:
    """The header and the body."""
    if isinstance(source, str | os.PathLike):
        name, path = str(source), Path(source).expanduser()
        if not path.is_file():
            raise UserError(f"There is no file {name}. Give one that `compress` made.")
        with path.open("rb") as file:
            data = file.read(HEADER_BYTES)
            header = Header.read(data, model, name)
            data += file.read(header.longest_body + 1)
    elif isinstance(source, bytes | bytearray | memoryview):
        name, data = "the data", bytes(source)
        header = Header.read(data, model, name)
    else:
        raise UserError(f"Cannot decode a {type(source).__name__}. Pass the bytes that `compress` gave, or a path.")
    body = np.frombuffer(data, np.uint8)[len(header.to_bytes()) :]
    if len(body) > header.longest_body:
        raise UserError(f"Cannot decode {name}: it is damaged, as it is longer than its picture's own values.")
    return header, body
