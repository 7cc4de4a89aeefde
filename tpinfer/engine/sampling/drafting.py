"""Guesses at a sequence's next tokens, which the next decode step checks all at once.

Each token is still drawn from the model's own logits, by the request's own sampler. A draft that turns out to be the
drawn token has merely had the logits after it computed already. So no guess can change an answer.
"""

from collections.abc import Callable, Mapping

import numpy as np

from tpinfer.engine.scheduling.batches import DecodeToken
from tpinfer.engine.scheduling.sequence import Sequence
from tpinfer.options.engine import MOST_DRAFTS

#: A shorter match than this is too often chance. Each further token that matches earns one more draft.
SHORTEST_MATCH = 4

#: From tokens, and the row of the latest logits that gave each, to the likeliest tokens after them.
HeadStep = Callable[[list[DecodeToken], list[int]], list[int]]


def from_ngrams(sequence: Sequence) -> list[int]:
    """What followed the last time that the sequence's latest tokens were seen."""
    token_ids, most = np.frombuffer(sequence.token_ids, np.int64), MOST_DRAFTS["ngram"]
    ends, matched = np.arange(0), 0
    longer = np.flatnonzero(token_ids[:-1] == token_ids[-1])
    while len(longer) and matched < SHORTEST_MATCH + most - 1:
        ends, matched = longer, matched + 1
        longer = ends[ends >= matched]
        longer = longer[token_ids[longer - matched] == token_ids[-1 - matched]]
    if matched < SHORTEST_MATCH:
        return []
    count, start = matched - SHORTEST_MATCH + 1, ends[-1] + 1
    return np.resize(token_ids[start : start + count], count).tolist()  # at the end, what repeats goes on repeating


def from_head(logit_rows: Mapping[Sequence, list[int]], step: HeadStep) -> dict[Sequence, list[int]]:
    """`logit_rows` gave each sequence's latest tokens. The head reads those, and then its own drafts."""
    drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in logit_rows}
    while logit_rows:
        tokens, last_rows = [], {}
        for sequence, rows in logit_rows.items():
            guesses = drafts[sequence]
            unread = guesses[-1:] or sequence.token_ids[-len(rows) :]
            for length, token_id in enumerate(unread, len(sequence) + len(guesses) - len(rows)):
                tokens.append(DecodeToken.of(sequence, token_id, length, sequence.row))
            last_rows[sequence] = len(tokens) - 1
        following = step(tokens, [row for rows in logit_rows.values() for row in rows])
        for sequence, row in last_rows.items():
            drafts[sequence].append(following[row])
        logit_rows = {own: [row] for own, row in last_rows.items() if _has_room(own, len(drafts[own]))}
    return drafts


def _has_room(sequence: Sequence, num_drafts: int) -> bool:
    """For the head's entry of the latest draft, in the pages that the sequence already has."""
    return (
        num_drafts < MOST_DRAFTS["mtp"] and len(sequence) + num_drafts <= len(sequence.pages) * sequence.page_size + 1
    )
