"""The layout of --help."""

import re
from argparse import OPTIONAL, PARSER, Action, HelpFormatter
from collections.abc import Iterable
from copy import copy

# In this order, before the others.
COMMON_FLAGS = (
    *("--help", "--model", "--image", "--input", "--mask", "--dataset", "--output-dir", "--output", "--resume"),
    *("--init-from", "--preset", "--max-steps", "--max-minutes", "--num-images", "--num-samples", "--steps"),
    *("--bytes", "--psnr", "--sharp", "--sigma", "--factor", "--resolution", "--batch-size", "--conditional"),
    *("--augment", "--overwrite", "--seed", "--device"),
)
# No command line can hold this, so "None" and "null" stay valid names for classes, columns and directories.
NO_VALUE = "\0"
# What pydantic-settings adds, where it tells the reader nothing.
EMPTY_DEFAULT = re.compile(rf" ?\(default: ({NO_VALUE}|False|\[\])\)")


class Formatter(HelpFormatter):
    """Puts the common flags first, and leaves the rest out of the line of usage."""

    def add_usage(
        self, usage: str | None, actions: Iterable[Action], groups: Iterable, prefix: str | None = None
    ) -> None:
        needed = [_plain(action) for action in actions if action.required or not action.option_strings]
        if prefix is None:  # Otherwise argparse is working out a command's name.
            needed.append(Action([], "FLAGS", nargs=OPTIONAL))
        super().add_usage(usage, needed, groups, prefix)

    def add_arguments(self, actions: Iterable[Action]) -> None:
        super().add_arguments(sorted(map(_plain, actions), key=_rank))


def _plain(action: Action) -> Action:
    plain = copy(action)
    plain.help = action.help and EMPTY_DEFAULT.sub("", action.help).replace("default factory:", "default:")
    if action.nargs == PARSER:
        plain.metavar = "COMMAND"
    return plain


def _rank(action: Action) -> int:
    places = (COMMON_FLAGS.index(flag) for flag in action.option_strings if flag in COMMON_FLAGS)
    return min(places, default=len(COMMON_FLAGS))
