"""Decides which rows are still to be answered, from what the results files already hold."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpinfer import log
from tpinfer.batch import provenance
from tpinfer.batch.ledger import Ledger, State
from tpinfer.batch.provenance import Difference
from tpinfer.batch.rows import Rows
from tpinfer.errors import InputError

REDO_CUT_OFF = "Give --redo cut-off with a larger --max-tokens."


@dataclass(frozen=True)
class Pending:
    #: Of rows, in the order in which to answer them.
    indices: np.ndarray
    #: For every row, when the answer that it has was finished, or NaN if it has none.
    answered_at: np.ndarray


def pending_rows(rows: Rows, ledger: Ledger, model: Mapping[str, Any], redo: Collection[str]) -> Pending:
    """Raises if answers that would stay do not match their rows."""
    found = ledger.find(rows.id_keys)
    has_line = found >= 0
    states = np.full(len(rows), State.FAILED, np.int8)
    answered_at = np.full(len(rows), np.nan)
    states[has_line] = ledger.entries["state"][found[has_line]]
    has_answer = states != State.FAILED
    answered_at[has_answer] = ledger.entries["finished_at"][found[has_answer]]
    is_cut_off = has_answer & (states != State.WHOLE)
    is_due = ~has_answer | ("all" in redo) | (is_cut_off & ("cut-off" in redo))
    is_changed, is_excused, examples = _changes(rows, ledger, found, np.flatnonzero(~is_due), model)
    if "changed" in redo:
        is_due |= is_changed | is_excused
    elif is_changed.any():
        flag = (
            "--redo cut-off" if is_cut_off[is_changed].all() and "max_tokens" in examples[False] else "--redo changed"
        )
        raise InputError(
            f"{examples[False]}. {_answers(is_changed.sum(), 'differ')} from what is now asked. "
            f"Give {flag} to answer those rows again, or use another --output."
        )
    elif is_excused.any():
        log.note(f"warning: {examples[True]}. {_answers(is_excused.sum(), 'stay')} so, unless you give --redo changed.")
    num_thinking = int((~is_due & (states == State.THINKING)).sum())
    if num_thinking:
        log.note(f"{log.plural(num_thinking, 'earlier row')} ended while thinking, with no answer. {REDO_CUT_OFF}")
    return Pending(rows.sharing_together(np.flatnonzero(is_due)), answered_at)


def require_one_model(ledger: Ledger, own_file: int, model: Mapping[str, Any]) -> None:
    """Of answers in this job's file, also those whose rows are not in the input."""
    entries = ledger.entries
    is_foreign = (entries["file"] == own_file) & (entries["model"] != provenance.model_key(model))
    for index in ledger.current[(is_foreign & (entries["state"] != State.FAILED))[ledger.current]][:1]:
        found = provenance.model_difference(ledger.record(index), model)
        if found:
            raise InputError(f"{_example(ledger, index, found)}. Use another --output, or give --redo changed.")


def _changes(
    rows: Rows, ledger: Ledger, found: np.ndarray, answered: np.ndarray, model: Mapping[str, Any]
) -> tuple[np.ndarray, np.ndarray, dict[bool, str]]:
    """Masks of the rows that differ from their answers, and the first example, by whether that is excused."""
    is_changed = np.zeros(len(rows), bool)
    is_excused = np.zeros(len(rows), bool)
    examples = dict[bool, str]()
    tally = log.Tally("Comparing answers with their rows", "row")
    for index in tally.counting(_doubtful(rows, ledger, found, answered, model)):
        difference = provenance.difference(ledger.record(found[index]), model, rows[index].made_from())
        if difference:
            (is_excused if difference.is_excused else is_changed)[index] = True
            if difference.is_excused not in examples:
                examples[difference.is_excused] = _example(ledger, found[index], difference)
    return is_changed, is_excused, examples


def _doubtful(
    rows: Rows, ledger: Ledger, found: np.ndarray, answered: np.ndarray, model: Mapping[str, Any]
) -> np.ndarray:
    if not rows.fingerprints:
        return answered
    entries = ledger.entries
    lines = found[answered]
    is_same = entries["model"][lines] == provenance.model_key(model)
    is_same &= entries["fingerprint"][lines] == np.frombuffer(rows.fingerprints, np.int64)[answered]
    modified = entries["modified"][lines]
    is_same &= (modified == 0) | (modified == np.frombuffer(rows.modified, np.int64)[answered])
    return answered[~is_same]


def _example(ledger: Ledger, index: int, difference: Difference) -> str:
    return f"{ledger.place(index)}: the answer to {ledger.record(index)['id']!r} came from {difference.what}"


def _answers(count: int, verb: str) -> str:
    return f"{log.plural(int(count), 'answer')} {verb}{'s' if count == 1 else ''}"
