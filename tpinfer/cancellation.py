"""Lets slow work end with its request.

A thread that works for a request runs inside `cancelled_by`. Any long loop on that thread calls `check`, which raises
once the request has ended. Outside such a block `check` does nothing.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tpinfer.errors import TpinferError

_conditions: ContextVar[tuple[Callable[[], bool], ...]] = ContextVar("cancellation", default=())


class Cancelled(TpinferError):
    """Nobody is waiting for the result of this work."""


@contextmanager
def cancelled_by(condition: Callable[[], bool]) -> Iterator[None]:
    """Cancel the work in this block when `condition()` is true, or when that of a block around it is."""
    token = _conditions.set((*_conditions.get(), condition))
    try:
        yield
    finally:
        _conditions.reset(token)


def check() -> None:
    for condition in _conditions.get():
        if condition():
            raise Cancelled("The request has ended.")
