"""Finds when something is seen or said, by how likely the model is to answer yes.

A still stretch takes one question. Movement is asked about every few seconds, and then each second around any hit.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tpinfer import log
from tpinfer.media.base import Line
from tpinfer.media.excerpt import Excerpt
from tpinfer.recording.asking import Question, Recording, Round, Studio, Task
from tpinfer.recording.results import Match

#: A score from this up is a match. One from the second up has its neighbours looked at.
MATCH = 0.5
PROMISING = 0.2
#: The coarse pass asks about every third frame that moves, and about eight lines at once.
COARSE_FRAMES = 3
COARSE_LINES = 8
#: Matches that are closer than this many seconds are one.
JOINED_GAP = 1.0

Span = tuple[float, float, float]


def search(studio: Studio, query: str, videos: Sequence[Any]) -> Task[list[Match]]:
    """Return the matches, best first."""
    matches = []
    best = 0.0
    for clip in list(map(studio.open, videos)):  # first all of them, so that a mistyped name is refused at once
        recording = studio.study(clip)
        spans = yield from _seen(recording, query, studio.prompter.group_size)
        spans += yield from _said(recording.clip.lines or (), query)
        best = max(best, *(score for _, _, score in spans))
        matches += [Match(clip.name, *span) for span in _joined([span for span in spans if span[2] >= MATCH])]
    if not matches:
        log.note(f"Nothing matches. The best score was {best:.2f}, and a match needs {MATCH}.")
    return sorted(matches, key=lambda match: -match.score)


def _seen(recording: Recording, query: str, group: int) -> Task[list[Span]]:
    samples, indices = recording.changes
    is_new = set(indices)

    def question(index: int) -> Question:
        """A model that takes frames in groups is shown the movement too, at no cost."""
        moves_on = all(later in is_new for later in range(index + 1, index + group))
        shown = samples[index : index + (group if moves_on else 1)]
        excerpt = Excerpt(recording.clip, shown, recording.end_of(index + len(shown) - 1))
        return Question(f"Is there {query}? Answer yes or no.", excerpt)

    coarse = [
        index
        for run in _runs(indices)
        for index in dict.fromkeys([*run[::COARSE_FRAMES], run[-1]])  # the last is the picture that stays
    ]
    scores = yield from _scores("Searching", coarse, question)
    near_hits = {
        index + step
        for index, score in scores.items()
        if score >= PROMISING
        for step in range(1 - COARSE_FRAMES, COARSE_FRAMES)
    }
    scores |= yield from _scores("Looking closer", sorted(near_hits & is_new - scores.keys()), question)
    ends = [recording.end_of(following - 1) for following in [*indices[1:], len(samples)]]
    return [(samples[index].time, end, scores.get(index, 0.0)) for index, end in zip(indices, ends)]


def _said(lines: Sequence[Line], query: str) -> Task[list[Span]]:
    """A line that has the query's own words is a sure match. The model judges the others."""

    def question(some: Sequence[Line]) -> Question:
        said = " ".join(line.text for line in some)
        return Question(f'Is the following about {query}? "{said}" Answer yes or no.')

    firsts = range(0, len(lines), COARSE_LINES)
    groups = yield from _scores("Searching the lines", firsts, lambda first: question(lines[first:][:COARSE_LINES]))
    literal = {index for index, line in enumerate(lines) if _has_words(line.text, query)}
    promising = [index for index in range(len(lines)) if groups[index - index % COARSE_LINES] >= PROMISING]
    unsure = [index for index in promising if index not in literal]
    scores = yield from _scores("Reading closer", unsure, lambda index: question([lines[index]]))
    return [
        (lines[index].start, lines[index].end, score) for index, score in (scores | dict.fromkeys(literal, 1.0)).items()
    ]


def _scores(label: str, indices: Sequence[int], question: Callable[[int], Question]) -> Task[dict[int, float]]:
    replies = yield Round(label, list(map(question, indices)))
    return {index: reply.yes for index, reply in zip(indices, replies)}


def _has_words(text: str, query: str) -> bool:
    words = re.findall(r"\w+", re.sub(r"^(an?|the) ", "", query.strip().casefold()))
    phrase = r"\W+".join(words)
    return bool(words) and re.search(rf"\b{phrase}\b", text.casefold()) is not None


def _runs(indices: list[int]) -> Iterator[list[int]]:
    """Yield the runs of consecutive numbers."""
    for _, run in itertools.groupby(enumerate(indices), key=lambda pair: pair[1] - pair[0]):
        yield [index for _, index in run]


def _joined(spans: list[Span]) -> list[Span]:
    joined: list[Span] = []
    for start, end, score in sorted(spans):
        if joined and start - joined[-1][1] < JOINED_GAP:
            earlier = joined.pop()
            joined.append((earlier[0], max(earlier[1], end), max(earlier[2], score)))
        else:
            joined.append((start, end, score))
    return joined
