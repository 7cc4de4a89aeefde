"""A timeline as text, Markdown, WebVTT chapters or JSON."""

import html
import json
import re
from collections.abc import Callable

from tpinfer.log import clock
from tpinfer.recording.results import Chapter, Timeline, Window


def as_text(timeline: Timeline) -> str:
    lines = []
    for chapter in timeline.chapters:
        lines += [f"{span_text(chapter.start, chapter.end)}  {chapter.title}"]
        lines += [f"    {clock(window.start)}  {window.text}" for window in _windows_in(timeline, chapter)]
    return "\n".join([*lines, "", timeline.summary, ""])


def as_markdown(timeline: Timeline) -> str:
    lines = ["# Summary", "", _plain(timeline.summary)]
    for chapter in timeline.chapters:
        lines += ["", f"## {span_text(chapter.start, chapter.end)} {_plain(chapter.title)}", ""]
        lines += [f"- **{clock(window.start)}** {_plain(window.text)}" for window in _windows_in(timeline, chapter)]
    return "\n".join([*lines, ""])


def as_webvtt(timeline: Timeline) -> str:
    def time(seconds: float) -> str:
        return clock(seconds, decimals=3).zfill(len("00:00:00.000"))

    cues = [
        f"{number}\n{time(chapter.start)} --> {time(chapter.end)}\n{html.escape(chapter.title, quote=False)}\n"
        for number, chapter in enumerate(timeline.chapters, 1)
    ]
    return "\n".join(["WEBVTT\n", *cues])


def as_json(timeline: Timeline) -> str:
    return json.dumps(timeline.to_dict(), ensure_ascii=False) + "\n"


BY_SUFFIX: dict[str, Callable[[Timeline], str]] = {".json": as_json, ".md": as_markdown, ".vtt": as_webvtt}


def span_text(start: float, end: float) -> str:
    """The end is rounded, but never to the second in which the span starts."""
    return f"{clock(start)}-{clock(max(end + 0.5, start + 1))}"


def _windows_in(timeline: Timeline, chapter: Chapter) -> list[Window]:
    return [window for window in timeline.windows if chapter.start <= window.start < chapter.end]


def _plain(text: str) -> str:
    """What a model writes must not become a link, a picture or HTML."""
    return re.sub(r"(?m)[\\`*_\[\]<>&]|^[#=-]", r"\\\g<0>", text)
