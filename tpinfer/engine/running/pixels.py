"""Decodes a rank's share of a prompt's pictures and frames on a thread, one batch ahead of the vision tower."""

import itertools
import math
import threading
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

import torch

from tpinfer import cancellation
from tpinfer.distributed.group import Group
from tpinfer.families.encoder import Encoder
from tpinfer.families.prompt import Prompt, Visual

#: The vision tower's arguments.
Pixels = dict[str, Any]


class PieceBatch(NamedTuple):
    """Consecutive pieces of one picture or video, which one rank's vision tower takes at once."""

    visual: Visual
    #: The visual's place among the prompt's.
    place: int
    numbers: range
    rank: int

    @property
    def num_tokens(self) -> int:
        return sum(self.visual.pieces[self.numbers.start : self.numbers.stop])


class PixelFeed:
    def __init__(self, encoder: Encoder, group: Group, prompt: Prompt, num_cached: int, first_rank: int) -> None:
        """Deal the prompt's pieces to the ranks in turn, from `first_rank` on, and start to decode this rank's.

        Pieces that lie wholly within the first `num_cached` placeholders are left out.
        """
        self.encoder = encoder
        #: Every rank's batches, in the prompt's order.
        self.batches: list[PieceBatch] = []
        #: The first batch's tokens that are cached already.
        self.num_skipped = num_cached
        for place, visual in enumerate(prompt.placed_visuals):
            first = 0
            while not self.batches and first < len(visual.pieces) and visual.pieces[first] <= self.num_skipped:
                self.num_skipped -= visual.pieces[first]
                first += 1
            longest = encoder.pieces_at_once(visual, group.device.type == "cuda")
            for numbers in _runs(range(first, len(visual.pieces)), longest, group.size):
                rank = (first_rank + len(self.batches)) % group.size
                self.batches.append(PieceBatch(visual, place, numbers, rank))
        self.is_closed = threading.Event()
        self.pixels = self._decode([batch for batch in self.batches if batch.rank == group.rank])
        self.thread = ThreadPoolExecutor(1)
        #: This rank's next batch, or None after its last.
        self.upcoming: Future[Pixels | None] = self.thread.submit(self._decode_next)

    def take(self) -> Pixels:
        """Return the upcoming batch, or raise its error, and start on the one after it."""
        pixels = self.upcoming.result()
        assert pixels is not None
        self.upcoming = self.thread.submit(self._decode_next)
        return pixels

    def close(self) -> None:
        """Break off the decoding, without waiting for the thread."""
        self.is_closed.set()
        self.thread.submit(self.pixels.close)
        self.thread.shutdown(wait=False)

    def _decode_next(self) -> Pixels | None:
        with cancellation.cancelled_by(self._is_unwanted):
            return next(self.pixels, None)

    def _is_unwanted(self) -> bool:
        # Python waits for this thread when the program ends.
        return self.is_closed.is_set() or not threading.main_thread().is_alive()

    def _decode(self, batches: list[PieceBatch]) -> Generator[Pixels]:
        for _, group in itertools.groupby(batches, key=lambda batch: batch.place):
            same_visual = list(group)
            numbers = [number for batch in same_visual for number in batch.numbers]
            with closing(self.encoder.pixels(same_visual[0].visual, numbers)) as pieces:
                for batch in same_visual:
                    yield _joined(list(itertools.islice(pieces, len(batch.numbers))))


def _runs(numbers: range, longest: int, ranks: int) -> Iterator[range]:
    """Cut `numbers` into runs of at most `longest`, and shorter ones where that leaves some for every rank."""
    size = max(1, min(longest, math.ceil(len(numbers) / ranks)))
    return (numbers[start : start + size] for start in range(0, len(numbers), size))


def _joined(pieces: list[Pixels]) -> Pixels:
    if len(pieces) == 1:
        return pieces[0]
    return {key: torch.cat([piece[key] for piece in pieces]) for key in pieces[0]}
