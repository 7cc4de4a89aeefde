"""How far a batch has got, over all its shards. It imports no torch."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from tpinfer.batch.ledger import Ledger, State, id_key

#: The rate is that of the rows in this time before the latest, or of this many if there are fewer.
RATE_SECONDS, RATE_ROWS = 600, 20
LISTED_IDS = 10
FIGURE = re.compile(r"(?<= )\d[\d,.x]*(?<![,.])")


@dataclass
class Status:
    files: list[str]
    answered: int
    #: Of those, the ones that --max-tokens ended.
    cut_off: int
    cut_off_thinking: int
    failed: int
    failed_by_cause: dict[str, int]
    #: Lines for an id that has a later one.
    repeated: int
    rows_per_second: float | None
    last_finished_at: float | None
    #: These need the input.
    rows: int | None = None
    missing: int | None = None
    missing_ids: list[str | int] = field(default_factory=list)
    not_in_input: int | None = None
    seconds_left: float | None = None


def status_of(ledger: Ledger, ids: Iterable[str | int] | None) -> Status:
    """With the input's `ids`, lines for other rows are counted apart."""
    current = ledger.current
    if ids is not None:
        num_rows, missing_ids, found = _match(ledger, ids)
        current = np.unique(found[found >= 0])
    states = ledger.entries["state"][current]
    times = ledger.entries["finished_at"][current]
    counts = np.bincount(states, minlength=len(State)).tolist()
    times = np.sort(times[times > 0])
    causes = Counter(_cause(ledger.record(index)["error"]) for index in current[states == State.FAILED])
    status = Status(
        files=list(map(str, ledger.paths)),
        answered=counts[State.WHOLE] + counts[State.CUT_OFF],
        cut_off=counts[State.CUT_OFF],
        cut_off_thinking=counts[State.THINKING],
        failed=counts[State.FAILED],
        failed_by_cause=dict(causes.most_common()),
        repeated=len(ledger.entries) - len(ledger.current),
        rows_per_second=_rate(times),
        last_finished_at=float(times[-1]) if len(times) else None,
    )
    if ids is not None:
        status.rows = num_rows
        status.missing = int((found < 0).sum())
        status.missing_ids = missing_ids
        status.not_in_input = len(ledger.current) - len(current)
        status.seconds_left = status.rows_per_second and status.missing / status.rows_per_second
    return status


def _match(ledger: Ledger, ids: Iterable[str | int]) -> tuple[int, list[str | int], np.ndarray]:
    """The number of rows, the first ids that have no line, and each row's entry."""
    found = [np.empty(0, int)]
    missing = list[str | int]()
    remaining = iter(ids)
    while some := list(islice(remaining, 100_000)):
        found.append(ledger.find(np.array(list(map(id_key, some)))))
        missing += [some[index] for index in np.flatnonzero(found[-1] < 0)[: LISTED_IDS - len(missing)]]
    return sum(map(len, found)), missing, np.concatenate(found)


def _cause(error: str) -> str:
    """Its first sentence, without the file or URL that it begins with, and without figures."""
    subject, _, rest = error.partition(": ")
    cause = rest if rest and re.search(r"[/.]\S", subject) else error
    return FIGURE.sub("N", cause).split(". ")[0].rstrip(".")


def _rate(times: np.ndarray) -> float | None:
    if len(times) < 2 or times[-1] == times[0]:
        return None
    num_recent = max(RATE_ROWS, int((times >= times[-1] - RATE_SECONDS).sum()))
    recent = times[-num_recent:]
    return float((len(recent) - 1) / max(recent[-1] - recent[0], 1e-3))
