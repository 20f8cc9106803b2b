"""Finding each picture's partner in another folder, by name."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath

from ddpm_hf.errors import UserError

MASK_WORDS = (
    r"masks?|labels?|annotations?|seg|segmentations?|trimaps?|gt|gtfine|gtcoarse|ground_?truth|segmentationclass"
)
# As in x_mask001, 0001x4, and Cityscapes' x_leftImg8bit beside x_gtFine_labelIds.
MASK_SUFFIX = re.compile(rf"[_\-. ]({MASK_WORDS})(?:\d*|[_\-. ]\w+)$", re.IGNORECASE)
_ROLE_SUFFIX = re.compile(
    rf"{MASK_SUFFIX.pattern}|(?:(?<=\d)|[_\-. ])x\d+$|[_\-. ](?:lr|hr|img|image|input|target|leftimg8bit)$"
)


def partners(names: Sequence[str], others: Sequence[str]) -> list[int | None]:
    """The index in `others` for each of `names`: that of the same path, or name if either is in no folder.

    Extensions, capitals and endings such as _mask or x4 do not count, unless they tell two files apart.
    """
    places = defaultdict(list)
    for index, other in enumerate(others):
        places["exact", False, other].append(index)
        for ignores_role in (False, True):
            path, stem = _normalize(other, ignores_role)
            places["path", ignores_role, path].append(index)
            places["stem", ignores_role, stem].append(index)
    found = []
    owners: dict[int, str] = {}
    for name in names:
        keys = [("exact", False, name)]
        for ignores_role in (False, True):
            path, stem = _normalize(name, ignores_role)
            keys += [("path", ignores_role, path), ("stem" if path == stem else "path", ignores_role, stem)]
        matches = next(filter(None, map(places.get, keys)), [])
        if len(matches) > 1:
            raise UserError(f"{name} could go with {others[matches[0]]} or {others[matches[1]]}. Rename one of them.")
        if matches and owners.setdefault(matches[0], name) != name:
            raise UserError(f"{others[matches[0]]} could go with {owners[matches[0]]} or {name}. Rename one of them.")
        found.append(matches[0] if matches else None)
    return found


def _normalize(name: str, ignores_role: bool) -> tuple[str, str]:
    """Return the path and the file's name with no extension. Both keep the number of a stack's page."""
    page = re.search(r"(#\d+)?$", name)[0]  # type: ignore[index]
    path = PurePosixPath(unicodedata.normalize("NFC", name.removesuffix(page)).casefold())
    stem = (ignores_role and _ROLE_SUFFIX.sub("", path.stem)) or path.stem
    return str(path.with_name(stem + page)), stem + page
