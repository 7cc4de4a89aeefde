"""Remembers which frames of each file could not be decoded, since a request that reuses the cache decodes none."""

from collections.abc import Sequence
from typing import NamedTuple

from tpinfer.media.base import Media, Sample

#: Only the latest damaged files are remembered.
MOST_FILES = 4096


class Damage(NamedTuple):
    identity: str
    marks: frozenset[int]


class DamagedFrames:
    def __init__(self) -> None:
        self.marks: dict[str, frozenset[int]] = {}

    @staticmethod
    def found_in(media: Media) -> Damage | None:
        """Return what this process has so far failed to decode of it."""
        return Damage(media.sources[0].identity, media.damaged) if media.damaged else None

    def add(self, damage: Damage) -> None:
        self.marks[damage.identity] = self.marks.pop(damage.identity, frozenset()) | damage.marks
        if len(self.marks) > MOST_FILES:
            del self.marks[next(iter(self.marks))]

    def count(self, media: Media, shown: Sequence[Sample]) -> int:
        """Count the damaged frames from the first that is shown to the last."""
        if not shown:
            return 0
        return sum(shown[0].mark <= mark <= shown[-1].mark for mark in self.marks.get(media.sources[0].identity, ()))
