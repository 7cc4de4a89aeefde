"""Which tokens the next step runs. Every rank runs it alike, and it uses no torch."""

import itertools
import math
from bisect import insort
from collections.abc import Container, Iterator

import numpy as np

from tpinfer.engine.scheduling.batches import Batch, Chunk, DecodeBatch, DecodeToken, PrefillBatch
from tpinfer.engine.scheduling.cache_manager import CacheManager, Prefix
from tpinfer.engine.scheduling.sequence import RequestId, Sequence

#: A prompt waits a step for another that is computing this much of its text, or any of its media.
WORTH_WAITING_TOKENS = 32


class Scheduler:
    """First come, first served. Prefill and decode steps take turns, so a long prompt does not hold up answers.

    When pages run out, the youngest sequence is preempted: it gives its pages back, and is computed again later.

    A pipeline has several batches under way. Each stage runs them in order, so a batch counts as computed as soon as
    it leaves the first, and only a sequence that needs a sampled token has to wait for it to come back.
    """

    def __init__(self, cache: CacheManager, max_num_batched_tokens: int, num_stages: int = 1) -> None:
        self.cache, self.max_num_batched_tokens, self.num_stages = cache, max_num_batched_tokens, num_stages
        self.decode_steps = itertools.count(1)
        self.sequences: dict[RequestId, Sequence] = {}
        self.waiting: list[Sequence] = []  # both oldest first
        self.running: list[Sequence] = []
        self.arrivals = itertools.count()
        self.decode_is_due = False
        self.num_preemptions = 0

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self.arrivals)
        self.sequences[sequence.request_id] = sequence
        self.waiting.append(sequence)

    def remove(self, request_id: RequestId, save_state: bool = True) -> None:
        sequence = self.sequences.pop(request_id)
        if sequence in self.running:
            self.running.remove(sequence)
            self.cache.release(sequence, save_state)
        else:
            self.waiting.remove(sequence)

    def preempt(self, sequence: Sequence, save_state: bool = True) -> None:
        self.running.remove(sequence)
        self.cache.release(sequence, save_state)
        # Its answer may hold a media placeholder's token, which must not meet another prompt's features.
        sequence.prefills_alone = True
        insort(self.waiting, sequence, key=lambda own: own.arrival)
        self.num_preemptions += 1

    def restart(self) -> None:
        """After batches that were committed have turned out not to have run."""
        for sequence in list(self.running):
            self.preempt(sequence, save_state=False)
        for sequence in self.waiting:
            sequence.awaits_token = False
        self.cache.forget_all()

    def schedule(self) -> Batch | None:
        if self.decode_is_due:
            batch = self._decode_batch() or self._prefill_batch()
        else:
            batch = self._prefill_batch() or self._decode_batch()
        self.decode_is_due = isinstance(batch, PrefillBatch)
        return batch

    def commit(self, batch: Batch) -> None:
        """Note that the batch has run."""
        if isinstance(batch, PrefillBatch):
            for chunk in batch.chunks:
                self.cache.advance(self.sequences[chunk.request_id], chunk.stop, chunk.checkpoint_row)
        else:
            for token in (own for own in batch.tokens if not own.depth):
                self.cache.advance(self.sequences[token.request_id], token.length)
        for request_id in batch.sampled_ids.values():
            self.sequences[request_id].awaits_token = True

    def accept_drafts(self, batch: Batch, sampled_rows: Container[int]) -> dict[int, RequestId]:
        """After tokens were drawn from those rows. A draft that was drawn is computed, and its row is sampled next."""
        accepted, tokens = {}, batch.tokens if isinstance(batch, DecodeBatch) else ()
        for row, draft in enumerate(tokens[1:]):
            if draft.depth and row in sampled_rows and self._was_drawn(draft):
                self.cache.accept_draft(self.sequences[draft.request_id], draft.state_row)
                accepted[row + 1] = draft.request_id
        return accepted

    def release_drafts(self, batch: Batch) -> None:
        if isinstance(batch, DecodeBatch):
            self.cache.free_draft_rows += [token.state_row for token in batch.tokens if token.depth]

    def _was_drawn(self, draft: DecodeToken) -> bool:
        """And its sequence has neither ended nor been preempted."""
        sequence = self.sequences.get(draft.request_id)
        return sequence is not None and sequence.is_decoding and sequence.token_ids[-1] == draft.token_id

    def _decode_group(self) -> list[Sequence]:
        """Oldest first. The answers are divided so that every stage has some, and the longest idle go first."""
        size = math.ceil(sum(not sequence.is_prefilling for sequence in self.running) / self.num_stages)
        ready = [sequence for sequence in self.running if sequence.is_decoding]
        group = sorted(ready, key=lambda own: own.last_decode_step)[:size]
        return sorted(group, key=lambda own: own.arrival)

    def _decode_batch(self) -> DecodeBatch | None:
        # An older sequence can preempt a younger one. Drafts get only the pages that are left after that.
        sequences = [own for own in self._decode_group() if own.is_decoding and self._make_slot(own)]
        tokens, step = [], next(self.decode_steps)
        for sequence in sequences:
            sequence.last_decode_step = step
            state_rows = [sequence.row, *self.cache.make_room_for_drafts(sequence, self.running)]
            self.cache.schedule(sequence, len(sequence) + len(state_rows) - 1, self.running)
            for depth, (token_id, row) in enumerate(zip([sequence.token_ids[-1], *sequence.drafts], state_rows)):
                tokens.append(DecodeToken.of(sequence, token_id, len(sequence) + depth, row, depth))
        return DecodeBatch(self.cache.take_update(), tuple(tokens)) if tokens else None

    def _make_slot(self, sequence: Sequence) -> bool:
        """False if the sequence is itself the youngest, and had to go."""
        while not self.cache.extend(sequence, self.running):
            youngest = self.running[-1]
            self.preempt(youngest)
            if youngest is sequence:
                return False
        return True

    def _prefill_batch(self) -> PrefillBatch | None:
        chunks: list[Chunk] = []
        budget = self.max_num_batched_tokens
        for sequence in self._prefilling():
            if chunks and sequence.prefills_alone:
                break
            start = sequence.num_computed_tokens
            end = sequence.num_prompt_tokens if start < sequence.num_prompt_tokens else len(sequence)
            stop = sequence.chunk_end(start, min(end, start + budget))
            self.cache.schedule(sequence, stop, self.running)
            chunks += self._chunks(sequence, start, stop)
            budget -= stop - start
            if budget <= 0 or stop < end or sequence.prefills_alone:
                break
        return PrefillBatch(self.cache.take_update(), tuple(chunks)) if chunks else None

    def _prefilling(self) -> Iterator[Sequence]:
        """Those that have begun, and then waiting ones, each admitted when it is asked for."""
        yield from [sequence for sequence in self.running if sequence.is_prefilling]
        while self.waiting and self._admit(self.waiting[0]):
            sequence = self.waiting.pop(0)
            insort(self.running, sequence, key=lambda own: own.arrival)
            if sequence.is_prefilling:
                yield sequence

    def _admit(self, sequence: Sequence) -> bool:
        if not self.cache.free_rows or sequence.awaits_token:
            return False
        if not self.running:
            self.cache.shrink_for(sequence)
        prefix = self.cache.find_prefix(sequence)
        if self._will_be_cached(sequence, prefix) or not self.cache.admit(sequence, prefix, self.running):
            return False
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = prefix.num_tokens
        return True

    def _will_be_cached(self, sequence: Sequence, prefix: Prefix) -> bool:
        """Whether a running sequence is about to compute much that this one could then reuse."""
        for other in self.running if self.cache.shares_prefixes else ():
            if other.is_prefilling:
                gained = sequence.cache_keys[prefix.num_tokens : sequence.common_prefix(other)]
                if len(gained) >= WORTH_WAITING_TOKENS or min(gained, default=0) < 0:
                    return True
        return False

    def _chunks(self, sequence: Sequence, start: int, stop: int) -> Iterator[Chunk]:
        """Cut wherever its recurrent state is to be saved."""
        cuts = [point for point in sequence.checkpoint_at if start < point < stop]
        for first, end in itertools.pairwise([start, *cuts, stop]):
            yield Chunk(
                request_id=sequence.request_id,
                start=first,
                stop=end,
                token_ids=np.array(sequence.token_ids[first:end]),
                is_media=np.array(sequence.cache_keys[first:end]) < 0,
                positions=sequence.positions(first, end),
                pages=sequence.pages,
                row=sequence.row,
                checkpoint_row=self.cache.checkpoints.allocate() if end in sequence.checkpoint_at else None,
                is_last=end == len(sequence),
            )
