"""Subtitles from a file, or from a video's own text track."""

import html
import io
import re
from collections.abc import Iterable

import av
import pysubs2

from tpinfer import cancellation
from tpinfer.errors import InputError, reading
from tpinfer.log import size_text
from tpinfer.media import limits
from tpinfer.media.base import Line
from tpinfer.media.container import demuxing, text_tracks
from tpinfer.media.source import Source
from tpinfer.media.video import Video

#: Only known styling is removed, so that other text in brackets stays.
STYLING = re.compile(r"(?i)\{\\[^{}]*\}|</?(?:[ibuscv]|font|lang|ruby|rt)(?:[ .][^<>]*)?>|<[\d:]+\.\d+>")


def read_file(source: Source) -> list[Line]:
    with source.open() as file:
        content = file.read(limits.SUBTITLE_BYTES + 1)
    if len(content) > limits.SUBTITLE_BYTES:
        raise InputError(f"{source.name}: subtitles may have up to {size_text(limits.SUBTITLE_BYTES)}.")
    try:
        text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise InputError(f"{source.name}: not UTF-8 text. Save it as UTF-8.") from None
    with reading(source.name):
        try:
            subtitles = pysubs2.SSAFile.from_string(text, keep_html_tags=True)
        except pysubs2.FormatAutodetectionError:
            raise InputError(f"{source.name}: it has no subtitles in SRT, WebVTT or ASS.") from None
        return _lines(
            (event.start / 1000, event.end / 1000, _text_of(event, subtitles.format))
            for event in subtitles
            if not event.is_comment and not re.search(r"\{[^{}]*\\p[1-9]", event.text)  # that is a drawing
        )


def _text_of(event: pysubs2.SSAEvent, format: str | None) -> str:
    if format in ("ass", "ssa"):
        return re.sub(r"\{[^{}]*\}", "", event.text)
    text = STYLING.sub("", event.text)
    # The library gives a WebVTT cue everything up to the next one's time, such as its name and any notes.
    return html.unescape(text.partition(r"\N\N")[0]) if format == "vtt" else text


def read_track(video: Video) -> list[Line]:
    """Read the default text track, or else the first."""
    cues = []
    with demuxing(video.sources[0]) as (container, _):
        tracks = text_tracks(container)
        track = next((track for track in tracks if track.disposition & av.stream.Disposition.default), tracks[0])
        for packet in container.demux():
            cancellation.check()
            if packet.stream is track and packet.size and packet.pts is not None:
                start = float(packet.pts * packet.time_base) - video.start_time
                end = start + float((packet.duration or 0) * packet.time_base)
                for subtitle in packet.decode():
                    text = subtitle.ass.decode(errors="replace").split(",", 8)[-1]
                    cues.append((round(start, 3), round(end, 3), STYLING.sub("", text)))
    return _lines(cues)


def _lines(cues: Iterable[tuple[float, float, str]]) -> list[Line]:
    """Captions that roll, as automatic ones do, begin with the last row of the cue before. That is kept once."""
    lines: list[Line] = []
    last_row = None
    last_end = 0.0
    for start, end, text in sorted(cues, key=lambda cue: cue[0]):
        cancellation.check()
        rows = [" ".join(row.split()) for row in re.split(r"\\[Nn]", text.replace(r"\h", " ")) if row.strip()]
        is_rolled = rows[:1] == [last_row] and start <= last_end and (len(rows) > 1 or end - start < 0.05)
        if rows[is_rolled:]:
            lines.append(Line(start, end, " ".join(rows[is_rolled:])))
        last_row = rows[-1] if rows else None
        last_end = end
    return lines
