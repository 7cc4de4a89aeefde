"""Describes a video of any length, in windows and chapters."""

from pathlib import Path
from typing import TextIO

from tpinfer import log
from tpinfer.cli.arguments import Arguments, GeneralOptions, TimelineOptions
from tpinfer.cli.start import started_for_recordings
from tpinfer.errors import InputError
from tpinfer.recording import writing
from tpinfer.recording.results import Timeline


def main(arguments: Arguments, out: TextIO) -> int:
    asked = TimelineOptions.pick(arguments.values)
    if len(arguments.inputs) != 1:
        raise InputError("timeline takes one video, as in: tpinfer timeline video.mp4")
    if asked.output and Path(asked.output).suffix.lower() not in writing.BY_SUFFIX:
        raise InputError(f"--output takes a name that ends in one of {', '.join(writing.BY_SUFFIX)}.")
    with started_for_recordings(arguments, arguments.inputs, asked.output) as (ranks, clips, options):
        timeline = ranks.timeline(clips and clips[0], asked.prompt, options)
    try:
        if asked.output:
            ranks.client.world.together(lambda: _write(Path(str(asked.output)), timeline) if clips else None)
    finally:  # so that a full disk does not lose the work
        show = writing.as_json if GeneralOptions.pick(arguments.values).json else writing.as_text
        print(log.printable(show(timeline), out), end="", file=out, flush=True)
    return 0


def _write(path: Path, timeline: Timeline) -> None:
    try:
        path.write_text(writing.BY_SUFFIX[path.suffix.lower()](timeline), encoding="utf-8")
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None
    log.note(f"Wrote {path}")
