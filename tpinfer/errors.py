"""Failures that a user can act on, and the exit code of each."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

EXIT_ROWS_FAILED = 4
EXIT_DISAGREES = 5


class TpinferError(Exception):
    """Something went wrong while running. The message is written for the user."""

    exit_code = 1
    #: True when every rank is raising this same error, so that they are still in step.
    shared = False


class InputError(TpinferError, ValueError):
    """A flag, file, message or model that cannot be used."""

    exit_code = 2


class DoesNotFit(TpinferError):
    """The job needs more memory or context than there is."""

    exit_code = 3


class Stopped(TpinferError):
    """The ranks agreed to stop because one of them got a signal."""

    shared = True

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number
        self.exit_code = 128 + number

    def __str__(self) -> str:
        return f"Stopped by {signal.Signals(self.number).name}."


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def explained(error: BaseException) -> TpinferError:
    """Any error as one of tpinfer's, which can be sent to the other ranks and shown in a line."""
    if isinstance(error, TpinferError):
        return error
    return TpinferError(f"{type(error).__name__}: {first_line(error)} (--verbose shows where)")


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Whatever a library raises over one input is that input's error, so that it cannot stop a whole batch."""
    try:
        yield
    except TpinferError:
        raise
    except Exception as error:
        raise InputError(f"{name} could not be read: {type(error).__name__}: {first_line(error)}") from error
