"""What ends a run before its last step: a signal, or the time limit."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# For what does not grow with the model, such as plotting and exiting.
SPARE_SECONDS = 4.0
SLOW_DISK_BYTES_PER_SECOND = 5e7
MARGIN = 1.5
# A search for copies that needs more of the limit than this would crowd the training out.
MOST_FOR_CHECK = 1 / 3


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM in a list, for the loop to act on between steps. A second Ctrl-C acts at once."""
    caught: list[int] = []

    def note(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in caught:
            raise KeyboardInterrupt
        if number == signal.SIGINT:  # Logging is not safe in a signal handler.
            os.write(2, b"\nSaving after this step. Ctrl-C again stops at once.\n")
        caught.append(number)

    # Only the main thread may set handlers.
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class TimeLimit:
    """Stops a run while there is still time to preview, score and save it, and to check it for copies."""

    def __init__(
        self, began: float, minutes: float | None, evaluation_seconds: float, check_seconds: float, saved_bytes: int
    ) -> None:
        limit = 60 * (minutes or math.inf)
        self.check_seconds = MARGIN * check_seconds
        self.is_check_planned = self.check_seconds <= MOST_FOR_CHECK * limit
        self.deadline = began + limit - (self.check_seconds if self.is_check_planned else 0)
        self.pace = 0.0
        """Seconds for a step."""
        self.seconds = {"evaluation": evaluation_seconds, "save": saved_bytes / SLOW_DISK_BYTES_PER_SECOND}
        """Estimates, until each has been timed."""

    @property
    def left(self) -> float:
        return self.deadline - time.monotonic()

    @property
    def allows_check(self) -> bool:
        return self.is_check_planned or self.left > self.check_seconds

    def left_to_train(self, evaluations: int = 1) -> float:
        """What remains once time is set aside for so many evaluations and a save."""
        needed = evaluations * self.seconds["evaluation"] + self.seconds["save"]
        return self.left - MARGIN * needed - SPARE_SECONDS

    def is_near(self, evaluations: int) -> bool:
        """Whether there is no time for another step."""
        return self.left_to_train(evaluations) < MARGIN * self.pace

    @contextmanager
    def timing(self, work: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.seconds[work] = time.monotonic() - began
