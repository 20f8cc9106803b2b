"""Names that are either a path on this machine or a Hub id."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import BeforeValidator
from pydantic.fields import FieldInfo

from ddpm_hf.errors import UserError

IN_MEMORY = "<a Dataset given in Python>"
# For a run whose record has the digest of its data, but not its place.
UNKNOWN = "<not recorded>"


def _expand_home(value: Any) -> Any:
    """No shell has seen a path in a config file, or one given in Python."""
    if value == "":
        raise UserError("it is empty; give a value, or leave the setting out")
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value  # noqa: PTH111


Place = str | os.PathLike[str]
_PATH_VALIDATOR = BeforeValidator(_expand_home)
Location = Annotated[str, _PATH_VALIDATOR]
LocalPath = Annotated[Path, _PATH_VALIDATOR]


def is_path_field(field: FieldInfo) -> bool:
    """Return whether `field` is a `Location` or a `LocalPath`, optional or not."""
    return _PATH_VALIDATOR in field.metadata or not {Location, LocalPath}.isdisjoint(get_args(field.annotation))


def hub_id(name: str | None) -> str | None:
    """`name` if it can only mean a Hub repository. Anything else may be a path, and must not be published."""
    return name if name and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not Path(name).exists() else None


def anchored(name: str | None) -> str | None:
    """`name` in a form that means the same from any working directory."""
    if name is None or name in (IN_MEMORY, UNKNOWN) or hub_id(name):
        return name
    return os.path.abspath(name)  # noqa: PTH100 (resolving would lose the name of a linked file)
