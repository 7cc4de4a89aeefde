"""Writes times and lines of speech among a video's frames, in the text that stands for it."""

import re
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

from tpinfer import log
from tpinfer.families.prompt import Visual
from tpinfer.families.prompter import Prompter
from tpinfer.media.base import Line


def with_inserts(prompter: Prompter, video: Visual, lines: tuple[Line, ...] | None, is_uneven: bool) -> Visual:
    """A line follows the piece that is showing when it starts. A model that writes no times is given them."""
    starts = [sample.time for sample in video.samples[:: prompter.group_size]]
    inserts = [""] * (len(starts) + 1)
    for line in lines or ():
        place = max(1, bisect_right(starts, line.start))
        inserts[place] = f"{inserts[place] or chr(10)}{line_text(line)}\n"
    if not prompter.writes_times and (is_uneven or lines):
        for place, time in enumerate(starts):
            if is_uneven or inserts[place] or not place:
                inserts[place] += f"[{log.clock(time, decimals=1)}] "
    return replace(video, inserts=tuple(inserts) if any(inserts) else (), lines=lines)


def line_text(line: Line) -> str:
    return f'[{log.clock(line.start)}] Someone says: "{line.text}"'


def woven(prompter: Prompter, video: Visual, escape: Callable[[str], str]) -> Visual:
    """Return the video with its inserts in its text. `escape` keeps each of them plain text."""
    if not video.inserts:
        return video
    cuts = [0, *_piece_ends(prompter, video)]
    ends = [*cuts[1:], len(video.text)]
    pieces = (escape(insert) + video.text[start:end] for insert, start, end in zip(video.inserts, cuts, ends))
    return replace(video, text="".join(pieces))


def _piece_ends(prompter: Prompter, video: Visual) -> list[int]:
    """Return the place in the text after each piece, and after whatever closes it."""
    tokens = prompter.tokenizer.convert_ids_to_tokens(prompter.placeholder_ids)
    counts = list(accumulate(video.pieces))
    ends: list[int] = []
    num_passed = 0
    for run in re.finditer(f"(?P<run>({'|'.join(map(re.escape, tokens))})\\2*+){prompter.piece_closing}", video.text):
        length = len(run["run"]) // len(run[2])
        while len(ends) < len(counts) and counts[len(ends)] <= num_passed + length:
            inside = counts[len(ends)] - num_passed
            ends.append(run.end() if inside == length else run.start() + inside * len(run[2]))
        num_passed += length
    return ends
