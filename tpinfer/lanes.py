"""Bounds how much heavy work runs at once, without making light work wait behind it."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from tpinfer import cancellation

T = TypeVar("T")
#: How many jobs each lane runs at once, and how long one may stay in the quick lane.
QUICK_JOBS = 4
SLOW_JOBS = 2
QUICK_SECONDS = 0.5
CHECK_SECONDS = 0.05


class Lanes:
    """Every job starts in the quick lane. One that takes too long is cancelled, and starts again in the slow lane.

    So a job has to be repeatable and to call `cancellation.check`. A job that is waiting holds no memory.
    """

    def __init__(self) -> None:
        self.quick = threading.Semaphore(QUICK_JOBS)
        self.slow = threading.Semaphore(SLOW_JOBS)

    def run(self, job: Callable[[], T]) -> T:
        with _place_in(self.quick):
            deadline = time.monotonic() + QUICK_SECONDS
            try:
                with cancellation.cancelled_by(lambda: time.monotonic() > deadline):
                    return job()
            except cancellation.Cancelled:
                pass
        with _place_in(self.slow):
            return job()


@contextmanager
def _place_in(lane: threading.Semaphore) -> Iterator[None]:
    cancellation.check()
    while not lane.acquire(timeout=CHECK_SECONDS):
        cancellation.check()
    try:
        yield
    finally:
        lane.release()
