"""Making the package's log messages and progress visible while a job runs."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps

from diffusers.utils import logging as diffusers_logging
from tqdm.auto import tqdm

REPORT_SECONDS = 15


class _OncePerJob(logging.Filter):
    """A warning that holds for each batch need not be read for each."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        is_new = record.getMessage() not in self.seen
        self.seen.add(record.getMessage())
        return is_new


def _share_between_threads[**P](
    create_context: Callable[P, AbstractContextManager[None]],
) -> Callable[P, AbstractContextManager[None]]:
    """Reference-count a context that changes global state, since overlapping calls would restore it out of order."""
    lock = threading.Lock()
    stack = ExitStack()
    user_count = 0

    @contextmanager
    @wraps(create_context)
    def enter_context(*args: P.args, **kwargs: P.kwargs) -> Iterator[None]:
        nonlocal user_count
        with lock:
            if user_count == 0:
                stack.enter_context(create_context(*args, **kwargs))
            user_count += 1
        try:
            yield
        finally:
            with lock:
                user_count -= 1
                if user_count == 0:
                    stack.close()

    return enter_context


@_share_between_threads
@contextmanager
def showing_messages(enabled: bool = True) -> Iterator[None]:
    """Print messages to standard error, unless the program has set up logging for itself."""
    logger, handler = logging.getLogger("ddpm_hf"), logging.StreamHandler()
    handler.addFilter(_OncePerJob())
    level = logger.level
    if not logger.hasHandlers():
        logger.addHandler(handler)
    logger.setLevel((level or logging.INFO) if enabled else logging.ERROR)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@_share_between_threads
@contextmanager
def without_loading_bar() -> Iterator[None]:
    """diffusers shows one for a pipeline's two parts."""
    was_on = diffusers_logging.is_progress_bar_enabled()
    diffusers_logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_on:
            diffusers_logging.enable_progress_bar()


def tracked[T](items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """`items` under a progress bar. A log file, which cannot show one, gets a line now and then."""
    bar = tqdm(items, description, total, leave=False, disable=None)
    reported = time.monotonic()
    for done, item in enumerate(bar, 1):
        yield item
        if bar.disable and time.monotonic() > reported + REPORT_SECONDS:
            logging.getLogger(__name__).info("%s: %d of %d.", description, done, total)
            reported = time.monotonic()
