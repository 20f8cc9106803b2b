"""From a column's values to classes: which values mean no label, and which columns cannot be classes."""

import re
from collections import defaultdict

import numpy as np

from ddpm_hf.data.source import Labelling, labelling
from ddpm_hf.errors import UserError, listing

# As `datasets` and most tools write a missing class index.
MISSING_INDEX = "-1"
# As R and pandas write a missing number. Beside text labels they are text.
MISSING_NUMBERS = {"NA", "nan", "NaN"}
MAX_FRACTIONAL_CLASSES = 10
# With this many classes, and this many of them per labeled image, the values are measurements, ids or captions.
MIN_SUSPECT_CLASSES, MAX_CLASSES_PER_IMAGE = 20, 0.75


def remove_missing_labels(labels: Labelling) -> Labelling:
    """Return `labels` with None for the values that mark a missing one."""
    names, values = labels
    if not MISSING_NUMBERS.isdisjoint(names) and all(name in MISSING_NUMBERS or _is_number(name) for name in names):
        names, values = remove_labels(labels, MISSING_NUMBERS)
    if "0" in names and all(name == MISSING_INDEX or name.isdecimal() for name in names):
        names = [name for name in names if name != MISSING_INDEX]
    return names, values


def remove_labels(labels: Labelling, removed_names: set[str]) -> Labelling:
    return labelling([None if value in removed_names else value for value in labels[1]])


def check_class_names(names: list[str], labels: np.ndarray) -> None:
    """Reject classes that would train a model on something other than what was meant."""
    spellings = defaultdict(list)
    for name in names:
        spellings[name.casefold()].append(name)
    for first, *others in spellings.values():
        if others and len(first) > 1:  # The letters a and A are two classes.
            raise UserError(
                f"The labels {first!r} and {others[0]!r} differ only in case. Use one spelling for each class."
            )
    class_count = len(np.unique(labels[labels >= 0]))
    fraction_count = sum(_is_number(name) and not re.fullmatch(r"[-+]?\d+", name) for name in names)
    is_one_per_image = class_count >= max(MIN_SUSPECT_CLASSES, MAX_CLASSES_PER_IMAGE * (labels >= 0).sum())
    if is_one_per_image or fraction_count > MAX_FRACTIONAL_CLASSES:
        raise UserError(
            f"{len(labels)} images have {class_count} distinct labels ({listing(names, 3)}), which look like "
            "measurements or captions.\nGroup them into a few classes, or choose another --label-column."
        )


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?", text, re.IGNORECASE))
