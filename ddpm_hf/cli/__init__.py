"""The `ddpm-hf` command: parse, call the library, print."""

from ddpm_hf.cli.main import main

__all__ = ["main"]
