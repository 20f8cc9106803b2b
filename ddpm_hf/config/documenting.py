"""Describing each argument once, for every function that takes it."""

import inspect
import re
import textwrap
from collections.abc import Callable

from ddpm_hf.config.settings import Settings

ARGS_SECTION = re.compile(r"^Args:\n((?:    .*\n?)*)", re.MULTILINE)
ENTRY = re.compile(r"^    (\w+): (.*(?:\n        .*)*)", re.MULTILINE)
type Source = type[Settings] | Callable[..., object]


def with_help_of[F: Callable[..., object]](*sources: Source) -> Callable[[F], F]:
    """Completes a docstring's `Args` from settings, or from the docstrings of other functions."""

    def decorate(function: F) -> F:
        text = inspect.cleandoc(function.__doc__ or "")
        known: dict[str, str] = {}
        for source in (function, *sources):
            known = descriptions(source) | known
        # `inspect.signature` would evaluate the annotations, and so set off their lazy imports.
        names = inspect.getargs(function.__code__).args
        entries = [f"{name}: {known[name]}" for name in names if name in known]
        wrapped = (textwrap.fill(entry, 110, initial_indent=" " * 4, subsequent_indent=" " * 8) for entry in entries)
        section = "\n".join(["Args:", *wrapped, ""])
        if ARGS_SECTION.search(text):
            function.__doc__ = ARGS_SECTION.sub(lambda _: section, text)
        else:
            function.__doc__ = text.replace("Returns:", f"{section}\nReturns:")
        return function

    return decorate


def descriptions(source: Source) -> dict[str, str]:
    """By the argument's name, each on one line."""
    if isinstance(source, type) and issubclass(source, Settings):
        found = {}
        for name, field in source.model_fields.items():
            has_default = field.default_factory is None and field.default is not None
            found[name] = f"{field.description}" + (f" Default: {field.default!r}." if has_default else "")
    else:
        section = ARGS_SECTION.search(inspect.cleandoc(source.__doc__ or ""))
        found = dict(ENTRY.findall(section[1])) if section else {}
    return {name: " ".join(text.split()) for name, text in found.items()}
