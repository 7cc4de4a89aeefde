"""Holds back Ctrl-C in a Python program, so that it never breaks off a step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tpinfer.distributed.world import World
from tpinfer.errors import Stopped


class Interrupts:
    """A program that has a handler of its own keeps it. A second Ctrl-C is raised at once."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.depth = 0
        self.is_pending = False

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Raise a Ctrl-C when the block ends. On several ranks, it first stops all of them at the same step."""
        is_ours = signal.getsignal(signal.SIGINT) in (signal.default_int_handler, self._note)
        if not is_ours or not _is_main_thread():
            yield
            return
        signal.signal(signal.SIGINT, self._note)
        self.depth += 1
        try:
            yield
        except Stopped:
            raise KeyboardInterrupt from None
        finally:
            self.depth -= 1
            if not self.depth and _is_main_thread():  # an abandoned stream ends on whichever thread collects it
                signal.signal(signal.SIGINT, signal.default_int_handler)
            was_interrupted = self.is_pending
            self.is_pending = False
            self.world.signals.note(0)
        if was_interrupted:
            raise KeyboardInterrupt

    def _note(self, number: int, _frame: object) -> None:
        if self.is_pending or not self.depth:
            raise KeyboardInterrupt
        self.is_pending = True
        if self.world.size > 1:
            self.world.signals.note(number)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
