"""A request as the scheduler sees it: its tokens so far, and its place in the cache."""

from array import array
from typing import NamedTuple

import numpy as np

from tpinfer.engine.scheduling.page_pool import ROOT, block_hash


class RequestId(NamedTuple):
    call: int
    #: Within that call.
    number: int
    #: The core makes a sequence for each of a request's `n` samples.
    sample: int = 0


class Sequence:
    def __init__(
        self,
        request_id: RequestId,
        token_ids: np.ndarray,
        cache_keys: np.ndarray,
        positions: np.ndarray,
        num_slots: int,
        kv_capacity: int,
        page_size: int,
        keeps_media_whole: bool = False,
    ) -> None:
        """`cache_keys` are the tokens, with a negative number that identifies the media for each placeholder.

        `positions` is [axes, tokens]. The pool needs at least `num_slots` tokens, and may have at most `kv_capacity`.
        """
        self.request_id, self.page_size = request_id, page_size
        self.num_slots, self.kv_capacity, self.keeps_media_whole = num_slots, kv_capacity, keeps_media_whole
        self.token_ids = array("q", token_ids.astype(np.int64).tobytes())
        self.cache_keys = array("q", cache_keys.astype(np.int64).tobytes())
        self.num_prompt_tokens = len(token_ids)
        self.prompt_positions = positions
        self.first_answer_position = int(positions.max()) + 1
        # After a long video, an answer's positions can jump ahead of those that the same text gets in a later prompt.
        jump = self.first_answer_position - int(positions[:, -1].max()) - 1
        self.answer_key_offset = jump << 32
        self.block_hashes = [ROOT]  # of the first 0, 1, 2 ... full pages
        media = np.flatnonzero(cache_keys < 0)
        self.media = range(int(media[0]), int(media[-1]) + 1) if len(media) else range(0)

        # The scheduler's.
        self.arrival = 0
        self.row = -1
        self.pages: tuple[int, ...] = ()
        self.num_computed_tokens = self.num_scheduled_tokens = 0
        #: Prompt tokens that were found in the cache, when it first ran.
        self.num_cached_tokens: int | None = None
        #: Token counts after which its recurrent state is to be saved.
        self.checkpoint_at: list[int] = []
        self.prefills_alone = False
        #: Whether its last token is in a batch that has not come back with the next one.
        self.awaits_token = False
        #: Decode steps are numbered.
        self.last_decode_step = 0
        #: Guesses at its next tokens.
        self.drafts: list[int] = []

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def is_decoding(self) -> bool:
        return self.num_prompt_tokens <= self.num_computed_tokens == len(self) - 1

    @property
    def is_prefilling(self) -> bool:
        return not self.is_decoding and not self.awaits_token

    def append(self, token_id: int) -> None:
        self.awaits_token, self.drafts = False, []
        self.token_ids.append(token_id)
        self.cache_keys.append(token_id + self.answer_key_offset)

    def chunk_end(self, start: int, stop: int) -> int:
        """`stop`, or if that would cut a picture which has to stay whole, its start or else its end."""
        keys = self.cache_keys
        if not self.keeps_media_whole or stop == len(self) or keys[stop] >= 0:
            return stop
        if before := next((index + 1 for index in reversed(range(start, stop)) if keys[index] >= 0), None):
            return before
        return next((index for index in range(stop, len(self)) if keys[index] >= 0), len(self))

    def answer_position(self, index: int) -> int:
        return self.first_answer_position + index - self.num_prompt_tokens

    def positions(self, start: int, stop: int) -> np.ndarray:
        """[axes, tokens], for tokens that are all in the prompt or all in the answer."""
        if start < self.num_prompt_tokens:
            return self.prompt_positions[:, start:stop]
        answer = np.arange(self.answer_position(start), self.answer_position(stop))
        return np.tile(answer, (len(self.prompt_positions), 1))

    def page_keys(self, index: int, stop: int) -> bytes:
        """The keys in one of its pages, as far as token `stop`."""
        start = index * self.page_size
        return self.cache_keys[start : min(start + self.page_size, stop)].tobytes()

    def parent_hash(self, index: int) -> bytes:
        """Of the pages before that one."""
        for full in range(len(self.block_hashes) - 1, index):
            self.block_hashes.append(block_hash(self.block_hashes[full], self.page_keys(full, len(self))))
        return self.block_hashes[index]

    def prefix_hash(self, num_tokens: int) -> bytes:
        index = num_tokens // self.page_size
        return block_hash(self.parent_hash(index), self.page_keys(index, num_tokens))

    def common_prefix(self, other: "Sequence") -> int:
        length = min(len(self), len(other))
        differing = np.flatnonzero(np.array(self.cache_keys[:length]) != np.array(other.cache_keys[:length]))
        return int(differing[0]) if len(differing) else length
