"""Feeds a prompt's features to prefill just in time, with the pieces dealt out among the first stage's ranks."""

import time
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tpinfer import log
from tpinfer.distributed.group import Group
from tpinfer.engine.running.out_of_memory import naming_out_of_memory
from tpinfer.engine.running.pixels import PieceBatch, PixelFeed
from tpinfer.errors import TpinferError, reading
from tpinfer.families.base import Family
from tpinfer.families.prompt import Visual


def no_features(family: Family, model: Any) -> Tensor:
    """[0, depth, hidden]"""
    embedding = model.get_input_embeddings().weight
    return embedding.new_empty((0, family.encoder.depth, embedding.shape[1]), dtype=family.blueprint.dtype)


class DamagedFrames:
    """Remembers the frames that this rank could not decode, since a request that reuses the cache decodes none."""

    def __init__(self) -> None:
        self.marks: dict[str, frozenset[int]] = {}

    def note(self, visuals: Sequence[Visual]) -> None:
        for visual in visuals:
            if visual.media.damaged:
                self.marks[visual.media.sources[0].identity] = self.found_in(visual) | visual.media.damaged

    def found_in(self, visual: Visual) -> frozenset[int]:
        return self.marks.get(visual.media.sources[0].identity, frozenset())


def count_damaged(visual: Visual, by_rank: Sequence[frozenset[int]]) -> int:
    """Of the marks that each rank found in its file, those in the stretch that is shown."""
    marks = frozenset[int]().union(*by_rank)
    return sum(visual.samples[0].mark <= mark <= visual.samples[-1].mark for mark in marks)


class VisionFeed:
    """In a round each rank encodes one batch of pieces, and keeps it until prefill reaches it and it is sent to all.

    So a rank holds the pixels of its next batch, the features of its own, and those being read, at any length.
    """

    def __init__(self, family: Family, model: Any, group: Group, pixels: PixelFeed, num_taken: int) -> None:
        self.family, self.model, self.group, self.pixels = family, model, group, pixels
        #: The placeholders before the next that it gives, and how many of those are in its first batch.
        self.num_taken, self.skip = num_taken, pixels.skip
        self.current = no_features(family, model)
        self.own, self.turn = self.current, 0
        self.waited = self.in_rounds = 0.0

    def take(self, count: int) -> Tensor:
        """The next `count` placeholders' features, [count, depth, hidden]."""
        taken, done = self.current.new_empty(count, *self.current.shape[1:]), 0
        while done < count:
            if not len(self.current):
                self._receive()
            some = min(count - done, len(self.current))
            taken[done : done + some], self.current = self.current[:some], self.current[some:]
            done += some
        self.num_taken += count
        return taken

    def close(self) -> None:
        self.pixels.close()
        if self.in_rounds:
            log.detail(
                f"The vision tower: {self.in_rounds - self.waited:.2f} s; waiting for frames: {self.waited:.2f} s"
            )

    def _receive(self) -> None:
        self.current = self.current.new_empty(0, *self.current.shape[1:])  # an empty view would pin the last piece
        if self.turn == 0:
            self._encode_round()
        batch = self.pixels.batches.popleft()
        if self.turn == self.group.rank:
            features, self.own = self.own, self.current
        else:
            features = self.current.new_empty(batch.tokens, *self.current.shape[1:])
        self.current, self.skip = self.group.communicator.broadcast(features, self.turn)[self.skip :], 0
        self.turn = (self.turn + 1) % self.group.size

    def _encode_round(self) -> None:
        failure, started, world = None, time.perf_counter(), self.group.world
        if self.group.rank < len(self.pixels.batches):  # a rank with nothing to encode still checks in
            batch = self.pixels.batches[self.group.rank]
            try:
                with reading(batch.visual.media.name), naming_out_of_memory("decoding frames", "--max-pixels", world):
                    inputs = self.pixels.take()
                self.waited += time.perf_counter() - started
                with self.group.patiently(), naming_out_of_memory("the vision tower", "--max-pixels", world):
                    self.own = self._encode(batch, inputs)
            except Exception as error:
                failure = error
        self.group.raise_any(failure)
        self.in_rounds += time.perf_counter() - started

    def _encode(self, batch: PieceBatch, inputs: dict[str, Any]) -> Tensor:
        for key, value in inputs.items():
            if isinstance(value, Tensor):
                inputs[key] = value.to(self.group.device, self.current.dtype if value.is_floating_point() else None)
        visual, tokens = batch.visual, batch.tokens
        features = self.family.encoder.encode(self.model, visual, inputs)
        if len(features) < tokens or (len(features) > tokens and not visual.samples):
            raise TpinferError(
                f"{visual.media.name}: the vision tower gave {len(features)} features for {tokens} tokens."
            )
        return features[:tokens].to(self.current.dtype).contiguous()
