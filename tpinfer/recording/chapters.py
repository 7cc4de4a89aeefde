"""Describes a recording window by window, joins the windows into chapters, and sums them up."""

import itertools
import math
import re
import textwrap
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable
from typing import Any

from tpinfer import log
from tpinfer.media.base import spread
from tpinfer.media.excerpt import Excerpt
from tpinfer.recording.asking import Question, Recording, Round, Studio, Task
from tpinfer.recording.results import Chapter, Timeline, Window

#: In seconds. A picture that stays for the first is a window of its own. Shorter ones share one, of up to the second.
STILL_SECONDS = 10
WINDOW_SECONDS = 30
WINDOW_FRAMES = 8
WINDOW_TOKENS, TITLE_TOKENS, SUMMARY_TOKENS = 100, 20, 400
#: The most tokens of notes in one question. More are first summed up in parts.
NOTES_TOKENS = 6000
#: Neighbours are one chapter if their words are this alike, from 0 to 1.
ALIKE = 0.5
TITLE_CHARACTERS = 80


def timeline(studio: Studio, video: Any, prompt: str | None) -> Task[Timeline]:
    recording = studio.study(studio.open(video))
    spans = _window_spans(recording)
    request = "Describe what is seen and said here, in one or two sentences."
    focus = f" Include anything that bears on this question: {prompt}" if prompt else ""
    questions = [Question(request + focus, _excerpt(studio, recording, *span), WINDOW_TOKENS) for span in spans]
    replies = yield Round("Describing", questions)
    windows = [Window(start, end, " ".join(reply.text.split())) for (start, end), reply in zip(spans, replies)]

    groups = _chapters_of(windows)
    notes = yield from _condensed(studio, groups, "")
    asked = "Write a title for this, in at most six words."
    replies = yield Round("Naming chapters", [Question(f"{text}\n\n{asked}", None, TITLE_TOKENS) for text in notes])
    chapters = [
        Chapter(group[0].start, group[-1].end, _title(reply.text) or _title(group[0].text) or "Untitled")
        for group, reply in zip(groups, replies)
    ]

    [text] = yield from _condensed(studio, [windows], focus, _timed_note)
    asked = f"Answer from these notes: {prompt}" if prompt else "Sum up the whole video in a few sentences."
    question = Question(f"These are notes on a video:\n{text}\n\n{asked}", None, SUMMARY_TOKENS)
    [reply] = yield Round("Summing up", [question])
    return Timeline(windows, chapters, reply.text)


# Windows


def _window_spans(recording: Recording) -> list[tuple[float, float]]:
    """Cut the stretch where the picture changes or a line starts, and join the short parts."""
    start, end = recording.stretch.start, recording.stretch.end
    samples, indices = recording.changes
    changes = {samples[index].time for index in indices[1:]}
    marks = sorted({start, end, *changes, *(max(start, line.start) for line in recording.clip.lines or ())})
    spans: list[tuple[float, float]] = []
    can_grow = False
    for begins, ends in itertools.pairwise(marks):
        is_short = ends - begins < STILL_SECONDS
        if can_grow and is_short and ends - spans[-1][0] <= WINDOW_SECONDS:
            spans[-1] = (spans[-1][0], ends)
        else:
            spans.append((begins, ends))
        can_grow = is_short
    return spans


def _excerpt(studio: Studio, recording: Recording, start: float, end: float) -> Excerpt:
    samples, indices = recording.changes
    first = max(0, bisect_right(samples, start, key=lambda sample: sample.time) - 1)
    stop = max(first + 1, bisect_left(samples, end, key=lambda sample: sample.time))
    new = [samples[index] for index in (first, *indices[bisect_right(indices, first) : bisect_left(indices, stop)])]
    lines = tuple(
        line for line in recording.clip.lines or () if start <= max(line.start, recording.stretch.start) < end
    )
    return Excerpt(recording.clip, spread(new, studio.options.max_frames or WINDOW_FRAMES), end, lines)


# Chapters


def _chapters_of(windows: list[Window]) -> list[list[Window]]:
    """Join the most alike neighbours, until none are alike and the chapters are few enough for the length."""
    counts = [Counter(re.findall(r"\w+", window.text.casefold())) for window in windows]
    windows_with = Counter(word for count in counts for word in count)
    # A word that every window has says nothing about any of them.
    words = [
        Counter({word: number * math.log(1 + len(windows) / windows_with[word]) for word, number in count.items()})
        for count in counts
    ]
    groups = [[window] for window in windows]
    likeness = list(map(_likeness, words, words[1:]))
    most = max(8, round(4 * math.sqrt((windows[-1].end - windows[0].start) / 60)))
    while likeness and (max(likeness) >= ALIKE or len(groups) > most):
        place = likeness.index(max(likeness))
        groups[place] += groups.pop(place + 1)
        words[place] += words.pop(place + 1)
        del likeness[place]
        for before in range(max(0, place - 1), min(place + 1, len(likeness))):
            likeness[before] = _likeness(words[before], words[before + 1])
    return groups


def _likeness(one: Counter[str], other: Counter[str]) -> float:
    lengths = math.hypot(*one.values()) * math.hypot(*other.values())
    return sum(weight * other[word] for word, weight in one.items()) / lengths if lengths else 1.0


def _title(text: str) -> str:
    line = next(iter(text.strip().splitlines()), "")
    title = re.sub(r"(?i)^\W*title\W*:", "", line).strip(" \"'*#.“”")
    return next(iter(textwrap.wrap(title, TITLE_CHARACTERS)), "")


# Notes of any length


def _timed_note(window: Window) -> str:
    return f"{log.clock(window.start)} to {log.clock(window.end)}: {window.text}"


def _condensed(
    studio: Studio, groups: list[list[Window]], focus: str, note: Callable[[Window], str] = lambda window: window.text
) -> Task[list[str]]:
    """Return each group's notes as one text that fits in a question. Longer ones are summed up in parts, and again."""
    room = min(NOTES_TOKENS, studio.context // 2)
    while True:
        parts_by_group = [_parts_within(studio, group, note, room) for group in groups]
        long = [part for parts in parts_by_group if len(parts) > 1 for part in parts]
        if not long:
            return ["\n".join(map(note, group)) for group in groups]
        asked = f"Sum up these notes on a video in a few sentences.{focus}"
        texts = ["\n".join(map(note, part)) for part in long]
        replies = yield Round("Condensing", [Question(f"{text}\n\n{asked}", None, 2 * WINDOW_TOKENS) for text in texts])
        summed = iter(Window(part[0].start, part[-1].end, reply.text) for part, reply in zip(long, replies))
        groups = [[next(summed) for _ in parts] if len(parts) > 1 else parts[0] for parts in parts_by_group]


def _parts_within(
    studio: Studio, windows: list[Window], note: Callable[[Window], str], room: int
) -> list[list[Window]]:
    """A part has two windows or more if it can, so that summing up always shortens the list."""
    parts: list[list[Window]] = [[]]
    used = 0
    for window in windows:
        length = 1 + len(studio.prompter.tokenizer.encode(note(window)))
        if len(parts[-1]) > 1 and used + length > room:
            parts.append([])
            used = 0
        parts[-1].append(window)
        used += length
    return parts
