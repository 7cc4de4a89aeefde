"""Feeds a prompt's features to prefill just in time, with the pieces dealt out among the first stage's ranks."""

from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby
from typing import Any, NamedTuple

from torch import Tensor

from tpinfer.distributed.group import Group
from tpinfer.engine.out_of_memory import naming_out_of_memory
from tpinfer.errors import TpinferError, reading
from tpinfer.families.base import Family
from tpinfer.families.prompt import Prompt, Visual


class _Piece(NamedTuple):
    visual: int
    number: int
    tokens: int


def no_features(family: Family, model: Any) -> Tensor:
    """[0, depth, hidden]"""
    embedding = model.get_input_embeddings().weight
    return embedding.new_empty((0, family.encoder.depth, embedding.shape[1]), dtype=family.blueprint.dtype)


class DamagedFrames:
    """Remembers the frames that any rank could not decode, since a request that reuses the cache decodes none."""

    def __init__(self) -> None:
        self.marks: dict[str, frozenset[int]] = {}

    def counts(self, visuals: Sequence[Visual], by_rank: Sequence[Sequence[frozenset[int]]]) -> list[int]:
        """`by_rank` has the marks that each rank found in each visual."""
        counts = []
        for visual, found in zip(visuals, zip(*by_rank)):
            identity = visual.media.sources[0].identity
            if marks := self.marks.get(identity, frozenset()).union(*found):
                self.marks[identity] = marks
            counts.append(sum(visual.samples[0].mark <= mark <= visual.samples[-1].mark for mark in marks))
        return counts


class VisionFeed:
    """In a round each rank encodes one piece, and keeps it until prefill reaches it and it is sent to all.

    So a rank holds the pixels of its next piece, the features of its own, and those being read, at any length.
    """

    def __init__(self, family: Family, model: Any, group: Group, prompt: Prompt, num_taken: int) -> None:
        self.family, self.model, self.group, self.visuals = family, model, group, prompt.placed_visuals
        self.pieces = deque(
            _Piece(v, index, tokens)
            for v, visual in enumerate(self.visuals)
            for index, tokens in enumerate(visual.pieces)
        )
        #: The placeholders before the next that it gives, and how many of those are in its first piece.
        self.num_taken = self.skip = num_taken
        while self.pieces and self.pieces[0].tokens <= self.skip:
            self.skip -= self.pieces.popleft().tokens
        self.current = no_features(family, model)
        self.own, self.turn = self.current, 0
        self.pixels = self._pixels(list(self.pieces)[group.rank :: group.size])
        self.decoder = ThreadPoolExecutor(1)  # it decodes the next piece while the model runs
        self.upcoming: Future[dict[str, Any] | None] = self.decoder.submit(next, self.pixels, None)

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
        self.decoder.submit(self.pixels.close)  # after the piece in hand, which a step need not wait for
        self.decoder.shutdown(wait=False)

    def _receive(self) -> None:
        self.current = self.current.new_empty(0, *self.current.shape[1:])  # an empty view would pin the last piece
        if self.turn == 0:
            self._encode_round()
        piece = self.pieces.popleft()
        if self.turn == self.group.rank:
            features, self.own = self.own, self.current
        else:
            features = self.current.new_empty(piece.tokens, *self.current.shape[1:])
        self.current, self.skip = self.group.communicator.broadcast(features, self.turn)[self.skip :], 0
        self.turn = (self.turn + 1) % self.group.size

    def _encode_round(self) -> None:
        failure: Exception | None = None
        if self.group.rank < len(self.pieces):  # a rank with nothing to encode still checks in
            piece = self.pieces[self.group.rank]
            try:
                name = self.visuals[piece.visual].media.name
                with reading(name), naming_out_of_memory("decoding frames", "--max-pixels", self.group.world):
                    inputs = self.upcoming.result() or {}
                self.upcoming = self.decoder.submit(next, self.pixels, None)
                with self.group.patiently(), naming_out_of_memory("the vision tower", "--max-pixels", self.group.world):
                    self.own = self._encode(piece, inputs)
            except Exception as error:
                failure = error
        self.group.raise_any(failure)

    def _encode(self, piece: _Piece, inputs: dict[str, Any]) -> Tensor:
        for key, value in inputs.items():
            if isinstance(value, Tensor):
                inputs[key] = value.to(self.group.device, self.current.dtype if value.is_floating_point() else None)
        visual = self.visuals[piece.visual]
        features = self.family.encoder.encode(self.model, visual, inputs)
        if len(features) < piece.tokens or (len(features) > piece.tokens and not visual.samples):
            raise TpinferError(
                f"{visual.media.name}: the vision tower gave {len(features)} features for {piece.tokens} tokens."
            )
        return features[: piece.tokens].to(self.current.dtype).contiguous()

    def _pixels(self, own: list[_Piece]) -> Generator[dict[str, Any]]:
        for visual, pieces in groupby(own, key=lambda piece: piece.visual):
            yield from self.family.encoder.pixels(self.visuals[visual], [piece.number for piece in pieces])
