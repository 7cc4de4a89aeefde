"""One step's work, as the scheduler hands it to the runner."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tpinfer.engine.scheduling.sequence import RequestId, Sequence
from tpinfer.engine.scheduling.window_pages import Loan


class PageCopy(NamedTuple):
    source: int
    target: int


class StateCopy(NamedTuple):
    source: int | None  # None for the state before any token
    target: int


@dataclass(frozen=True)
class CacheUpdate:
    """What is done to the cache before the step runs, in this order."""

    num_pages: int
    page_copies: tuple[PageCopy, ...] = ()
    state_copies: tuple[StateCopy, ...] = ()
    freed_rows: tuple[int, ...] = ()
    #: These are made before the copies.
    window_loans: tuple[Loan, ...] = ()


@dataclass(frozen=True)
class Chunk:
    """Tokens `start` to `stop` of one sequence."""

    request_id: RequestId
    start: int
    stop: int
    token_ids: np.ndarray
    is_media: np.ndarray
    positions: np.ndarray  # [axes, tokens]
    pages: tuple[int, ...]
    row: int
    #: Where to save the sequence's recurrent state after these tokens.
    checkpoint_row: int | None = None
    #: Whether it reaches the sequence's end, so that a token is sampled after it.
    is_last: bool = False
    #: How many of its tokens, at its end, have their logits computed. All but a last chunk's last score the next token.
    num_logits: int = 0


@dataclass(frozen=True)
class PrefillBatch:
    update: CacheUpdate
    chunks: tuple[Chunk, ...]

    @property
    def sampled_ids(self) -> dict[int, RequestId]:
        """By row of the logits, the sequence whose next token is drawn from it."""
        return {rows.stop - 1: chunk.request_id for chunk, rows in self.logit_rows() if chunk.is_last}

    def logit_rows(self) -> Iterator[tuple[Chunk, range]]:
        """Yield each chunk with its rows of the logits."""
        first = 0
        for chunk in self.chunks:
            yield chunk, range(first, first + chunk.num_logits)
            first += chunk.num_logits


class DecodeToken(NamedTuple):
    """A sequence's latest token, or a draft of one after it. With it, the sequence is `length` long."""

    request_id: RequestId
    token_id: int
    position: int
    length: int
    pages: tuple[int, ...]
    row: int
    #: Where the recurrent state after it goes.
    state_row: int
    #: 0, or its number among its sequence's drafts.
    depth: int

    @classmethod
    def of(cls, sequence: Sequence, token_id: int, length: int, state_row: int, depth: int = 0) -> "DecodeToken":
        position = sequence.answer_position(length - 1)
        return cls(sequence.request_id, token_id, position, length, sequence.pages, sequence.row, state_row, depth)

    @property
    def is_draft(self) -> bool:
        return self.depth > 0


@dataclass(frozen=True)
class DecodeBatch:
    update: CacheUpdate
    tokens: tuple[DecodeToken, ...]

    @property
    def sampled_ids(self) -> dict[int, RequestId]:
        """The sequence that each row of the logits belongs to. A draft's row is left out until it is accepted."""
        return {row: token.request_id for row, token in enumerate(self.tokens) if not token.is_draft}


Batch = PrefillBatch | DecodeBatch
