"""Keeps several ranks in the same call. Threads could reach the engine in another order on each of them."""

import hashlib
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from tpinfer.distributed.world import World
from tpinfer.errors import TpinferError

REFUSAL = (
    "On several ranks an engine takes calls from one thread at a time, since every rank must make the same calls in "
    "the same order. Use generate_many to answer conversations together."
)


class CallGuard:
    def __init__(self, world: World) -> None:
        self.world = world
        self.home_thread = threading.current_thread()
        self.lock = threading.RLock()  # a stream that is collected ends its call, on whichever thread
        #: The thread whose calls are under way, and how many of them there are.
        self.owner = self.home_thread
        self.depth = 0
        #: Counts every call, refused or not, so that the ranks can tell whether they are in the same one.
        self.attempts = 0

    @contextmanager
    def call(self, messages: Any, options: Any) -> Iterator[None]:
        thread = threading.current_thread()
        with self.lock:
            self.attempts += 1
            attempt = self.attempts
            if self.depth and self.owner is not thread and self.owner.is_alive():
                raise TpinferError(REFUSAL)
            self.owner = thread
            self.depth += 1
        try:
            self._meet(attempt, b"" if thread is self.home_thread else _digest(messages, options))
            yield
        finally:
            with self.lock:
                self.depth -= 1

    def _meet(self, attempt: int, digest: bytes | None) -> None:
        """Wait until every rank is in this call. If another rank has refused it, refuse it here too."""
        while True:
            # Rank 0 may be waiting for its user, which is no stall.
            with self.world.patiently() if self.world.rank else nullcontext():
                attempts, digests = zip(*self.world.all_gather_object((attempt, digest)))
            in_step = min(attempts) == max(attempts)
            if attempt < max(attempts) or (in_step and len(set(digests) - {None}) > 1):
                raise TpinferError(REFUSAL)
            if in_step:
                return


def _digest(messages: Any, options: Any) -> bytes | None:
    """Return what tells one thread's call from another's. A rank may leave the messages to rank 0."""
    if messages is None:
        return None
    text = json.dumps([messages, options], default=lambda value: type(value).__name__, skipkeys=True)
    return hashlib.sha256(text.encode()).digest()
