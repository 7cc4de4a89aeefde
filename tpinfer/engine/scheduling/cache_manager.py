"""Gives sequences their pages and rows, starting each from the longest prefix that the cache already holds."""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

from tpinfer.engine.scheduling.batches import CacheUpdate, PageCopy, StateCopy
from tpinfer.engine.scheduling.page_pool import PagePool, StateCheckpoint, StateCheckpoints
from tpinfer.engine.scheduling.sequence import Sequence
from tpinfer.engine.scheduling.window_pages import WindowPages

#: Text this short takes one step anyway. Computed whole, it gives the same rounding every time.
SHORT_PROMPT_PAGES = 2
#: A chat template may rewrite the last few tokens of a prompt, such as an opened <think>, in the next turn.
UNSETTLED_TOKENS = 8
#: Recurrent state is also saved at a prompt's last multiple of this, which a long text shares with its next question.
CHECKPOINT_STEP = 256


class Prefix(NamedTuple):
    """What a sequence can take from the cache."""

    num_tokens: int
    #: The pages that hold them. The last may hold other tokens too.
    pages: list[int]
    state_row: int | None
    #: The tokens whose keys and values are there, which is more if no recurrent state was saved that far.
    num_matched: int


class CacheManager:
    """The pool grows when running sequences need it to, and never merely to keep old prefixes."""

    def __init__(
        self,
        page_size: int,
        max_num_seqs: int,
        checkpoint_rows: range,
        shares_prefixes: bool = True,
        windows: WindowPages | None = None,
        draft_rows: range = range(0),
    ) -> None:
        self.draft_rows, self.free_draft_rows = draft_rows, list(draft_rows)
        self.shares_prefixes, self.windows = shares_prefixes, windows
        self.page_size, self.checkpoint_rows = page_size, checkpoint_rows
        self.pool, self.checkpoints = PagePool(), StateCheckpoints(checkpoint_rows)
        self.free_rows = list(reversed(range(max_num_seqs)))
        self.page_copies: list[PageCopy] = []
        self.state_copies: list[StateCopy] = []
        self.freed_rows: list[int] = []

    def pages_for(self, num_tokens: int) -> int:
        return math.ceil(num_tokens / self.page_size)

    def take_update(self) -> CacheUpdate:
        loans = self.windows.take_loans() if self.windows else ()
        update = CacheUpdate(
            self.pool.num_pages, tuple(self.page_copies), tuple(self.state_copies), tuple(self.freed_rows), loans
        )
        self.page_copies, self.state_copies, self.freed_rows = [], [], []
        return update

    def find_prefix(self, sequence: Sequence) -> Prefix:
        is_short = self.pages_for(len(sequence)) <= SHORT_PROMPT_PAGES and not sequence.media
        if is_short or not self.shares_prefixes:
            return Prefix(0, [], None, 0)
        limit = len(sequence) - 1  # the last token always runs, since its logits give the next one
        pages, num_matched = [], 0
        for index in range(self.pages_for(limit)):
            count, page = self.pool.find(sequence.parent_hash(index), sequence.page_keys(index, limit))
            pages.append(page)
            num_matched += count
            if count < self.page_size:
                break
        num_tokens, state_row = self._find_state(sequence, num_matched) if self.checkpoints else (num_matched, None)
        if self.windows:
            num_tokens = self.windows.longest_prefix(pages, num_tokens)
        if num_tokens < self.page_size:  # not worth a copy
            return Prefix(0, [], None, num_matched)
        return Prefix(num_tokens, pages[: self.pages_for(num_tokens)], state_row, num_matched)

    def _find_state(self, sequence: Sequence, num_matched: int) -> tuple[int, int | None]:
        usable = [
            (checkpoint.num_tokens, checkpoint.row)
            for checkpoint in self.checkpoints.saved
            if checkpoint.num_tokens <= num_matched
            and checkpoint.prefix_hash == sequence.prefix_hash(checkpoint.num_tokens)
        ]
        return max(usable) if usable else (0, None)

    def forget_all(self) -> None:
        """While nothing runs."""
        num_pages = self.pool.num_pages
        self.pool.resize(0)
        self.pool.resize(num_pages)
        self.checkpoints, self.free_draft_rows = StateCheckpoints(self.checkpoint_rows), list(self.draft_rows)
        if self.windows:
            self.windows.forget_all()

    def shrink_for(self, sequence: Sequence) -> None:
        """While nothing runs, give up memory that this sequence's activations need."""
        if self.pool.num_pages > (most := self._most_pages([sequence])):
            self.pool.resize(most)
            self.page_copies.clear()
            if self.windows:
                self.windows.forget_all()

    def admit(self, sequence: Sequence, prefix: Prefix, running: list[Sequence]) -> bool:
        """Give it a row, and pages for the tokens that it has. False if it must wait for others to finish."""
        most = self._most_pages([sequence, *running])
        fewest = self.pages_for(sequence.num_slots)
        if not self.free_rows or max(fewest, self.pool.num_pages) > most:
            return False
        shared = prefix.pages[: prefix.num_tokens // self.page_size]
        num_own = self.pages_for(len(sequence)) - len(shared)
        num_revived = sum(page in self.pool.cached for page in shared)
        # A page to spare for each running sequence, so that this one is not preempted at once.
        if not self._make_room(num_own + num_revived + len(running), most, fewest):
            return False
        for page in shared:
            self.pool.share(page)
        own = [self.pool.allocate() for _ in range(num_own)]
        if len(prefix.pages) > len(shared):  # it goes on to write in this page, so it needs a copy of its own
            self.page_copies.append(PageCopy(prefix.pages[-1], own[0]))
        sequence.pages, sequence.row = (*shared, *own), self.free_rows.pop()
        sequence.num_computed_tokens = sequence.num_scheduled_tokens = prefix.num_tokens
        if len(prefix.pages) > len(shared):
            self._lend_windows([own[0]], [sequence, *running])
        if self.checkpoints:
            self._start_state(sequence, prefix)
        return True

    def _start_state(self, sequence: Sequence, prefix: Prefix) -> None:
        """Load its state, and choose where to save it: at the points from which a later prompt is likely to go on."""
        self.state_copies.append(StateCopy(prefix.state_row, sequence.row))
        if prefix.state_row is not None:
            self.checkpoints.touch(prefix.state_row)
        settled = sequence.num_prompt_tokens - UNSETTLED_TOKENS
        points = {sequence.media.stop, settled // self.page_size * self.page_size}
        if (round_point := settled // CHECKPOINT_STEP * CHECKPOINT_STEP) > sequence.media.stop:
            points.add(round_point)
        if prefix.num_matched >= prefix.num_tokens + self.page_size:  # another prompt has parted from it there
            points.add(prefix.num_matched)
        sequence.checkpoint_at = sorted(point for point in points if point > prefix.num_tokens)

    def extend(self, sequence: Sequence, running: list[Sequence], num_drafts: int = 0) -> bool:
        """Make sure of a slot for its latest token, or for one more of its drafts. False if no page is left."""
        if len(sequence.pages) < self.pages_for(len(sequence) + num_drafts):
            if not self._make_room(1, self._most_pages(running)):
                return False
            sequence.pages += (self.pool.allocate(),)
        return True

    def make_room_for_drafts(self, sequence: Sequence, running: list[Sequence]) -> list[int]:
        """A row of recurrent state for each of its first drafts, as far as there are rows and slots."""
        rows: list[int] = []
        while (
            len(rows) < len(sequence.drafts) and self.free_draft_rows and self.extend(sequence, running, len(rows) + 1)
        ):
            rows.append(self.free_draft_rows.pop())
        return rows

    def accept_draft(self, sequence: Sequence, state_row: int) -> None:
        """Its latest token was computed as a draft."""
        self.advance(sequence, len(sequence))
        if self.checkpoints:
            earlier = [own for own in self.state_copies if own.source in self.draft_rows and own.target == sequence.row]
            self.state_copies = [
                *(own for own in self.state_copies if own not in earlier),
                StateCopy(state_row, sequence.row),
            ]

    def schedule(self, sequence: Sequence, stop: int, running: list[Sequence]) -> None:
        """Note that its tokens up to `stop` are in the next batch."""
        sequence.num_scheduled_tokens = stop
        self._lend_windows(
            sequence.pages[sequence.num_computed_tokens // self.page_size : self.pages_for(stop)], running
        )

    def _lend_windows(self, pages: Iterable[int], running: list[Sequence]) -> None:
        if not (windows := self.windows):
            return
        seen = (own.pages[windows.seen(own.num_computed_tokens, own.num_scheduled_tokens)] for own in running)
        to_copy = (page for page_copy in self.page_copies for page in page_copy)
        windows.lend(pages, itertools.chain(to_copy, itertools.chain.from_iterable(seen)), self.pool.num_pages)

    def _most_pages(self, sequences: list[Sequence]) -> int:
        return self.pages_for(min(sequence.kv_capacity for sequence in sequences))

    def _make_room(self, num_free: int, most: int, fewest: int = 0) -> bool:
        size = self.pool.num_pages
        needed = max(fewest, size + num_free - self.pool.num_free)
        if needed <= size:
            return True
        if needed > most:
            return False
        self.pool.resize(min(most, max(needed, 2 * size)))  # by doubling, since each move costs a copy and the graphs
        return True

    def advance(self, sequence: Sequence, stop: int, checkpoint_row: int | None = None) -> None:
        """Note that its tokens up to `stop` have been computed."""
        first_page = sequence.num_computed_tokens // self.page_size
        sequence.num_computed_tokens = stop
        for index in range(first_page, self.pages_for(stop)):
            self.pool.publish(sequence.pages[index], sequence.parent_hash(index), sequence.page_keys(index, stop))
        if checkpoint_row is not None:
            ends_media = stop == sequence.media.stop
            self.checkpoints.publish(StateCheckpoint(checkpoint_row, stop, sequence.prefix_hash(stop), ends_media))

    def release(self, sequence: Sequence, save_state: bool) -> None:
        """Its pages can still be found. With `save_state`, a next turn can also go on from its recurrent state."""
        computed = sequence.num_computed_tokens
        if self.checkpoints and save_state and computed >= self.page_size:
            row = self.checkpoints.allocate()
            self.state_copies.append(StateCopy(sequence.row, row))
            self.checkpoints.publish(StateCheckpoint(row, computed, sequence.prefix_hash(computed)))
        self.pool.release(sequence.pages)
        self.free_rows.append(sequence.row)
        self.freed_rows.append(sequence.row)
        sequence.pages, sequence.row, sequence.num_computed_tokens = (), -1, 0
