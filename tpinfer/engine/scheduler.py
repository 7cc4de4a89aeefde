"""Which step comes next, and where each sequence lives in the cache. Every rank runs it alike, and it uses no torch."""

from dataclasses import dataclass

import numpy as np


@dataclass(eq=False)
class Sequence:
    keys: np.ndarray  # one for each prompt token
    need: int  # cache slots: the prompt and the longest answer
    room: int  # the largest cache that leaves memory for this request's activations
    #: Recurrent state cannot be rewound, so it is saved once, after this many tokens, for others to start from.
    mark: int = 0
    start: int = 0  # its first slot
    seat: int = 0
    filled: int = 0  # tokens in the cache
    running: bool = True

    @property
    def slots(self) -> range:
        return range(self.start, self.start + self.need)


@dataclass(frozen=True)
class Admission:
    """The cache must take this size, and `reused` tokens must be copied from the donor."""

    capacity: int
    donor: Sequence | None
    reused: int


@dataclass(frozen=True)
class Prefill:
    sequence: Sequence
    start: int
    stop: int


class Scheduler:
    """A sequence has a seat and a run of slots. Once finished it stays there, as a prefix to reuse, until displaced."""

    def __init__(self, seats: int, chunk: int, recurrent: bool, capacity: int = 0) -> None:
        self.seats, self.chunk, self.recurrent, self.capacity = seats, chunk, recurrent, capacity
        self.resident: list[Sequence] = []

    @property
    def running(self) -> list[Sequence]:
        return [sequence for sequence in self.resident if sequence.running]

    @property
    def has_vacancy(self) -> bool:
        """One prompt is read at a time, so that the next can reuse all of it."""
        return len(self.running) < self.seats and self.next_prefill() is None

    def next_prefill(self) -> Prefill | None:
        for sequence in self.running:
            if (start := sequence.filled) < len(sequence.keys):
                edge = sequence.mark if self.recurrent and start < sequence.mark else len(sequence.keys)
                return Prefill(sequence, start, min(start + self.chunk, edge))
        return None

    def admit(self, new: Sequence, still_to_come: int) -> Admission | None:
        """Place `new`, or return None if it has to wait for others to finish."""
        running = self.running
        if self.capacity > new.room:
            if running:
                return None
            self.capacity, self.resident = 0, []
        room = max(self.capacity, min(sequence.room for sequence in (new, *running)))
        start = _first_gap(running, new.need)
        if start + new.need > room:
            return None
        if start + new.need > self.capacity:  # grow once for all that can be seen coming
            self.capacity = min(room, start + new.need * min(self.seats - len(running), 1 + still_to_come))
        elif (untouched := _first_gap(self.resident, new.need)) + new.need <= self.capacity:
            start = untouched
        new.start = start

        reused, donor = max(
            ((self._shared(old, new), old) for old in self.resident), key=lambda pair: pair[0], default=(0, None)
        )
        new.filled = reused
        if self.recurrent and reused > new.mark:
            new.mark = reused
        self.resident = [old for old in self.resident if old.slots.stop <= start or old.start >= new.slots.stop]
        if len(self.resident) == self.seats:
            self.resident.remove(next(old for old in self.resident if not old.running))
        new.seat = min(set(range(self.seats)) - {old.seat for old in self.resident})
        self.resident.append(new)
        return Admission(self.capacity, donor if reused else None, reused)

    def _shared(self, old: Sequence, new: Sequence) -> int:
        # The last token always runs, since its logits are the start of the answer.
        length = min(old.filled, len(old.keys), len(new.keys) - 1)
        differing = np.flatnonzero(old.keys[:length] != new.keys[:length])
        common = int(differing[0]) if len(differing) else length
        return common if not self.recurrent else old.mark if old.mark <= common else 0


def _first_gap(sequences: list[Sequence], need: int) -> int:
    start = 0
    for sequence in sorted(sequences, key=lambda sequence: sequence.start):
        if sequence.start - start >= need:
            break
        start = sequence.slots.stop
    return start
