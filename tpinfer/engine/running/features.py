"""One prompt's features, on their way from the ranks that encode them to the chunks that read them."""

import numpy as np
from torch import Tensor

from tpinfer.distributed.group import Group
from tpinfer.engine.running.pixels import PixelFeed
from tpinfer.engine.scheduling.sequence import Sequence
from tpinfer.families.prompt import Prompt


class FeatureFeed:
    """Follows each batch of pieces as it is decoded, encoded and read. Every rank keeps the same books.

    A batch's features stay on the rank that encoded them until prefill reaches them, and are then sent to all.
    """

    def __init__(self, sequence: Sequence, prompt: Prompt, pixels: PixelFeed, group: Group, empty: Tensor) -> None:
        """`empty` is the features of no token: [0, depth, hidden]."""
        self.sequence = sequence
        self.pixels = pixels
        self.batches = pixels.batches
        self.group = group
        self.empty = empty
        #: The token at which each batch's features are first needed.
        self.starts = self._batch_starts(prompt)
        #: By rank, the next of its batches that is not yet encoded. A rank that has none left has no entry.
        self.next_batch = {batch.rank: index for index, batch in enumerate(self.batches[: group.size])}
        #: The ranks that have decoded their next batch.
        self.decoded_ranks: set[int] = set()
        #: By batch, the features that this rank has encoded and not yet sent.
        self.held: dict[int, Tensor] = {}
        self.num_encoded = 0
        self.num_received = 0
        #: What is left of the latest batch that was sent.
        self.unread = empty
        #: The steps in which the vision tower had nothing to do while this feed was decoding.
        self.num_idle_steps = 0

    def _batch_starts(self, prompt: Prompt) -> list[int]:
        computed = self.sequence.num_computed_tokens
        placeholders = computed + np.flatnonzero(prompt.is_media[computed:])
        sizes = [batch.num_tokens for batch in self.batches]
        sizes[0] -= self.pixels.num_skipped
        starts: list[int] = placeholders[np.cumsum([0, *sizes[:-1]])].tolist()
        if self.sequence.keeps_media_whole:
            for index in range(1, len(starts)):
                if prompt.is_media[starts[index] - 1]:  # no chunk may end inside this run of placeholders
                    starts[index] = starts[index - 1]
        return starts

    @property
    def num_unencoded(self) -> int:
        return len(self.batches) - self.num_encoded

    @property
    def ready_end(self) -> int:
        """The token up to which the sequence has all its features."""
        return self.starts[min(self.next_batch.values())] if self.next_batch else self.sequence.num_prompt_tokens

    def is_due(self, rank: int) -> bool:
        """Whether that rank's next batch is wanted yet. A rank may not run a round ahead of a slower one."""
        return rank in self.next_batch and self.next_batch[rank] < min(self.next_batch.values()) + self.group.size

    def note_encoded(self, rank: int) -> None:
        self.decoded_ranks.remove(rank)
        self.num_encoded += 1
        self.next_batch[rank] += self.group.size
        if self.next_batch[rank] >= len(self.batches):
            del self.next_batch[rank]

    def take(self, count: int) -> Tensor:
        """Return the next `count` placeholders' features, [count, depth, hidden]. Every rank calls this together."""
        taken = self.empty.new_empty(count, *self.empty.shape[1:])
        num_taken = 0
        while num_taken < count:
            if not len(self.unread):
                self._receive()
            size = min(count - num_taken, len(self.unread))
            taken[num_taken : num_taken + size] = self.unread[:size]
            self.unread = self.unread[size:]
            num_taken += size
        return taken

    def _receive(self) -> None:
        self.unread = self.empty  # an empty view of the last batch would keep all of it in memory
        index = self.num_received
        batch = self.batches[index]
        if batch.rank == self.group.rank:
            features = self.held.pop(index)
        else:
            features = self.empty.new_empty(batch.num_tokens, *self.empty.shape[1:])
        features = self.group.communicator.broadcast(features, batch.rank)
        self.unread = features if index else features[self.pixels.num_skipped :]
        self.num_received += 1
