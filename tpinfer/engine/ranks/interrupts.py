"""Ctrl-C in a Python program, held back until every rank can raise it at the same step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tpinfer.distributed.world import World
from tpinfer.errors import Stopped


class Interrupts:
    """A program that has a handler of its own keeps it. A second Ctrl-C is raised at once."""

    def __init__(self, world: World) -> None:
        self.world, self.depth = world, 0

    @property
    def is_deferring(self) -> bool:
        return self.depth > 0 and threading.current_thread() is threading.main_thread()

    @contextmanager
    def deferred(self) -> Iterator[None]:
        handles = signal.getsignal(signal.SIGINT) in (signal.default_int_handler, self._note)
        if not handles or threading.current_thread() is not threading.main_thread():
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
            if not self.depth and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGINT, signal.default_int_handler)
            pending, self.world.stop_signal = self.world.stop_signal, 0
        if pending:
            raise KeyboardInterrupt

    def _note(self, number: int, _: object) -> None:
        if self.world.stop_signal or not self.depth:
            raise KeyboardInterrupt
        self.world.stop_signal = number
