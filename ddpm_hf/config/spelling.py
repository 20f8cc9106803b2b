"""Messages name flags on the command line, and arguments in Python."""

import functools
import inspect
import logging
import re
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import get_args

from ddpm_hf.errors import UserError

COMMAND = r"`[^`]*`|ddpm-hf .*"
FLAG = r"(?<![^\s(])--(?P<flag>[a-z][a-z-]*)(?![\w/])"
# It may be the flag's value.
FOLLOWING = r"(?P<following>:| -?[\w,:./~-]*\w)?"
# A command is matched whole, so that its flags stay.
MENTION = re.compile(f"{COMMAND}|{FLAG}{FOLLOWING}")
SPLITS = ("all", "train", "test", "validation")
is_command_line = ContextVar("is_command_line", default=False)
_message_rewriter: ContextVar[Callable[[str], str] | None] = ContextVar("message_rewriter", default=None)


def naming_arguments[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """For a function whose arguments are a command's flags."""

    def respell(message: str) -> str:
        return MENTION.sub(lambda mention: _as_argument(mention, inspect.signature(function).parameters), message)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if is_command_line.get():
            return function(*args, **kwargs)
        try:
            with _message_rewriter.set(respell):
                return function(*args, **kwargs)
        except (UserError, FloatingPointError, MemoryError, OSError) as error:
            if (message := respell(str(error))) != str(error):
                error.args = (message,)
            raise

    return call


def get_logger(name: str) -> logging.Logger:
    """Return a logger whose messages name Python arguments inside a `naming_arguments` call."""
    logger = logging.getLogger(name)
    logger.addFilter(_rewrite_record)
    return logger


def _rewrite_record(record: logging.LogRecord) -> bool:
    if rewrite := _message_rewriter.get():
        record.msg, record.args = rewrite(record.getMessage()), ()
    return True


def _as_argument(mention: re.Match[str], parameters: Mapping[str, inspect.Parameter]) -> str:
    name = (mention["flag"] or "").replace("-", "_")
    if name not in parameters:
        return mention[0]
    following = mention["following"] or ""
    value = following.strip()
    annotation = parameters[name].annotation
    kinds = get_args(annotation) or [annotation]
    if bool in kinds and following != ":":
        return f"{name}=True{following}"
    if value.isdecimal():
        return f"{name}={value}"
    choices = [choice for kind in kinds for choice in get_args(kind)]
    if value.split(",")[0] in choices or re.match(r"-?\d|.*/", value) or (name == "split" and value in SPLITS):
        return f'{name}="{value}"'
    return name + following
