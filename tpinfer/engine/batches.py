"""One step's work, as the scheduler hands it to the runner."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tpinfer.engine.sequence import RequestId
from tpinfer.engine.window_pages import Loan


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
    #: These come before the copies.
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


@dataclass(frozen=True)
class PrefillBatch:
    update: CacheUpdate
    chunks: tuple[Chunk, ...]

    @property
    def sampled_ids(self) -> list[RequestId]:
        return [chunk.request_id for chunk in self.chunks if chunk.is_last]


class DecodeToken(NamedTuple):
    """The latest token of one sequence, which makes it `length` long."""

    request_id: RequestId
    token_id: int
    position: int
    length: int
    pages: tuple[int, ...]
    row: int


@dataclass(frozen=True)
class DecodeBatch:
    update: CacheUpdate
    tokens: tuple[DecodeToken, ...]

    @property
    def sampled_ids(self) -> list[RequestId]:
        return [token.request_id for token in self.tokens]


Batch = PrefillBatch | DecodeBatch
