"""What each rank owns. Pure: the loader and the planner both read it, so an estimate cannot drift from a load."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

#: Widths are cut at multiples of this, which keeps rows aligned for vector loads and packed words whole.
ALIGNMENT = 16
#: For a model with no heads that are split.
MOST_RANKS = 64

Kind = Literal["attention", "latent_attention", "linear_attention", "mlp", "experts", "vocabulary"]


@dataclass(frozen=True)
class Sharding:
    """How one dimension of a parameter is made up: segments in order, each with so many elements for every unit.

    A fused [q, k, v] projection with heads of 128 is (("units", 128), ("groups", 128), ("groups", 128)).
    """

    parameter: str
    dim: int
    segments: tuple[tuple[Literal["units", "groups"], int], ...]


@dataclass(frozen=True)
class Block:
    """Parameters that are split together: by query heads that share KV heads, or by plain slices of a width."""

    kind: Kind
    module: str
    units: int
    groups: int
    shardings: tuple[Sharding, ...]
    #: The module whose output is a partial sum.
    output: str
    #: The module around it, if that adds its output to another block's. One all-reduce then serves both.
    shares_sum_in: str | None = None

    @property
    def summed_after(self) -> str:
        return self.shares_sum_in or self.output

    @property
    def has_heads(self) -> bool:
        return self.groups > 0


@dataclass(frozen=True)
class Cut:
    """A rank keeps these spans of one dimension, joined in order."""

    dim: int
    spans: tuple[range, ...]

    @property
    def length(self) -> int:
        return sum(map(len, self.spans))


@dataclass(frozen=True)
class Shard:
    """One rank's part of one block: its query heads or slices of a width, and its KV heads."""

    block: Block
    units: range
    groups: range

    def cuts(self) -> dict[str, Cut]:
        return {sharding.parameter: self._cut(sharding) for sharding in self.block.shardings}

    def _cut(self, sharding: Sharding) -> Cut:
        spans = []
        offset = 0
        for axis, size in sharding.segments:
            kept = getattr(self, axis)
            spans.append(range(offset + kept.start * size, offset + kept.stop * size))
            offset += getattr(self.block, axis) * size
        return Cut(sharding.dim, tuple(spans))


@dataclass(frozen=True)
class ModelPart:
    """Which part of a model a rank has."""

    tp_size: int = 1
    tp_rank: int = 0
    #: A pipeline stage's, or None for all of them.
    layers: range | None = None
    dcp_size: int = 1

    @property
    def has_ends(self) -> bool:
        """The vision tower, the embedding and the head, which are all on the first stage."""
        return self.layers is None or self.layers.start == 0


def split(count: int, ranks: int, rank: int) -> range:
    """Return the rank's part of `count`. The parts differ in length by one at most, the longer ones first."""
    each, extra = divmod(count, ranks)
    return range(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))


def split_heads(heads: int, kv_heads: int, ranks: int, rank: int) -> tuple[range, range]:
    """Return a rank's query heads and KV heads. Within a rank, every KV head serves equally many query heads."""
    group = heads // kv_heads
    if ranks <= kv_heads:
        kv_range = split(kv_heads, ranks, rank)
        return range(kv_range.start * group, kv_range.stop * group), kv_range
    # Several ranks then hold each KV head, and divide its query heads.
    kv_head = next(index for index in range(kv_heads) if rank in split(ranks, kv_heads, index))
    holders = split(ranks, kv_heads, kv_head)
    within_group = split(group, len(holders), holders.index(rank))
    first = kv_head * group
    return range(first + within_group.start, first + within_group.stop), range(kv_head, kv_head + 1)


def width_unit(width: int) -> int:
    return math.gcd(width, ALIGNMENT)


def most_ranks(blocks: Sequence[Block]) -> int:
    return min((block.units for block in blocks if block.has_heads), default=MOST_RANKS)


def one_for_each_sum(blocks: Iterable[Block]) -> list[Block]:
    return list({block.summed_after: block for block in blocks}.values())


def partition(blocks: Sequence[Block], ranks: int, rank: int) -> list[Shard]:
    """Return the rank's shard of each block. There may be up to `most_ranks` ranks."""
    shards = []
    turn = 0
    for block in blocks:
        if block.has_heads:
            shards.append(Shard(block, *split_heads(block.units, block.groups, ranks, rank)))
        elif block.kind == "vocabulary":
            shards.append(Shard(block, split(block.units, ranks, rank), range(0)))
        else:
            # The longer slices go to the ranks in turn, so that over the layers no rank collects them all.
            shards.append(Shard(block, split(block.units, ranks, (rank - turn) % ranks), range(0)))
            turn += block.units % ranks
    return shards


def cut_stages(layer_bytes: Sequence[int], end_bytes: int, capacities: Sequence[int]) -> tuple[range, ...]:
    """Give each stage consecutive layers. The fullest is as empty as it can be, then the next fullest, and so on.

    The first stage also has `end_bytes`. Every stage gets a layer.
    """
    reach = [0, *itertools.accumulate(layer_bytes)]
    # By the number of layers that are placed: how full the stages are so far, fullest first, and their layers.
    best: dict[int, tuple[list[float], tuple[range, ...]]] = {0: ([], ())}
    for stage, capacity in enumerate(capacities):
        extra = 0 if stage else end_bytes
        later_stages = len(capacities) - stage - 1
        earlier = best
        best = {}
        for stop in range(stage + 1, len(reach) - later_stages):
            choices = [
                (sorted([*fullness, (extra + reach[stop] - reach[start]) / capacity], reverse=True), start)
                for start, (fullness, _) in earlier.items()
                if start < stop
            ]
            fullness, start = min(choices)
            best[stop] = fullness, (*earlier[start][1], range(start, stop))
    return best[len(layer_bytes)][1]
