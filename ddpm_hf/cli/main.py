"""From a command line to a command, and from a user's mistake to a short message."""

import atexit
import gc
import io
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType

from pydantic import ValidationError
from pydantic_settings import CliSettingsSource, SettingsError, get_subcommand

from ddpm_hf import __version__
from ddpm_hf.cli.commands import Commands
from ddpm_hf.cli.help import Formatter
from ddpm_hf.cli.reports import REPORTS
from ddpm_hf.config.settings import Settings, describe_mistake
from ddpm_hf.config.spelling import is_command_line
from ddpm_hf.errors import UserError

# As other training scripts have them.
SYNONYMS = {"--epochs": "--max-steps", "--num_epochs": "--max-steps", "--lr": "--learning-rate"}


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows has no β.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options = parse(arguments)
        name = arguments[0].replace("-", "_")
        # Only now is torch imported, so --help and a mistyped flag answer at once.
        with is_command_line.set(True):
            result = _import_job(name).run(options)
        if name in REPORTS and os.environ.get("RANK", "0") == "0":
            REPORTS[name](options, result)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        message = explain(error)
        if message is None or os.environ.get("DDPM_HF_TRACEBACK"):
            raise
        print(f"ddpm-hf: error: {message}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ValueError) else 1)


def _import_job(name: str) -> ModuleType:
    module = f"ddpm_hf.jobs.{name}"
    if "torch" in sys.modules:  # The process is someone else's.
        return import_module(module)
    # Huge pages spare each large activation thousands of page faults. torch reads this once.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Looking for garbage among the libraries' objects would take a quarter of the start-up.
    gc.disable()
    try:
        return import_module(module)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Triton would report its frozen objects as leaks.


def parse(arguments: list[str]) -> Settings:
    source = CliSettingsSource(Commands, formatter_class=Formatter, parse_args_method=_parse_or_suggest)  # type: ignore[var-annotated]
    source.root_parser.add_argument("--version", action="version", version=f"ddpm-hf {__version__}")
    return get_subcommand(Commands(_cli_settings_source=source(args=arguments)))  # type: ignore[call-arg, return-value]


def _parse_or_suggest(parser: ArgumentParser, arguments: list[str], namespace: Namespace | None = None) -> Namespace:
    parsed, unknown = parser.parse_known_args(arguments, namespace)
    if unknown:
        typed = unknown[0].partition("=")[0]
        meant = SYNONYMS.get(typed, typed) if typed.startswith("-") else "--dataset"
        near = get_close_matches(meant, Commands.flags_of(arguments[0]), n=1, cutoff=0.75)
        suggestion = f" (perhaps {near[0]})" if near else ""
        raise SettingsError(f"unrecognized arguments: {' '.join(unknown)}{suggestion}")
    return parsed


def explain(error: Exception) -> str | None:
    """At most two lines for a failure that the user can mend, and None for a fault of ours."""
    if isinstance(error, ValidationError):
        return describe_mistake(error)
    if isinstance(error, SettingsError):
        return f"{str(error).removeprefix('error parsing CLI: ')}. See --help."
    if isinstance(error, UserError | OSError | FloatingPointError | MemoryError) and str(error):
        return "\n".join([line for line in str(error).splitlines() if line.strip()][:2])
    if isinstance(error, RuntimeError | MemoryError) and _is_out_of_memory(error):
        return "Out of memory. Use a smaller --batch-size."
    if isinstance(error, import_module("huggingface_hub.utils").httpx.HTTPError):
        return f"The connection to the Hub failed: {error} Check the network, and try again."
    return None


def _is_out_of_memory(error: Exception) -> bool:
    return import_module("ddpm_hf.runtime.hardware").is_out_of_memory(error)
