"""How far a batch has got."""

import json
import time
from collections.abc import Iterator
from dataclasses import asdict
from datetime import timedelta
from typing import TextIO

from tpinfer import log
from tpinfer.batch.formats import RecordError
from tpinfer.batch.shards import read_ledger
from tpinfer.batch.status import Status, status_of
from tpinfer.cli.arguments import Arguments, GeneralOptions, PromptOptions, StatusOptions
from tpinfer.cli.prompts import batch_columns, prompt_text
from tpinfer.errors import InputError

LISTED_CAUSES = 10


def main(arguments: Arguments, out: TextIO) -> int:
    if len(arguments.inputs) != 1:
        raise InputError("status takes one OUTPUT, the --output of a batch.")
    [output] = arguments.inputs
    inputs = StatusOptions.pick(arguments.values).input
    status = status_of(read_ledger(output), _ids(arguments, inputs) if inputs else None)
    as_json = GeneralOptions.pick(arguments.values).json
    print(
        json.dumps(asdict(status)) if as_json else log.printable("\n".join(_lines(status)), out), file=out, flush=True
    )
    return 0


def _ids(arguments: Arguments, inputs: tuple[str, ...]) -> Iterator[str | int]:
    columns = batch_columns(arguments, prompt_text(PromptOptions.pick(arguments.values)), strict=False)
    table = columns.open(inputs)
    try:
        yield from (fields["id"] for _, fields in columns.rows(table))
    except RecordError as error:
        raise table.with_place(error) from None


def _lines(status: Status) -> Iterator[str]:
    yield status.files[0] if len(status.files) == 1 else f"{len(status.files)} files, from {status.files[0]}"
    yield f"{status.answered:>9,} answered" + (f", of {log.plural(status.rows, 'row')}" if status.rows else "")
    yield f"{status.cut_off:>9,} of them cut off"
    if status.cut_off_thinking:
        yield f"{status.cut_off_thinking:>9,} cut off while thinking, with no answer"
    yield f"{status.failed:>9,} failed"
    causes = list(status.failed_by_cause.items())
    yield from (f"{count:>13,} {cause}" for cause, count in causes[:LISTED_CAUSES])
    rest = causes[LISTED_CAUSES:]
    if rest:
        yield f"{sum(count for _, count in rest):>13,} of other causes, which --json lists"
    if status.missing is not None:
        more = ", ..." if status.missing > len(status.missing_ids) else ""
        yield f"{status.missing:>9,} missing" + (
            f": {', '.join(map(str, status.missing_ids))}{more}" if status.missing else ""
        )
    if status.not_in_input:
        yield f"{status.not_in_input:>9,} not in this input (derived ids need the batch's --column and --prompt-fields)"
    if status.repeated:
        yield f"{status.repeated:>9,} further lines repeat an id, and only the latest is counted"
    if status.rows_per_second and status.last_finished_at:
        left = f", so about {_duration(status.seconds_left)} is left" if status.seconds_left else ""
        ago = _duration(time.time() - status.last_finished_at)
        yield f"{status.rows_per_second * 3600:,.0f} rows an hour{left}. The last row finished {ago} ago."
    if status.missing is None:
        yield "With --input, this also gives the missing rows and the time left."


def _duration(seconds: float) -> timedelta:
    return timedelta(seconds=max(0, round(seconds)))
