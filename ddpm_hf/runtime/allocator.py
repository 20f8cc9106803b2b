"""Keeping freed memory for the next layer."""

import ctypes
import platform
from functools import cache

# The numbers of glibc's two options, and the largest value that it takes for the second.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
LARGEST_REUSED_BLOCK = 2**25
MOST_KEPT = 2**30


def keep_freed_memory() -> None:
    """glibc would give a layer's memory back to the system, which would then clear each page again for the next."""
    if libc := _glibc():
        libc.mallopt(M_MMAP_THRESHOLD, LARGEST_REUSED_BLOCK)
        libc.mallopt(M_TRIM_THRESHOLD, MOST_KEPT)


def release_freed_memory() -> None:
    if libc := _glibc():
        libc.malloc_trim(0)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
