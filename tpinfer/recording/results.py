"""What `find` and `timeline` return. Times are in seconds from the start of the video."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Match:
    path: str
    start: float
    end: float
    #: How likely the model was to say yes, from 0 to 1.
    score: float


@dataclass(frozen=True)
class Window:
    start: float
    end: float
    text: str


@dataclass(frozen=True)
class Chapter:
    start: float
    end: float
    title: str


@dataclass(frozen=True)
class Timeline:
    windows: list[Window]
    chapters: list[Chapter]
    #: With a prompt, the answer to it.
    summary: str

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)
