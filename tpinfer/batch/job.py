"""Rank 0's part of a batch: the rows that are due, their requests, and a line of results for each."""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from tpinfer import log
from tpinfer.batch import shards
from tpinfer.batch.ledger import FORMAT_VERSION, State, state_of
from tpinfer.batch.provenance import MadeFrom, MediaStats
from tpinfer.batch.results import ResultsFile
from tpinfer.batch.resuming import Pending, pending_rows, require_one_model
from tpinfer.batch.rows import Row, Rows
from tpinfer.engine.inputs.builder import RequestBuilder
from tpinfer.engine.request import Request
from tpinfer.errors import InputError, reading
from tpinfer.families.visuals import Library
from tpinfer.planner.prompting import Remarks

#: Files and URLs that stay open for later rows.
KEPT_MEDIA = 16


class _Begun(NamedTuple):
    row: Row
    made_from: MadeFrom
    digests: list[str | None]


class Job:
    def __init__(self, read_rows: Callable[[bool], Rows], output: str, shard: tuple[int, int]) -> None:
        """`read_rows` is told whether there are answers to compare them with."""
        self.output = output
        self.path = shards.shard_path(output, *shard)
        self.rows = read_rows(any(path.stat().st_size for path in shards.siblings(output)))
        with shards.one_shard_at_a_time(output):
            self.results = ResultsFile(self.path)
        self.model: Mapping[str, Any] = {}
        self.pending = Pending(np.empty(0, int), np.empty(0))
        self.needs_tidying = False
        self.begun: dict[int, _Begun] = {}
        self.last_media: tuple[MediaStats, list[str | None]] = (MediaStats([], [], []), [])
        self.remarks = Remarks(one_of_many=True)
        self.tally = Counter(
            rows=len(self.rows), answered=0, failed=0, skipped=0, cut_off=0, cut_off_thinking=0, tokens=0
        )

    def earlier_settings(self) -> Mapping[str, Any]:
        """Return those of the first result of any shard, if there is one."""
        with closing(shards.read_ledger(self.output, self.path)) as ledger:
            return ledger.record(0)["made_from"]["settings"] if len(ledger.entries) else {}

    def resume(self, model: Mapping[str, Any], redo: Collection[str]) -> int:
        """The number of rows that are due. Their old errors and a torn last line go, once everything has passed."""
        self.model = model
        with closing(shards.read_ledger(self.output, self.path)) as ledger:
            self.pending = pending_rows(self.rows, ledger, model, redo)
            own_file = ledger.paths.index(self.path)
            if not {"changed", "all"} & set(redo):
                require_one_model(ledger, own_file, model)
            entries = ledger.entries
            superseded = ledger.superseded()
            is_error = entries["state"] == State.FAILED
            is_dropped = is_error & np.isin(entries["id"], self.rows.id_keys) if is_error.any() else is_error.copy()
            is_dropped[superseded] = True
            is_dropped &= entries["file"] == own_file
            self.needs_tidying = bool(redo) or (is_error & ~is_dropped).any() or not is_dropped[superseded].all()
            self.results.drop(np.append(entries["line"][is_dropped], ledger.void_lines[own_file]))
        self.tally["skipped"] = len(self.rows) - len(self.pending.indices)
        return len(self.pending.indices)

    def close(self) -> None:
        try:
            self.results.require_untouched()
        finally:
            self.results.close()
        if self.needs_tidying:
            shards.tidy(self.output)

    def build(self, number: int, builder: RequestBuilder, library: Library) -> Request:
        row = self.begin(number, library)
        with reading(f"Row {row.id!r}"):
            return builder.build(row.turns, row.options, library, self.remarks)

    def begin(self, number: int, library: Library) -> Row:
        """Its files are noted before they are read, so that a later replacement does not pass for them."""
        row = self.rows[self.pending.indices[number]]
        made_from = row.made_from()
        if made_from.media != self.last_media[0]:
            library.forget_files()
            self.last_media = (made_from.media, made_from.media.digests())
        self.begun[number] = _Begun(row, made_from, self.last_media[1])
        return row

    def finish(self, number: int, outcome: dict[str, Any]) -> None:
        """`outcome` is a result's keys, or `error`."""
        if number not in self.begun:  # such as a schema's file that has gone since the row was checked
            raise InputError(outcome["error"])
        row, made_from, digests = self.begun.pop(number)
        earlier = float(self.pending.answered_at[self.pending.indices[number]])
        state = state_of(outcome)
        is_redone = not math.isnan(earlier)
        if state == State.FAILED:
            log.note(
                f"Row {row.id!r} failed{', and keeps its earlier answer' if is_redone else ''}: {outcome['error']}"
            )
        if state != State.FAILED or not is_redone:
            record = {"id": row.id, **outcome} | ({"columns": row.columns} if row.columns else {})
            # Later than the answer that it replaces, whatever this node's clock says.
            record["finished_at"] = round(max(time.time(), earlier + 0.01 if is_redone else 0), 3)
            record |= {"redone": True} if is_redone else {}
            record["position"] = self.rows.position(self.pending.indices[number])
            record["format_version"] = FORMAT_VERSION
            record["made_from"] = {
                "settings": {**self.model, **made_from.settings},
                "row": made_from.row,
                "media_bytes": made_from.media.sizes,
                "media_modified": made_from.media.modified,
                "media_digests": digests,
            }
            self.results.append(record)
        self._count(outcome, state)

    def _count(self, outcome: dict[str, Any], state: State) -> None:
        self.tally[{State.FAILED: "failed", State.THINKING: "cut_off_thinking"}.get(state, "answered")] += 1
        for answer in () if state == State.FAILED else outcome.get("samples") or [outcome]:
            self.tally.update(cut_off=int(answer["finish_reason"] == "length"), tokens=len(answer["token_ids"]))
