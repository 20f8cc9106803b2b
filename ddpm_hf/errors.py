"""What the package raises for a mistake that the user can mend. Any other error is a fault, and keeps its traceback."""

from collections.abc import Sequence
from typing import SupportsFloat


class UserError(ValueError):
    """Bad input. The message names the cause and the way out.

    Examples:
        >>> try:
        ...     pipe(num_inference_steps=0)
        ... except UserError as error:
        ...     print(error)
    """


def whole_number(value: SupportsFloat, what: str) -> int:
    """`int(value)`, which would round 0.5 to 0 in silence."""
    number = float(value)
    if not number.is_integer():
        raise UserError(f"{what} must be a whole number, not {number:g}.")
    return int(number)


def positive_count(count: int) -> int:
    if isinstance(count, str | list):
        raise UserError(f"A DDPM takes no text prompt. Give the number of images in the place of {count!r}.")
    if count < 1:
        raise UserError(f"The number of images must be at least 1, not {count}.")
    return count


def flag(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


def one_line(cause: object, most: int | None = 300) -> str:
    """Another library's error, fit to quote in ours."""
    return " ".join(str(cause).split())[:most]


def listing(names: Sequence[str], most: int = 10) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
