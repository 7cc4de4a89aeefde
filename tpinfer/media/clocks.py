"""Gives each of a video's packets its mark, which is when its frame is shown, in the stream's ticks."""

from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Any

#: Returns a packet's mark, or None if it has lost its time.
Clock = Callable[[Any], int | None]
#: No codec moves a frame further than this many packets from its place.
REORDER = 32


def counting(step: int) -> Clock:
    """For a stream that has no times."""
    marks = count(0, step)
    return lambda packet: next(marks)


class PatchyClock:
    """For MPEG-PS and recorders' own formats, in which a packet may have no time and the clock may be set back.

    Only the set of marks counts, since frames take them in rising order. So a packet with no time gets the earliest
    place that is free, and a later packet whose place that was moves on to the next.
    """

    def __init__(self, step: int, one_second: int) -> None:
        self.step = step
        self.one_second = one_second
        self.offset = 0
        self.first: int | None = None
        #: No frame that is still to come is shown before this.
        self.now = -step
        #: The latest marks, each with whether it was guessed.
        self.recent: deque[tuple[int, bool]] = deque(maxlen=REORDER)

    def __call__(self, packet: Any) -> int:
        if packet.dts is None:
            self.now += self.step
        else:
            if self.recent and packet.dts + self.offset < self.now - self.one_second:
                self.offset = max(self.recent)[0] + self.step - (packet.dts if packet.pts is None else packet.pts)
            self.now = packet.dts + self.offset
        is_guess = packet.pts is None
        mark = self.now if is_guess else packet.pts + self.offset
        if is_guess and self.first is not None:
            mark = max(mark, self.first)
        while self._is_taken(mark, is_guess):
            mark += self.step
            is_guess = True
        self.first = mark if self.first is None else self.first
        self.recent.append((mark, is_guess))
        return mark

    def _is_taken(self, mark: int, is_guess: bool) -> bool:
        return any(
            mark == other or ((is_guess or was_guess) and 2 * abs(mark - other) < self.step)
            for other, was_guess in self.recent
        )


class Fields:
    """Interlaced H.264 may have a packet for each half of a frame. Such a packet lasts half as long as a frame."""

    def __init__(self, ticks: int) -> None:
        """`ticks` is the length of a field, or 0 if the video has none."""
        self.ticks = ticks
        self.awaits_second = False

    def is_second(self, packet: Any) -> bool:
        is_field = 4 * abs((packet.duration or 0) - self.ticks) < self.ticks
        is_second = self.awaits_second and (is_field or not packet.duration)
        self.awaits_second = is_field and not is_second
        return is_second
