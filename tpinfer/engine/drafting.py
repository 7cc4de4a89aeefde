"""Guesses at a sequence's next tokens, which the next decode step checks all at once.

Each token is still drawn from the model's own logits, by the request's own sampler. A draft that turns out to be the
drawn token has merely had the logits after it computed already. So no guess can change an answer.
"""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from tpinfer.engine.running.runner import Runner
from tpinfer.engine.scheduling.batches import DecodeToken
from tpinfer.engine.scheduling.sequence import Sequence
from tpinfer.options.engine import MOST_DRAFTS

#: A shorter match than this is too often chance. Each further token that matches earns one more draft.
SHORTEST_MATCH = 4

#: From tokens, and the row of the latest logits that gave each, to the likeliest tokens after them.
HeadStep = Callable[[list[DecodeToken], list[int]], list[int]]


def guess_drafts(
    runner: Runner, logit_rows: Mapping[Sequence, list[int]], use_graphs: bool
) -> dict[Sequence, list[int]]:
    """Return drafts for the sequences, which have just drawn from those rows of the logits."""
    decoding = {sequence: rows for sequence, rows in logit_rows.items() if sequence.is_decoding}
    if runner.blueprint.options.speculate == "mtp":
        return from_head(decoding, partial(runner.draft, use_graphs=use_graphs))
    return {sequence: from_ngrams(sequence) for sequence in decoding}


def from_ngrams(sequence: Sequence) -> list[int]:
    """Return what followed the last time that the sequence's latest tokens were seen."""
    token_ids = np.frombuffer(sequence.token_ids, np.int64)
    longest_useful = SHORTEST_MATCH + MOST_DRAFTS["ngram"] - 1
    # `ends` holds the places at which an earlier copy of the last `num_matched` tokens ends.
    ends = np.arange(0)
    num_matched = 0
    candidates = np.flatnonzero(token_ids[:-1] == token_ids[-1])
    while len(candidates) and num_matched < longest_useful:
        ends = candidates
        num_matched += 1
        candidates = ends[ends >= num_matched]
        candidates = candidates[token_ids[candidates - num_matched] == token_ids[-1 - num_matched]]
    if num_matched < SHORTEST_MATCH:
        return []
    count = num_matched - SHORTEST_MATCH + 1
    start = ends[-1] + 1
    return np.resize(token_ids[start : start + count], count).tolist()  # at the end, what repeats goes on repeating


def from_head(logit_rows: Mapping[Sequence, list[int]], step: HeadStep) -> dict[Sequence, list[int]]:
    """Have the drafting head read each sequence's latest tokens, and then its own drafts, one step for each."""
    drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in logit_rows}
    while logit_rows:
        tokens = []
        last_rows = {}
        for sequence, rows in logit_rows.items():
            guesses = drafts[sequence]
            unread = guesses[-1:] or sequence.token_ids[-len(rows) :]
            for length, token_id in enumerate(unread, len(sequence) + len(guesses) - len(rows)):
                tokens.append(DecodeToken.of(sequence, token_id, length, sequence.row))
            last_rows[sequence] = len(tokens) - 1
        following = step(tokens, [row for rows in logit_rows.values() for row in rows])
        for sequence, row in last_rows.items():
            drafts[sequence].append(following[row])
        logit_rows = {
            sequence: [row] for sequence, row in last_rows.items() if _has_room(sequence, len(drafts[sequence]))
        }
    return drafts


def _has_room(sequence: Sequence, num_drafts: int) -> bool:
    """Whether the head's entry for the latest draft fits in the pages that the sequence already has."""
    num_slots = len(sequence.pages) * sequence.page_size
    return num_drafts < MOST_DRAFTS["mtp"] and len(sequence) + num_drafts <= num_slots + 1
