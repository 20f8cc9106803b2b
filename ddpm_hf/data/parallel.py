"""Decoding on all the cores. The decoders let go of the interpreter, so threads are enough."""

import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import psutil

from ddpm_hf.runtime.hardware import usable_cores

# Small images spend their time in Python, where threads would only get in each other's way.
MIN_SECONDS = 5e-4
# Images for each core between one timing and the next.
STRETCH = 64
# What decoding the largest image that is allowed may take.
BYTES_PER_THREAD = 2**29


def map_in_order[A, B](function: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """`map`, which uses threads for as long as the items prove slow."""
    waiting = iter(items)
    for first in waiting:
        began = time.perf_counter()
        result = function(first)
        is_slow = time.perf_counter() - began > MIN_SECONDS
        yield result
        stretch = islice(waiting, STRETCH * usable_cores())
        yield from _threaded(function, stretch) if is_slow else map(function, stretch)


def _threaded[A, B](function: Callable[[A], B], items: Iterator[A]) -> Iterator[B]:
    threads = max(1, min(usable_cores(), psutil.virtual_memory().available // BYTES_PER_THREAD))
    # The threads each silence warnings in turn, and may restore the filters out of order.
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(threads) as pool:
        running: deque[Future[B]] = deque(pool.submit(function, item) for item in islice(items, 4 * threads))
        while running:
            result = running.popleft().result()
            running.extend(pool.submit(function, item) for item in islice(items, 1))
            yield result
