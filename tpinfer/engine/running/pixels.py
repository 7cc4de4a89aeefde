"""Decodes a rank's share of a prompt's pictures and frames on a thread, one batch ahead of the vision tower."""

import itertools
import math
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

import torch

from tpinfer.distributed.group import Group
from tpinfer.families.encoder import Encoder
from tpinfer.families.prompt import Prompt, Visual


class PieceBatch(NamedTuple):
    """Consecutive pieces of one visual, which the vision tower takes at once."""

    visual: Visual
    #: The visual's, among the prompt's.
    place: int
    numbers: range

    @property
    def tokens(self) -> int:
        return sum(self.visual.pieces[self.numbers.start : self.numbers.stop])


class PixelFeed:
    def __init__(self, encoder: Encoder, group: Group, prompt: Prompt, num_skipped: int) -> None:
        """It starts at the piece that holds the placeholder after the first `num_skipped`."""
        self.encoder, self.prompt = encoder, prompt
        #: Every rank's, in turn. `skip` of the first one's tokens are not wanted.
        self.batches: deque[PieceBatch] = deque()
        self.skip, is_cuda = num_skipped, group.device.type == "cuda"
        for place, visual in enumerate(prompt.placed_visuals):
            first = 0
            while not self.batches and first < len(visual.pieces) and visual.pieces[first] <= self.skip:
                self.skip, first = self.skip - visual.pieces[first], first + 1
            runs = _runs(range(first, len(visual.pieces)), encoder.pieces_at_once(visual, is_cuda), group.size)
            self.batches += (PieceBatch(visual, place, numbers) for numbers in runs)
        self.pixels = self._pixels(list(self.batches)[group.rank :: group.size])
        self.decoder = ThreadPoolExecutor(1)
        self.upcoming: Future[dict[str, Any] | None] = self.decoder.submit(next, self.pixels, None)

    def take(self) -> dict[str, Any]:
        """The tower's input for this rank's next batch."""
        inputs = self.upcoming.result() or {}
        self.upcoming = self.decoder.submit(next, self.pixels, None)
        return inputs

    def close(self) -> None:
        self.decoder.submit(self.pixels.close)  # after the batch in hand, which a step need not wait for
        self.decoder.shutdown(wait=False)

    def _pixels(self, own: list[PieceBatch]) -> Generator[dict[str, Any]]:
        for _, same_visual in itertools.groupby(own, key=lambda batch: batch.place):
            batches = list(same_visual)
            numbers = [number for batch in batches for number in batch.numbers]
            with closing(self.encoder.pixels(batches[0].visual, numbers)) as pieces:
                for batch in batches:
                    yield _joined(list(itertools.islice(pieces, len(batch.numbers))))


def _runs(numbers: range, longest: int, ranks: int) -> Iterator[range]:
    """Runs of at most `longest`, and shorter where that leaves some for every rank."""
    size = max(1, min(longest, math.ceil(len(numbers) / ranks)))
    return (numbers[start : start + size] for start in range(0, len(numbers), size))


def _joined(pieces: list[dict[str, Any]]) -> dict[str, Any]:
    return pieces[0] if len(pieces) == 1 else {key: torch.cat([own[key] for own in pieces]) for key in pieces[0]}
