"""A signal on its way from the rank that got it to a step at which all the ranks stop."""

from typing import NamedTuple


class Signal(NamedTuple):
    """One rank's pending signal, as it is sent to another stage or replica."""

    number: int
    #: How many times the sender had stopped. A launcher signals every rank, and late copies must not stop them twice.
    num_stops: int


class Signals:
    def __init__(self) -> None:
        #: The signal that this rank has had and the job has not yet stopped for, or 0.
        self.pending = 0
        self.num_stops = 0

    def note(self, number: int) -> None:
        """Ask the job to stop at its next step. A signal handler may call this."""
        self.pending = number

    def to_send(self) -> Signal | None:
        return Signal(self.pending, self.num_stops) if self.pending else None

    def is_new(self, signal: Signal) -> bool:
        """Whether the job has not stopped since another rank sent this."""
        return signal.num_stops >= self.num_stops

    def count_stop(self) -> None:
        """Every rank calls this for the step that returns a signal."""
        self.pending = 0
        self.num_stops += 1
