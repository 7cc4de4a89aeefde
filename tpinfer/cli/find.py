"""Finds when something is seen or said in videos of any length."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TextIO

from PIL.Image import Image

from tpinfer import log
from tpinfer.cli.arguments import Arguments, FindOptions, GeneralOptions
from tpinfer.cli.start import started_for_recordings
from tpinfer.errors import InputError
from tpinfer.media import Clip
from tpinfer.media.sheet import save_sheet
from tpinfer.recording.results import Match
from tpinfer.recording.writing import span_text

#: The contact sheet shows the best of the matches.
MOST_SHOWN = 100


def main(arguments: Arguments, out: TextIO) -> int:
    if len(arguments.inputs) < 2:
        raise InputError('find takes what to look for and then videos, as in: tpinfer find "a cat" video.mp4')
    query, *videos = arguments.inputs
    sheet = FindOptions.pick(arguments.values).save_frames
    with started_for_recordings(arguments, videos, sheet) as (ranks, clips, options):
        matches = ranks.find(query, clips, options)
    if GeneralOptions.pick(arguments.values).json:
        print(json.dumps({"matches": list(map(asdict, matches))}, ensure_ascii=False), file=out, flush=True)
    else:
        for match in matches:
            line = f"{span_text(match.start, match.end)}  {match.score:.2f}  {match.path}"
            print(log.printable(line, out), file=out, flush=True)
    if sheet and matches:
        ranks.client.world.together(lambda: _save_frames(sheet, matches[:MOST_SHOWN], clips) if clips else None)
    return 0


def _save_frames(path: str, matches: list[Match], clips: list[Clip]) -> None:
    def shown(match: Match) -> tuple[str, Image]:
        clip = next(clip for clip in clips if clip.name == match.path)
        [image] = clip.read(clip.sample(clip.stretch(match.start, match.end), 1))
        return f"{span_text(match.start, match.end)}  {match.score:.2f}  {Path(match.path).name}", image

    save_sheet(path, map(shown, matches), len(matches), shown(matches[0]))
    log.note(f"Wrote {log.plural(len(matches), 'frame')} to {path}")
