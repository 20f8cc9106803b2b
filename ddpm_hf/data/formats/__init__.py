"""One picture, in whatever form people keep it. Its content decides which reader opens it."""

from ddpm_hf.data.formats.opening import InMode, Raw, Transformed, opened, read_pages
from ddpm_hf.data.formats.stored import Stored, Unreadable, Unsupported, Values

__all__ = ["InMode", "Raw", "Stored", "Transformed", "Unreadable", "Unsupported", "Values", "opened", "read_pages"]
